import math
import random

import numpy as np
import pytest
import torch
from scipy import ndimage

from stn import InputError
from stn.data.augmentation import AUGMENTATIONS, Augmentation
from stn.data.distortions._tape import Tape
from stn.training._loop.capture import Audit

NAMES = ["affine", "perspective", "elastic", "flip", "color", "blur", "noise", "erase"]
NO_COLOR_CHANGE = {"brightness": 0, "contrast": 0, "saturation": 0}


def augment(setting, images, seed=0, follow=None):
    return Augmentation(setting)(images, images, torch.Generator().manual_seed(seed), follow)


def repeated_image(*shape, count=32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).repeat(
        count, *[1] * len(shape)
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(3, 12, 17), (1, 6, 7, 8)])
def test_each_differs_by_sample_and_is_a_function_of_the_seed(name, shape):
    images = repeated_image(*shape)
    if len(shape) == 4 and name in ("perspective", "elastic"):
        with pytest.raises(ValueError):
            augment(name, images)
        return
    first, again, other = (augment(name, images, seed)[0] for seed in (0, 0, 1))
    assert torch.equal(images, repeated_image(*shape)) and first.shape == images.shape
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert len(first.flatten(1).unique(dim=0)) > (1 if name == "flip" else 8)
    assert 0 <= first.min() <= first.max() <= 1 + 1e-6


def test_all_can_be_captured_in_a_graph():
    assert set(NAMES) < set(AUGMENTATIONS.names())
    everything, tape, images = Augmentation(NAMES), Tape(), repeated_image(3, 9, 9)
    everything(images, images, tape, None)
    tape.refill(5)
    with Audit(torch.device("cpu")) as audit:
        taped, _ = everything(images, images, tape, None)
    assert audit.fault is None and torch.equal(taped, augment(NAMES, images, 5)[0])


def test_consecutive_warps_resample_once_and_warp_the_targets():
    images, mappings = repeated_image(1, 20, 20), []

    def follow(targets, mapping, size):
        mappings.append(mapping)
        return mapping.sample(targets, size)

    warps = ["affine", "flip", "perspective", "elastic", {"name": "r", "degrees": 5}]
    moved, targets = augment([*warps, {"name": "noise", "sigma": 0}], images, follow=follow)
    assert len(mappings) == 1 and torch.equal(moved, targets)
    # If the image were resampled twice, the first zoom would crop its corners.
    there_and_back = [
        {"name": "affine", "degrees": 0, "shift": 0, "scale": [s, s]} for s in (2, 0.5)
    ]
    torch.testing.assert_close(augment(there_and_back, images)[0], images)


def test_warps_apply_in_their_order():
    dot = torch.zeros(1, 1, 21, 21)
    dot[..., 10, 10] = 1
    shift, mirror = (
        {"name": "affine", "degrees": 0, "shift": 0.3},
        {"name": "flip", "horizontal": 1},
    )
    torch.testing.assert_close(augment([shift, mirror], dot)[0], augment(shift, dot)[0].flip(3))


def test_flips_are_exact():
    images = repeated_image(2, 5, 8)
    assert torch.equal(
        augment({"name": "flip", "horizontal": 1, "vertical": 1}, images)[0], images.flip(2, 3)
    )


def test_blur_is_a_gaussian():
    image = repeated_image(2, 15, 18, count=1)
    sigma = torch.empty(1, 1).uniform_(0, 2, generator=torch.Generator().manual_seed(0)).item()
    exact = ndimage.gaussian_filter(image.numpy(), sigma, mode="nearest", radius=5, axes=(2, 3))
    blurred, _ = augment({"name": "blur", "sigma": 2, "p": 1}, image)
    np.testing.assert_allclose(blurred, exact, atol=1e-5)


def test_hue_keeps_the_luma_and_brightness_scales_uniformly():
    images = 0.4 + 0.2 * repeated_image(3, 8, 8)
    luma = torch.tensor([0.299, 0.587, 0.114])
    recolored, _ = augment(
        {"name": "color", **NO_COLOR_CHANGE, "saturation": 0.5, "hue": 0.5}, images
    )
    torch.testing.assert_close(recolored.movedim(1, -1) @ luma, images.movedim(1, -1) @ luma)
    factors = (
        augment({"name": "color", **NO_COLOR_CHANGE, "brightness": 0.5}, images)[0] / images
    ).flatten(1)
    assert (
        factors.std(1).max() < 1e-5 and 1 / 1.5 <= factors.min() < 0.8 < 1.3 < factors.max() <= 1.5
    )


def test_noise_is_white_and_of_the_size_asked_for():
    noise = (
        augment({"name": "noise", "sigma": 0.1, "p": 1}, torch.full((64, 1, 64, 64), 0.5))[0] - 0.5
    )
    noise = noise.flatten(1)
    assert 0.09 < noise.std(1).max() < 0.104
    pairs = torch.cat([noise[:, 1:], noise[:1, :-1]]).corrcoef().fill_diagonal_(0)
    assert pairs.abs().max() < 5 / math.sqrt(4096)


def test_erasing_paints_one_box():
    erased, _ = augment(
        {"name": "erase", "value": 0, "size": 0.5, "p": 1}, torch.ones(16, 1, 20, 40)
    )
    for box in erased[:, 0] == 0:
        height, width = int(box.any(1).sum()), int(box.any(0).sum())
        assert box.sum() == height * width and 2 <= height <= 10 and 5 <= width <= 20


class Jitter(torch.nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def forward(self, images):
        return images.add_(self.amount * (torch.rand(()) + random.random() + np.random.rand()))


def halve(images):
    return images[..., ::2]


def test_user_augmentation_is_seeded_and_restores_the_global_generators():
    setting, images = [{"name": f"{__name__}.Jitter", "amount": 0.1}], repeated_image(1, 4, 4)
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (augment(setting, images, seed)[0] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (["flip", {"name": "colr"}], r"data.augment\[1\].*color"),
        ([{"name": "blur", "p": 2}], "p must be from 0 to 1"),
        ([{"degrees": 3}], r"set data.augment\[0\].name"),
        ([f"{__name__}.halve"], "must keep the shape"),
        ([f"{__name__}.Jitter"], "amount"),
    ],
)
def test_invalid_settings_get_a_clear_error(setting, message):
    with pytest.raises(InputError, match=message):
        augment(setting, repeated_image(1, 4, 4))
