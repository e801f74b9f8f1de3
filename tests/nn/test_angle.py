import math

import pytest
import torch

import stn
from stn.nn import AngleLocalizer, SpatialTransformer


def blobs(count, size=32):
    coarse = torch.rand(count, 3, 5, 5, generator=torch.manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size, mode="bicubic")


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turn_changes_the_angle_and_not_the_righted_picture(quarters):
    images = blobs(6)
    layer = SpatialTransformer(AngleLocalizer(3), "similarity").eval()
    torch.nn.init.normal_(layer.head.linear.weight, std=0.05)
    turned = images.rot90(quarters, (2, 3))  # anticlockwise
    change = layer.localizer(turned) - layer.localizer(images) - quarters * math.pi / 2
    torch.testing.assert_close(change.cos(), torch.ones(6))
    torch.testing.assert_close(layer(turned), layer(images), atol=1e-3, rtol=0)


def test_it_learns_upright_also_on_wide_pictures():
    images = 0.3 * blobs(30, (32, 48))
    images[..., 12:20, 28:38] += 0.6  # a bar to the right
    localizer = AngleLocalizer(3, (8, 8))
    assert localizer.learn_upright((images * 255).clamp(0, 255).byte(), steps=60) < 8
    with torch.no_grad():
        assert (localizer(images.rot90(1, (2, 3))).rad2deg() - 90).abs().median() < 8


def test_a_loss_on_the_output_reaches_the_localizer():
    layer = SpatialTransformer(AngleLocalizer(3), "rigid")
    layer(blobs(4))[..., :8].square().sum().backward()
    assert layer.localizer.score.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", ["fcn", "st_cnn", "st_keypoints"])
def test_in_front_of_a_model(name):
    images, model = blobs(4), stn.models.create(name, 3, 32, 4, localizer="angle").eval()
    upright, turned = model(images), model(images.rot90(1, (2, 3)))
    if name == "st_keypoints":  # its points turn along
        upright = torch.stack([upright[..., 1], -upright[..., 0]], -1)
    torch.testing.assert_close(turned, upright, atol=1e-3, rtol=0)


def test_views_are_the_mean_over_turns_and_one_each_in_training():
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
