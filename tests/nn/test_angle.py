import math

import pytest
import torch

from stn.nn import AngleLocalizer, SpatialTransformer
from tests.nn.helpers import blobs


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_rotation_changes_the_angle_but_not_the_upright_image(quarters):
    images = blobs(6)
    layer = SpatialTransformer(AngleLocalizer(3), "similarity").eval()
    torch.nn.init.normal_(layer.head.linear.weight, std=0.05)
    rotated = images.rot90(quarters, (2, 3))  # counterclockwise
    change = layer.localizer(rotated) - layer.localizer(images) - quarters * math.pi / 2
    torch.testing.assert_close(change.cos(), torch.ones(6))
    torch.testing.assert_close(layer(rotated), layer(images), atol=1e-3, rtol=0)


def test_learn_upright_works_on_wide_images():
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


def test_hooks_on_the_localizer_see_and_change_what_the_layer_uses():
    images, seen = blobs(4), []
    layer = SpatialTransformer(AngleLocalizer(3), "rigid").eval()
    layer.localizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    layer.localizer.register_forward_hook(
        lambda _, inputs, outputs: (torch.full_like(outputs[0], math.pi), outputs[1])
    )
    torch.testing.assert_close(layer(images), images.rot90(2, (2, 3)), atol=1e-4, rtol=0)
    assert seen == [images.shape]
