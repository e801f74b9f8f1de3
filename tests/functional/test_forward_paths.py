"""The CPU sampler's fast paths for feature maps and affine warps, at the edges of each."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import stn
import stn.functional as SF
from tests.support import oracle
from tests.support.draw import assert_near

# Numbers of channels or columns around the multiples of 4, 8 and 16 lanes.
AROUND_LANES = (4, 7, 8, 12, 15, 16, 17, 25, 31, 32, 33)
# Numbers that fill at least three quarters of the lanes in every build, as the fast paths require.
FILLING_LANES = (24, 25, 31, 32, 37, 47, 49)


@pytest.fixture(autouse=True)
def not_emulated(device):
    if stn.backend(device) == "cuda" and device.type == "cpu":
        pytest.skip("too large to emulate")


def draw_batch(draw):
    """Return the numbers of images and transforms, an index or None, and each output's image."""
    images, transforms = draw.choice([(1, 1), (3, 3), (1, 3), (3, 1), (2, 5)])
    if (images, transforms) == (2, 5):
        index = torch.randint(2, (5,), generator=draw.generator)
        return images, transforms, index, index
    return images, transforms, None, torch.arange(max(images, transforms)) % images


def on(device, index):
    return None if index is None else index.to(device)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_feature_maps(device, cases, mode):
    for draw, at_limits in zip(cases(24), itertools.cycle((True, False))):
        image_size = draw.choice([(2, 2), (1, 5), (2, 3), (7, 7), (5, 13), (2, 2, 2), (3, 4, 5)])
        sizes = [(1, 4), (2, 4), (3, 3), (3, 5)] if at_limits else [(7, 7), (9, 7), (19, 27)]
        sizes += [(4, 4), (1, 17)]
        size = (draw.randint(1, 2),) * (len(image_size) - 2) + draw.choice(sizes)
        images, grids, index, source = draw_batch(draw)
        channels = draw.choice(AROUND_LANES if at_limits else FILLING_LANES)
        step = draw.choice([1, 1, 2])
        maps = draw.normal(images, channels * step, *image_size).float()
        fraction = torch.rand(grids, *size, len(size), generator=draw.generator)
        grid = fraction * (torch.tensor(image_size[::-1]) + 3) - 2
        padding, fill = draw.choice(["zeros", "border", "reflection"]), draw.choice([0, 0, 3])

        options = {"fill": fill, "coords": "pixel", "index": on(device, index)}
        ours = SF.grid_sample(maps.to(device)[:, ::step], grid.to(device), mode, padding, **options)
        chosen = maps[source, ::step].double()
        exact = oracle.sample(chosen, grid.double(), mode, [padding] * len(size), False, fill)
        mask = oracle.clear_of_kinks(grid)
        assert_near(ours.cpu() * mask, exact * mask)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("shape", [(1, 127, 27, 29), (2, 47, 27, 29), (1, 1, 200, 201)])
def test_threads_share_one_batch_item(device, cases, threads, mode, shape):
    threads(3)
    draw, *_ = cases(1)
    image = draw.values(shape, torch.float32 if shape[1] > 1 else torch.uint8)
    half_turn = -torch.eye(2, 3, device=device)[None]
    assert torch.equal(SF.warp(image.to(device), half_turn, mode=mode).cpu(), image.flip(2, 3))


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_in_feature_maps_affects_only_its_own_points(device, cases, mode, bad):
    for draw in cases(4):
        maps = draw.normal(2, 31, 5, 7).float()
        maps[1, draw.randrange(31), draw.randrange(5), draw.randrange(7)] = bad
        # Each point reads exactly one pixel, and its neighbors have the weight 0.
        offsets, expected = torch.zeros(2, 5, 7, 2), maps.clone()
        y, x = draw.choice([(0, 0), (4, 6), (2, 3)])
        offsets[0, y, x, draw.randrange(2)] = bad
        expected[0, :, y, x] = math.nan if math.isnan(bad) else 0
        ours = SF.grid_sample(maps.to(device), offsets.to(device), mode, coords="offset")
        torch.testing.assert_close(ours.cpu(), expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("nearest", torch.float32), ("nearest", torch.uint8), ("bilinear", torch.uint8)],
)
def test_affine_warps_of_images(device, cases, mode, dtype):
    for draw, at_limits in zip(cases(24), itertools.cycle((True, False))):
        widths = AROUND_LANES if at_limits else (*FILLING_LANES, 128, 129, 193)
        size = draw.choice([7, 8] if at_limits else [8, 9, 65]), draw.choice(widths)
        image_size = draw.choice([(1, 16), (2, 15), (9, 17), (40, 70), size, size])
        images, matrices, index, source = draw_batch(draw)
        channels, margin = draw.choice([1, 1, 3]), draw.choice([0, 0, 1])
        values = draw.values((images, channels, *image_size), dtype)
        image = F.pad(values, (0, margin)).to(device)[..., : image_size[1]]
        spread = torch.tensor([1, 1, draw.choice([1, 1, 20])]) * draw.choice([0.02, 0.3])
        theta = torch.eye(2, 3) * draw.choice([1, 0.5, -1]) + draw.normal(matrices, 2, 3) * spread
        theta = theta.float()
        padding, fill = draw.choice([("zeros", 0), ("zeros", 0), ("zeros", 9), ("border", 0)])
        if mode == "bilinear" and not at_limits:
            image, values, fill = image[:, :1], values[:, :1], 0

        options = {"mode": mode, "padding_mode": padding, "fill": fill, "index": on(device, index)}
        ours = SF.warp(image, theta.to(device), size, **options).cpu()
        grid = oracle.matrix_grid(theta.double(), size, False).expand(len(source), -1, -1, -1)
        exact = F.grid_sample(values[source].double() - fill, grid, mode, padding, False) + fill
        if mode == "nearest":
            mask = oracle.clear_of_kinks(oracle.to_pixels(grid, image_size, False))
            assert_near(ours.float() * mask, exact * mask)
        else:  # Beyond 0.5, this allows for the rounding of the coordinates in float32.
            assert (ours - exact).abs().max() < 0.52


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("shift", [math.nan, math.inf, -1e30, 2.0**18, -(2.0**19), 2.0**27])
def test_an_affine_warp_far_outside_the_image(device, dtype, mode, shift):
    image = torch.arange(2 * 8 * 32).remainder(251).add(1).view(2, 1, 8, 32).to(dtype)
    theta, expected = torch.eye(2, 3).repeat(2, 1, 1), image.clone()
    theta[1, 0, 2] = shift
    expected[1] = math.nan if math.isnan(shift) and dtype.is_floating_point else 0
    ours = SF.warp(image.to(device), theta.to(device), mode=mode)
    torch.testing.assert_close(ours.cpu(), expected, atol=0, rtol=0, equal_nan=True)
