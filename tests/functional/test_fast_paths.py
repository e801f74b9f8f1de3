"""The CPU sampler's fast paths, at the sizes and edges where each begins and ends."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import stn
import stn.functional as SF
from tests.support import oracle
from tests.support.draw import assert_near, assert_same_gradients

PADDINGS = ("zeros", "border", "reflection")


@pytest.fixture(autouse=True)
def not_emulated(device):
    if stn.backend(device) == "cuda" and device.type == "cpu":
        pytest.skip("too large to emulate")


def edge_grid(draw, image_size, size):
    """Pixel coordinates in runs: well inside, in the first and last cells, and across the edges."""
    sides = torch.tensor(image_size[::-1]).double()
    fraction = torch.rand(2, math.prod(size), 2, generator=draw.generator).double()
    kinds = [fraction * (sides - 1), fraction, sides - 1 - fraction, fraction * (sides + 8) - 4]
    kind = (torch.arange(math.prod(size)) // 32 % 4)[:, None]
    return sum(each * (kind == i) for i, each in enumerate(kinds)).unflatten(1, size).float()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_interleaved_images(device, cases, channels, dtype):
    for draw, padding in zip(cases(6), itertools.cycle(PADDINGS)):
        image_size = draw.choice([(2, 2), (2, 9), (7, 2), (23, 31)])
        size = draw.choice([(1, 128), (3, 43), (9, 65), (17, 79)])
        values = draw.values((2, channels, *image_size), dtype)
        margin = draw.choice([0, 0, 1])  # a crop has rows that are further apart
        image = draw.laid_out(F.pad(values, (0, margin)), device, "channels_last")
        image, fill = image[..., : image_size[1]], draw.choice([0, 255])
        grid = edge_grid(draw, image_size, size)
        grids = [grid.to(device, copy=True), grid.double()]
        for each in grids:
            each.requires_grad_(dtype.is_floating_point)

        ours = SF.grid_sample(image, grids[0], padding_mode=padding, fill=fill, coords="pixel")
        exact = oracle.sample(values.double(), grids[1], "bilinear", [padding] * 2, False, fill)
        if dtype == torch.uint8:
            assert (ours.cpu() - exact).abs().max() < 0.502
        else:
            assert_near(ours, exact)
            mask = oracle.clear_of_kinks(grid)
            assert_same_gradients(draw, ours, grids[:1], exact, grids[1:], mask=mask, noise=1e-4)


@pytest.mark.parametrize(
    ("mode", "layout"),
    [("bilinear", "channels_last"), ("bicubic", "contiguous"), ("nearest", "contiguous")],
)
def test_a_nan_pixel_affects_only_the_points_that_read_it(device, cases, mode, layout):
    for draw, padding in zip(cases(3), itertools.cycle(PADDINGS)):
        image, marks = draw.normal(2, 3, 19, 23).float(), draw.normal(2, 3, 19, 23) > 2.5
        grid = edge_grid(draw, (19, 23), (9, 70)).to(device).requires_grad_()
        clean, corrupted, touched = (
            SF.grid_sample(draw.laid_out(x, device, layout), grid, mode, padding, coords="pixel")
            for x in (image, image.masked_fill(marks, math.nan), marks * (image.abs() + 1))
        )
        reads = touched != 0
        assert torch.equal(corrupted.isnan(), reads) and torch.equal(
            corrupted[~reads], clean[~reads]
        )
        grads = [torch.autograd.grad(each.sum(), grid)[0] for each in (clean, corrupted)]
        unaffected = ~reads.any(1) & oracle.clear_of_kinks(grid)[:, 0]
        torch.testing.assert_close(grads[1][unaffected], grads[0][unaffected], atol=1e-4, rtol=0)


@pytest.mark.parametrize("image_size", [(4, 4), (3, 9), (4, 11), (5, 6), (21, 26)])
def test_bicubic_taps_that_slide_inside(device, cases, image_size):
    for draw, padding in zip(cases(6), itertools.cycle(PADDINGS)):
        image, align = draw.normal(2, 2, *image_size).float(), draw.flag()
        grid, fill = edge_grid(draw, image_size, (4, 67)), draw.choice([0, 3])
        grids = [grid.to(device, copy=True).requires_grad_(), grid.double().requires_grad_()]
        options = ("bicubic", padding, align)
        ours = SF.grid_sample(image.to(device), grids[0], *options, fill=fill, coords="pixel")
        exact = oracle.sample(image.double(), grids[1], "bicubic", [padding] * 2, align, fill)
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, grids[:1], exact, grids[1:])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_nearest_moves_whole_pixels(device, cases, dtype, layout):
    for draw, channels in zip(cases(7), itertools.cycle((1, 2, 3, 5, 8, 9, 33))):
        image = draw.values((2, channels, 18, 70), dtype)
        x, y = draw.randint(-5, 5), draw.randint(-5, 5)
        theta = torch.tensor([[[1, 0, 2 * x / 70], [0, 1, 2 * y / 18]]], device=device)
        ours = SF.warp(draw.laid_out(image, device, layout), theta, mode="nearest", fill=7)
        assert torch.equal(ours.cpu(), F.pad(image, (-x, x, -y, y), value=7))


def test_patchwise_warp_far_into_the_reflected_padding(device, cases):
    for draw in cases(8):
        image, align = draw.normal(1, 3, 150, 170).float(), draw.flag()
        theta = torch.eye(2, 3) + draw.normal(1, 2, 3).float() * torch.tensor([0.3, 0.3, 3])
        ours = SF.warp(
            image.to(device), theta.to(device), padding_mode="reflection", align_corners=align
        )
        grid = F.affine_grid(theta.double(), image.shape, align)
        exact = F.grid_sample(image.double(), grid, "bilinear", "reflection", align)
        assert_near(ours, exact, noise=3e-4)
