"""stn is correct on small inputs for which torch crashes, raises or gives wrong results."""

import itertools
import math

import pytest
import torch

import stn.functional as SF

MODES = ("nearest", "bilinear", "bicubic")
PADDINGS = ("zeros", "border", "reflection", "circular")
HALVES = (torch.float16, torch.bfloat16)


def at(device, *point, dtype=torch.float32):
    """A grid of one point."""
    return torch.tensor(point, dtype=dtype, device=device).view(*[1] * (len(point) + 1), -1)


def identity(device, ndim=2, dtype=torch.float32):
    return torch.eye(ndim, ndim + 1, dtype=dtype, device=device)[None]


@pytest.mark.parametrize("ndim", [2, 3])
def test_nan_coordinate_gives_nan_but_a_zero_image_gradient(device, ndim):
    for mode, padding, other in itertools.product(MODES, PADDINGS, [0.0, 50.0]):
        image = torch.ones(1, 1, *[3] * ndim, device=device, requires_grad=True)
        grid = at(device, math.nan, *[other] * (ndim - 1)).requires_grad_()
        output = SF.grid_sample(image, grid, mode, padding)
        output.square().sum().backward()
        assert output.isnan().all() and grid.grad.isnan().all()
        assert not image.grad.any()


@pytest.mark.parametrize("far", [3e38, math.inf])
def test_far_points(device, far):
    image = torch.arange(9.0, device=device).view(1, 1, 3, 3)
    for mode in MODES:
        results = {
            p: SF.grid_sample(image, at(device, far, -far), mode, p, fill=7).item()
            for p in PADDINGS
        }
        assert results["zeros"] == 7 and results["border"] == 2
        assert (
            math.isnan(results["reflection"]) == math.isnan(results["circular"]) == math.isinf(far)
        )


@pytest.mark.parametrize("dtype", HALVES)
def test_half_identity_warp(device, dtype):
    image = torch.ones(1, 1, 224, 224, dtype=dtype, device=device)
    assert torch.equal(SF.warp(image, identity(device, dtype=dtype)), image)
    grid = SF.affine_grid(identity(device, dtype=dtype), image.shape)
    assert torch.equal(SF.grid_sample(image, grid, padding_mode="border"), image)


def test_half_coordinates_and_sums_are_float32(device):
    row = (torch.arange(512, device=device) % 2).bfloat16().view(1, 1, 1, 512)
    assert SF.grid_sample(row, at(device, 0.5, 0, dtype=torch.bfloat16)).item() == 0.5

    pixel = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    for output in (
        SF.grid_sample(pixel, pixel.new_zeros(1, 64, 64, 2)),
        SF.pad(pixel, (0, 63, 0, 63), "replicate"),
        SF.adaptive_avg_pool2d(pixel, 64),
        SF.adaptive_max_pool2d(pixel, 64),
    ):
        assert torch.autograd.grad(output.sum(), pixel)[0].item() == 4096


def test_affine_grid_under_autocast(device):
    exact = (2 * torch.arange(1920, device=device) + 1) / 1920 - 1
    with torch.autocast(device.type, torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16):
            grid = SF.affine_grid(identity(device, dtype=dtype), (1, 1, 2, 1920))
            torch.testing.assert_close(grid[0, 0, :, 0], exact, rtol=0, atol=2e-7)


def test_affine_grid_corners_are_exact(device):
    for width in range(2, 60):
        grid = SF.affine_grid(identity(device), (1, 1, 2, width), True)
        assert grid[0, 0, 0].tolist() == [-1, -1] and grid[0, -1, -1].tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(1, 2, 3, 1000), (1, 1, 3, 5, 77)])
def test_identity_and_whole_pixels_are_exact(device, shape):
    ndim = len(shape) - 2
    image = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    image[..., 1, 5], image[..., 0, 9] = math.inf, -math.inf  # must not reach their neighbors
    own = torch.stack(torch.meshgrid(*map(torch.arange, shape[2:]), indexing="ij")[::-1], -1)
    own = own[None].float().to(device)
    for mode, padding, align in itertools.product(MODES, PADDINGS, [False, True]):
        options = {"mode": mode, "padding_mode": padding, "align_corners": align, "fill": math.nan}
        assert torch.equal(SF.warp(image, identity(device, ndim), **options), image)
        assert torch.equal(
            SF.warp(image, torch.eye(ndim + 1, device=device)[None], **options), image
        )
        assert torch.equal(SF.grid_sample(image, own, coords="pixel", **options), image)
        assert torch.equal(SF.grid_sample(image, 0 * own, coords="offset", **options), image)


def test_window_of_padding_alone(device):
    x = torch.ones(1, 4, 1, 3, device=device, requires_grad=True)
    output = SF.max_pool2d(x, (2, 1), 1, (1, 0), (2, 1))
    output.backward(torch.ones_like(output))
    assert output.isneginf().all() and not x.grad.any()


def test_wide_pads_and_symmetric(device):
    x = torch.tensor([1, 2, 3], device=device)
    assert SF.pad(x, (0, 3), "reflect").tolist() == [1, 2, 3, 2, 1, 2]
    assert SF.pad(x, (4, 0), "circular").tolist() == [3, 1, 2, 3, 1, 2, 3]
    assert SF.pad(x, (2, 1), "symmetric").tolist() == [2, 1, 1, 2, 3, 3]


def test_negative_pads_keep_torchs_order(device):
    x = torch.tensor([1, 2, 3, 4], device=device)
    assert SF.pad(x, (-2, 3), "reflect").tolist() == [3, 4, 3, 2, 1]
    assert SF.pad(x, (-2, 3), "circular").tolist() == [3, 4, 3, 4, 3]
    with pytest.raises(ValueError, match=r"leave at least one element.*circular"):
        SF.pad(x, (-4, 1), "circular")


def test_fill_blends_at_the_edge_and_circular_wraps(device):
    row = torch.tensor([[[[2.0, 4.0, 8.0]]]], device=device)
    point = at(device, -0.25, 0)
    assert SF.grid_sample(row, point, coords="pixel", fill=10).item() == 4
    assert SF.grid_sample(row, point, padding_mode="circular", coords="pixel").item() == 3.5
    corner = at(device, -0.25, 0.5)
    assert (
        SF.grid_sample(row, corner, padding_mode=("circular", "zeros"), coords="pixel").item()
        == 1.75
    )


def test_outside_points_ignore_a_non_finite_edge(device):
    for mode, channels, value in itertools.product(MODES, [1, 5], [math.nan, math.inf]):
        image = (
            torch.full((1, 3, 3, channels), value, device=device)
            .permute(0, 3, 1, 2)
            .requires_grad_()
        )
        grid = at(device, 4.0, 0.0).requires_grad_()
        output = SF.grid_sample(image, grid, mode, fill=0.3)
        output.sum().backward()
        assert (output == 0.3).all() and not grid.grad.any() and not image.grad.any()


def test_nearest_rounds_halves_to_even(device):
    row = torch.arange(4.0, device=device).view(1, 1, 1, 4)
    found = [
        SF.grid_sample(row, at(device, x, 0), "nearest", coords="pixel").item()
        for x in (0.5, 1.5, 2.5)
    ]
    assert found == [0, 2, 2]


def test_single_pixel_axis_ignores_its_coordinate(device):
    row = torch.tensor([[[[1.0, 3.0]]]], device=device)
    for y in (7.0, -3e38, math.inf):
        assert SF.grid_sample(row, at(device, 0, y), align_corners=True).item() == 2


def test_zero_denominator(device):
    image = torch.ones(1, 1, 5, 5, device=device, requires_grad=True)
    for rows, padding in itertools.product(([1, 0, 0], [0, 0, 0]), PADDINGS):
        theta = torch.tensor([[[1.0, 0, 0], [0, 1, 0], rows]], device=device, requires_grad=True)
        output = SF.warp(image, theta, padding_mode=padding, fill=9)
        assert (output[..., 2] == (9 if padding == "zeros" else 1)).all()
        assert all(g.isfinite().all() for g in torch.autograd.grad(output.sum(), (image, theta)))


def every_operator(x):
    ndim = x.dim() - 2
    theta = (0.9 * identity(x.device, ndim)).expand(len(x), -1, -1)
    yield SF.warp(x, theta)
    yield SF.warp(x, theta, 2, antialias=True)
    yield SF.grid_sample(x, SF.affine_grid(theta, x.shape))
    yield SF.pad(x, (1, 2, 1, 0))
    yield SF.pad(x, (1, 2, 1, 0), "reflect")
    yield SF.flip(x, (1, -1))
    for name in ("max", "avg", "adaptive_max", "adaptive_avg"):
        yield getattr(SF, f"{name}_pool{ndim}d")(x, 2)


@pytest.mark.parametrize("ndim", [2, 3])
def test_channels_last_is_kept(device, ndim):
    form = torch.channels_last if ndim == 2 else torch.channels_last_3d
    x = torch.rand(2, 3, *[5] * ndim, device=device).contiguous(memory_format=form).requires_grad_()
    for output in every_operator(x):
        (grad,) = torch.autograd.grad(output, x, torch.ones_like(output))
        assert output.is_contiguous(memory_format=form) and grad.is_contiguous(memory_format=form)


@pytest.mark.parametrize("ndim", [2, 3])
def test_empty_batch(device, ndim):
    x = torch.ones(0, 3, *[5] * ndim, device=device, requires_grad=True)
    for output in every_operator(x):
        assert output.shape[:2] == (0, 3)
        assert torch.autograd.grad(output.sum(), x)[0].shape == x.shape


def test_gradients_that_nothing_reaches_are_zero(device):
    image = torch.ones(1, 2, 3, 3, device=device, requires_grad=True)
    theta = identity(device).requires_grad_()
    outputs = [
        SF.warp(image, theta, (0, 4)),
        SF.warp(image, theta[:0]),
        SF.warp(image[:0], theta),
        SF.warp(image[:, :0], theta),
        SF.adaptive_avg_pool2d(image, 0),
        SF.adaptive_max_pool2d(image, (2, 0)),
        SF.pad(image, (-2, -1), "reflect"),
        SF.pad(image, (-3, 2), value=5),
    ]
    sum(output.sum() for output in outputs).backward()
    assert not image.grad.any() and not theta.grad.any()
    assert (outputs[-1] == 5).all()


def test_same_bits_on_every_run(device, threads):
    threads(3)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 1, 120, 150, generator=generator).to(device).requires_grad_()
    theta = torch.tensor([[[0.3, 0.2, 0], [-0.2, 0.3, 0.1]]], device=device, requires_grad=True)

    def run():
        y = SF.warp(SF.pad(x, (5, 5, 5, 5), "reflect"), theta)
        y = SF.avg_pool2d(SF.max_pool2d(y, 3, 1), 3, 1)
        y = SF.grid_sample(y, SF.affine_grid(theta, y.shape))
        return [y, *torch.autograd.grad(y, (x, theta), y)]

    torch.use_deterministic_algorithms(True)
    try:
        first = run()
        assert all(all(map(torch.equal, run(), first)) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
