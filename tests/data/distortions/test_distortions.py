"""Properties that all distortions share, and each distortion's published protocol."""

import math

import pytest
import torch

from stn.data import distortions

close = torch.testing.assert_close


def apply(name, images, labels=None, seed=0, **options):
    labels = torch.zeros(len(images), dtype=torch.long) if labels is None else labels
    return distortions.create(name, **options)(images, labels, torch.Generator().manual_seed(seed))


def bars(count):
    images = torch.zeros(count, 1, 28, 28)
    images[..., 12:16, 6:22] = 1
    return images


def moments(images):
    """Each image's mass, its centroid (x, y) from the middle, and its long axis in degrees."""
    y, x = torch.meshgrid([torch.arange(s) - (s - 1) / 2 for s in images.shape[2:]], indexing="ij")
    mass = images.sum((1, 2, 3))

    def mean(values):
        return (images[:, 0] * values).sum((1, 2)) / mass

    cx, cy = mean(x), mean(y)
    angle = torch.atan2(2 * (mean(x * y) - cx * cy), mean(x * x - y * y) - cx**2 + cy**2) / 2
    return mass, torch.stack([cx, cy], dim=1), angle.rad2deg()


def assert_uniform(values, low, high):
    quantiles = torch.linspace(0, 1, 5)
    expected = low + (high - low) * quantiles
    close(values.flatten().quantile(quantiles), expected, atol=0.06 * (high - low), rtol=0)


@pytest.mark.parametrize("name", distortions.names())
@pytest.mark.parametrize(("channels", "size", "count"), [(1, (28, 28), 2), (3, (12, 17), 1)])
def test_layout_range_and_randomness(name, channels, size, count):
    distortion = distortions.create(name)
    layout = distortion.output(channels, size, 5)
    images = torch.rand(count * distortion.sources, channels, *size)
    labels, original, state = torch.full((len(images),), 4), images.clone(), torch.get_rng_state()
    inputs, targets = apply(name, images, labels)
    assert inputs.shape == (count, layout.channels, *layout.size)
    assert (len(targets), targets.max()) == (count, layout.classes - 1)
    assert 0 <= inputs.min() < inputs.max() <= 1 + 1e-6
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(apply(name, images)[0], inputs)
    assert torch.equal(apply(name, images, seed=1)[0], inputs) == (name == "none")
    assert torch.equal(images, original)
    assert torch.equal(torch.get_rng_state(), state)


def test_sizes_on_mnist():
    expected = {"r": 28, "p": 28, "e": 28, "rts": 42, "addition": 42, "cluttered": 60}
    for name, side in {**expected, "sequence": 100}.items():
        assert distortions.create(name).output(1, 28, 10).size == (side, side)
    assert distortions.create("volume").output(1, 28, 10).size == (60, 60, 60)


def test_r_only_rotates():
    mass, centers, angles = moments(apply("r", bars(1000))[0])
    assert_uniform(angles, -90, 90)
    close(mass, torch.full_like(mass, 64), atol=1, rtol=0)
    assert centers.abs().max() < 0.05


def test_rts_keeps_the_scaled_box_on_the_canvas():
    mass, centers, angles = moments(apply("rts", bars(1000))[0])
    scales = (mass / 64).sqrt()
    assert_uniform(angles, -45, 45)
    assert_uniform(scales, 0.7, 1.2)
    assert_uniform(centers / (21 - 14 * scales[:, None]), -1, 1)


def test_rts_as_augmentation():
    inputs, _ = apply("rts", bars(500), degrees=10, scale=[1, 1], shift=2)
    assert inputs.shape[2:] == (28, 28)
    assert_uniform(moments(inputs)[1], -2, 2)


@pytest.mark.parametrize("name", ["p", "e"])
def test_p_and_e_scale_by_three_quarters_to_one(name):
    assert_uniform((moments(apply(name, bars(500), sigma=0)[0])[0] / 64).sqrt(), 0.75, 1)


def test_p_moves_corners_by_sigma_pixels():
    images = torch.zeros(1000, 1, 60, 60)
    images[..., :2, :2] = 1
    _, centers, _ = moments(apply("p", images, scale=[0.7, 0.7], sigma=2)[0])
    close(centers.mean(0), torch.full((2,), -29 * 0.7), atol=0.3, rtol=0)
    close(centers.std(0), torch.full((2,), 2.0), atol=0.2, rtol=0)


def test_p_can_redraw_what_would_lose_the_digit():
    plain, redrawn = (apply("p", bars(1000), scale=[1, 1], min_ink=ink)[0] for ink in (0, 0.5))
    kept = plain.sum((1, 2, 3)) >= 32
    assert kept.float().mean() < 0.95 and torch.equal(plain[kept], redrawn[kept])
    assert (redrawn.sum((1, 2, 3)) >= 32).float().mean() > 0.998


def test_e_moves_control_points_by_sigma_pixels():
    ramps = torch.stack(torch.meshgrid([torch.arange(28) / 28] * 2, indexing="ij"))
    inputs, _ = apply("e", ramps.expand(1000, -1, -1, -1), scale=[1, 1])
    # Pixel (9, 9) lies a sixth of a pixel from a control point.
    close(28 * inputs[:, :, 9, 9].std(0), torch.full((2,), 1.5), atol=0.1, rtol=0)


def test_clutter_is_six_patches_of_other_images():
    images = torch.zeros(2, 1, 28, 28)
    images[0] = 0.01
    inputs, _ = apply("cluttered", images)
    close(inputs.sum((1, 2, 3)), torch.tensor([28 * 28, 6 * 36]) * 0.01)
    alone, _ = apply("cluttered", bars(1000), patches=0)
    assert alone.unique().tolist() == [0, 1]
    assert_uniform(moments(alone)[1], -16, 16)


def test_addition_puts_each_digit_in_its_own_channel():
    values = torch.tensor([1, 2, 9, 9])
    inputs, targets = apply("addition", bars(4) * values.view(4, 1, 1, 1) / 10, values)
    close(inputs.amax((2, 3)), values.view(2, 2) / 10)
    assert targets.tolist() == [3, 18]


def test_sequences_read_from_left_to_right_on_a_line():
    images = torch.eye(3).repeat(300, 1)[:, :, None, None] * bars(1)
    inputs, targets = apply("sequence", images, torch.arange(900), patches=0)
    assert torch.equal(targets, torch.arange(900).view(300, 3))
    first, second, third = (moments(inputs[:, step, None])[1] for step in range(3))
    close(second - first, third - second)
    close((second - first)[:, 0], torch.full((300,), 28.0))
    assert_uniform(((second - first)[:, 1] / 28).atan(), -math.pi / 4, math.pi / 4)


def test_volumes_hold_a_whole_slab():
    inputs, _ = apply("volume", bars(8), size=36, thickness=4)
    close(inputs.sum((1, 2, 3, 4)), torch.full((8,), 4 * 64.0), atol=0, rtol=0.02)


def test_pairs_are_moving_then_fixed():
    inputs, _ = apply("pair", bars(4))
    assert torch.equal(inputs[:, 1:], bars(4))
    assert (inputs[:, 0] - inputs[:, 1]).abs().amax((1, 2)).min() > 0.5
    volumes = torch.rand(2, 1, 5, 6, 7)
    still, _ = apply("pair", volumes, degrees=0, scale=[1, 1], shift=0, sigma=0)
    close(still, torch.cat([volumes, volumes], dim=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distortions.create("clutered"), "Did you mean 'cluttered'"),
        (lambda: distortions.create("r", degree=3), "Did you mean 'degrees'"),
        (lambda: distortions.create("rts", scale=[2, 1]), r"scale must be \[smallest, largest\]"),
        (lambda: distortions.create("p", sigma=-1), "sigma must be a finite number"),
        (lambda: apply("addition", bars(3)), "a multiple of 2, got 3"),
        (lambda: apply("cluttered", bars(2), size=20), r"size must be at least \(28, 28\)"),
        (lambda: apply("tinted", torch.rand(2, 2, 28, 28)), "1 or 3 channels"),
        (lambda: apply("rts", torch.rand(2, 1, 5, 5, 5)), r"shape \(N, C, H, W\)"),
        (lambda: apply("rts", bars(2).byte()), "must be floats"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
