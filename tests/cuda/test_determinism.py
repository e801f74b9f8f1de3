"""Checks that deterministic mode gives correct, bit-identical results in any order of threads."""

import math

import pytest
import torch
import torch.nn.functional as F

import stn.functional as SF
from tests.cuda.workloads import (
    CALLS,
    GPU_SHAPES,
    deterministic,
    image,
    mild_affine,
    same_bits,
    with_gradients,
)
from tests.functional import test_sampling
from tests.support import backends


def image_gradients(gpu, grad, grid, size=(5, 6), images=None, **options):
    """Return stn's image gradient in deterministic mode, and torch's in float64."""
    results = []
    for f, device, dtype in ((SF, gpu, grad.dtype), (F, "cpu", torch.float64)):
        x = torch.zeros(images or len(grad), grad.shape[1], *size, dtype=dtype, device=device)
        if grad.is_contiguous(memory_format=torch.channels_last):
            x = x.contiguous(memory_format=torch.channels_last)
        x.requires_grad_()
        batch = x if f is SF else x.expand(len(grad), -1, -1, -1)
        points = grid.to(device, torch.promote_types(dtype, torch.float32))
        with deterministic():
            output = f.grid_sample(batch, points, align_corners=False, **options)
            results += torch.autograd.grad(output, x, grad.to(device, dtype))
    return results[0].cpu(), results[1]


def points(batch):
    return 0.7 * image((batch, 9, 11, 2), seed=1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_same_bits_in_any_order(gpu, name, channels_last):
    x = image((2, 8, 19, 21) if gpu.type == "cpu" else GPU_SHAPES[1], device=gpu)
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    with deterministic():
        first, *others = (with_gradients(name, x, 0.25 * mild_affine(x)) for _ in range(3))
    assert all(same_bits(first, other) for other in others)


@pytest.mark.cuda_host
def test_only_the_usual_image_gradient_depends_on_the_order(emulate):
    """This also shows that the emulator's random thread order detects an order-dependent sum."""
    emulate()
    x = image((2, 2, 30, 31))
    for name in CALLS:
        first, second = (with_gradients(name, x, 0.25 * mild_affine(x)) for _ in range(2))
        varies = [i for i in range(len(first)) if not same_bits([first[i]], [second[i]])]
        scatters = name in ("warp", "warp_bicubic", "grid_sample", "regions")
        assert varies == [1] * scatters, name  # nearest mode sums equal numbers, in any order


@pytest.mark.cuda_host
def test_the_native_path_follows_the_switch():
    x = image((2, 2, 30, 31))
    with backends.using_backend("emulator-native"):
        runs = [with_gradients("warp", x, 0.25 * mild_affine(x)) for _ in range(2)]
        with deterministic():
            runs += [with_gradients("warp", x, 0.25 * mild_affine(x)) for _ in range(2)]
    assert not same_bits(*runs[:2]) and same_bits(*runs[2:])


@pytest.mark.parametrize("test", ["test_grid_sample", "test_warp"])
@pytest.mark.sharded
def test_random_cases(gpu, cases, test):
    with deterministic():
        getattr(test_sampling, test)(gpu, lambda _: cases(25))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("dtype", "exponents", "error"),
    [
        (torch.float32, (-36, -20, 0, 20, 36), 3e-6),
        (torch.bfloat16, (-36, -20, 0, 20, 36), 2**-8),
        (torch.float16, (-3, -1, 0, 1, 3), 2**-11),
        (torch.float64, (-305, -100, 0, 100, 305), 1e-14),
    ],
)
def test_every_channel_of_every_image_has_its_own_range(
    gpu, dtype, exponents, error, channels_last
):
    scales = 10 ** torch.tensor([exponents, exponents[::-1]], dtype=torch.float64)
    grad = (image((2, 5, 9, 11), torch.float64, channels_last) * scales[..., None, None]).to(dtype)
    ours, exact = image_gradients(gpu, grad, points(2))
    peaks = exact.abs().amax((2, 3), keepdim=True)
    assert ((ours - exact).abs() / peaks).max() < error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_ends_of_the_range(gpu, dtype):
    info = torch.finfo(dtype)
    terms = [[info.max, -info.max / 2], [info.max] * 2, [info.tiny * info.eps] * 2, [0, 0]]
    grad = torch.tensor(terms, dtype=dtype).view(1, 4, 1, 2)
    ours, _ = image_gradients(gpu, grad, torch.zeros(1, 1, 2, 2), (1, 1))
    assert ours.flatten().tolist() == [info.max / 2, math.inf, 2 * info.tiny * info.eps, 0]


def test_small_gradients_survive_beside_a_large_one(gpu):
    grad = torch.tensor([1e6, 1e-6]).view(1, 1, 1, 2)
    grid = torch.tensor([[[[-0.5, 0], [0.5, 0]]]])
    ours, exact = image_gradients(gpu, grad, grid, (1, 2))
    torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_no_overflow_when_all_points_read_one_pixel(gpu, mode, sign):
    grad = torch.full((4, 1, 16, 16), sign * (2 - 2**-23))  # the largest mantissa
    grid = torch.full((4, 16, 16, 2), 0.99)
    ours, exact = image_gradients(gpu, grad, grid, (1, 1), 1, mode=mode, padding_mode="border")
    torch.testing.assert_close(ours.double(), exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_non_finite_gradients_reach_only_their_own_pixels(gpu, mode, dtype):
    grad, grid = image((2, 5, 9, 11), dtype), points(2)
    grid[0, 4, 4:6] = torch.tensor([0.13, -0.21])
    inf, nan = math.inf, math.nan
    grad[0, :, 4, 4:6] = torch.tensor([[inf, 1], [-inf, -inf], [inf, -inf], [nan, 1], [nan, inf]])
    ours, exact = image_gradients(gpu, grad, grid, (12, 13), mode=mode)
    assert 0 < (~exact.isfinite()).sum() <= 5 * 16
    tolerance = 1e-5 + torch.finfo(dtype).eps
    torch.testing.assert_close(ours.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_so_many_points_that_a_sum_takes_two_words(gpu, emulate):
    if gpu.type == "cpu":
        emulate(last_blocks=16)  # the gradient is zero in the other blocks
    grad, grid = torch.zeros(2**14 + 1, 1, 32, 32), torch.full((1, 32, 32, 2), 0.5)
    grid[0, 0, 0], grad[-1], grad[-1, 0, 0, 0] = -0.5, 1e-12, 1
    x = torch.zeros(1, 1, 2, 2, device=gpu, requires_grad=True)
    theirs = torch.tensor([1, 0, 0, 1023e-12])
    with deterministic():
        output = SF.grid_sample(x, grid.to(gpu).expand(len(grad), -1, -1, -1))
        (ours,) = torch.autograd.grad(output, x, grad.to(gpu))
    torch.testing.assert_close(ours.flatten().cpu(), theirs, rtol=1e-6, atol=0)
