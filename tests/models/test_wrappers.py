"""The model options `localizer="angle"` and `views`, which wrap a model."""

import pytest
import torch

import stn
from tests.nn.helpers import blobs


@pytest.mark.parametrize("name", ["fcn", "st_cnn", "st_keypoints"])
def test_a_model_with_an_angle_localizer_handles_rotated_images(name):
    images, model = blobs(4), stn.models.create(name, 3, 32, 4, localizer="angle").eval()
    upright, rotated = model(images), model(images.rot90(1, (2, 3)))
    if name == "st_keypoints":  # Keypoints rotate together with the image.
        upright = torch.stack([upright[..., 1], -upright[..., 0]], -1)
    torch.testing.assert_close(rotated, upright, atol=1e-3, rtol=0)


def test_views_average_all_rotations_in_eval_and_use_one_in_training():
    images, model = blobs(4), stn.models.create("fcn", 3, 32, views=4)
    plain = stn.models.create("fcn", 3, 32)
    plain.load_state_dict(model.state_dict())
    each = torch.stack([plain(images.rot90(quarters, (2, 3))) for quarters in range(4)])
    torch.testing.assert_close(model(images), each.diagonal().T, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.eval()(images), each.mean(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"views": 4}, {"localizer": "angle"}, {"views": 4, "localizer": "angle"}]
)
def test_a_wrapper_keeps_the_names_in_a_state_dict(options):
    plain, wrapped = (stn.models.create("st_cnn", **each) for each in ({}, options))
    added = [key for key in wrapped.state_dict() if key not in plain.state_dict()]
    assert all(key.startswith("upright.") for key in added)
    assert wrapped.load_state_dict(plain.state_dict(), strict=False).unexpected_keys == []
    outer = torch.nn.Sequential(wrapped)
    outer.load_state_dict(outer.state_dict())
    for key, value in plain.state_dict().items():
        assert torch.equal(outer.state_dict()[f"0.{key}"], value)
