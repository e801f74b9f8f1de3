"""Tests the kernels' vectorized row accesses, and the atomics that neighboring threads merge."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import stn.functional as SF
from tests.cuda.emulator import build
from tests.cuda.workloads import deterministic, image
from tests.functional import test_padding, test_pooling
from tests.support.draw import FLOATS, assert_near, assert_same_gradients


@pytest.mark.sharded
def test_pad_and_flip_in_whole_vectors(gpu, cases):
    for draw in cases(100):
        unit, mode = draw.choice([2, 4, 8, 16]), draw.choice(list(test_padding.NUMPY_MODES))
        shape = [
            *(draw.randint(1, 4) for _ in range(draw.randint(0, 2))),
            unit * draw.randint(2, 4),
        ]
        x = draw.values(shape, draw.choice(test_padding.DTYPES))
        pad = [unit * draw.choice([-1, 0, 1, 5]), unit * draw.randint(0, 2)]
        pad += [1, 2] * (len(shape) > 1 and draw.flag())
        value = 7 if mode == "constant" else None
        numbers = test_padding.padded_numbers(shape, pad, mode)
        test_padding.compare(
            draw, gpu, lambda t: SF.pad(t, pad, mode, value), x, numbers, value or 0, "contiguous"
        )
        dims = [-1, *[0] * (len(shape) > 1 and draw.flag())]
        numbers = np.flip(np.arange(1, x.numel() + 1).reshape(shape), dims).copy()
        test_padding.compare(
            draw, gpu, lambda t: SF.flip(t, dims), x, torch.from_numpy(numbers), 0, "contiguous"
        )


@pytest.mark.sharded
def test_pooling_in_whole_vectors(gpu, cases):
    for draw in cases(60):
        unit, across, down = (
            draw.choice([2, 4, 8]),
            draw.choice([1, 1, 2, 3, 9]),
            draw.randint(1, 3),
        )
        arguments = {
            "kernel_size": (down, unit * across),
            "stride": (draw.randint(1, 2), unit * draw.randint(1, 2)),
            "padding": (draw.randint(0, down // 2), unit * draw.randint(0, across // 2)),
            "ceil_mode": draw.flag(),
        }
        shape = (
            2,
            draw.randint(1, 5),
            down + draw.randrange(4),
            unit * (across + draw.randrange(5)),
        )
        x = draw.values(shape, draw.choice(FLOATS)).round(decimals=1)  # rounding creates ties
        test_pooling.compare_maxima(draw, gpu, "max_pool2d", x, arguments, "contiguous")
        arguments |= {
            "count_include_pad": draw.flag(),
            "divisor_override": draw.choice([None, None, 3]),
        }
        ours_in, exact_in = x.to(gpu).requires_grad_(), x.detach().double().requires_grad_()
        ours, exact = SF.avg_pool2d(ours_in, **arguments), F.avg_pool2d(exact_in, **arguments)
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, [ours_in], exact, [exact_in])


def turned(degrees, size):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    theta = torch.tensor([[[cos, -sin, 0.013], [sin, cos, 0.017]]])
    return F.affine_grid(theta, [1, 1, *size], False)


@pytest.mark.parametrize("degrees", [0, 30, -30])
def test_non_finite_gradients_are_handed_over_like_others(gpu, degrees):
    grad, grid = image((1, 2, 12, 12)), turned(degrees, (12, 12))
    grad[0, 0, 5, 4:7] = torch.tensor([math.inf, -math.inf, 1])
    grad[0, 1, 6, 6] = math.nan
    exact = torch.zeros(1, 2, 12, 12, dtype=torch.float64, requires_grad=True)
    F.grid_sample(exact, grid.double(), align_corners=False).backward(grad.double())
    for fixed_order in (False, True):
        x = torch.zeros(1, 2, 12, 12, device=gpu, requires_grad=True)
        with deterministic(fixed_order):
            SF.grid_sample(x, grid.to(gpu)).backward(grad.to(gpu))
        assert_near(x.grad, exact.grad)


@pytest.mark.cuda_host
@pytest.mark.parametrize(("degrees", "most"), [(0, 2.2), (30, 2.9)])
def test_both_gradients_take_one_kernel_and_fewer_than_four_atomics_a_point(emulate, degrees, most):
    emulated = emulate()
    x = image((1, 1, 96, 96)).requires_grad_()
    grid = (turned(degrees, (64, 64)) * 2 / 3).requires_grad_()
    loss, before = SF.grid_sample(x, grid).sum(), build.atomics()
    loss.backward()
    assert [variant.kernel for variant in emulated.launched] == ["sample", "sample_grads"]
    assert 2 <= (build.atomics() - before) / 64**2 < most
