"""Invalid input raises an error that names the argument, the expected value and the given one."""

import contextlib
import math

import pytest
import torch

import stn.functional as SF
from tests.functional.test_transforms import CALLS, recorded

x, grid, theta = torch.ones(2, 3, 4, 5), torch.zeros(2, 4, 5, 2), torch.zeros(2, 2, 3)

INVALID_CALLS = [
    (lambda: SF.grid_sample(x[0], grid), r"input must have shape \(N, C, H, W\).*got \(3, 4, 5\)"),
    (
        lambda: SF.grid_sample(x[..., :0], grid),
        r"input must .* with no empty spatial axis, got \(2, 3, 4, 0\)",
    ),
    (
        lambda: SF.grid_sample(x, grid[..., :1]),
        r"grid must have shape \(N, H, W, 2\).*got \(2, 4, 5, 1\)",
    ),
    (lambda: SF.grid_sample(x[None], grid), r"grid must have shape \(N, D, H, W, 3\)"),
    (
        lambda: SF.grid_sample(x, grid.repeat(2, 1, 1, 1)),
        "grid must have the input's batch size, 2.*got 4",
    ),
    (
        lambda: SF.grid_sample(x, grid.double()),
        "grid must have a dtype .*float32, got torch.float64",
    ),
    (
        lambda: SF.grid_sample(x, grid.to("meta")),
        "grid or theta must be on the device of input, cpu, got meta",
    ),
    (lambda: SF.grid_sample(x.to_sparse(), grid), "input must be dense"),
    (lambda: SF.grid_sample(x.long(), grid), "input must be floating.*int64 in bilinear mode"),
    (lambda: SF.grid_sample(x, grid, "linear"), "mode must be one of 'nearest'.*got 'linear'"),
    (
        lambda: SF.grid_sample(x, grid, padding_mode="wrap"),
        "padding_mode must be one of.*got 'wrap'",
    ),
    (
        lambda: SF.grid_sample(x, grid, padding_mode=["zeros"] * 3),
        "padding_mode must be one name, or one per",
    ),
    (lambda: SF.grid_sample(x, grid, align_corners="no"), "align_corners must be True.*got 'no'"),
    (lambda: SF.grid_sample(x, grid, coords="matrix"), "coords must be one of.*got 'matrix'"),
    (
        lambda: SF.grid_sample(x.byte(), grid, fill=256),
        "fill must be representable in torch.uint8, got 256",
    ),
    (
        lambda: SF.grid_sample(x.byte(), grid, fill=math.nan),
        "fill must be representable in torch.uint8, got nan",
    ),
    (
        lambda: SF.grid_sample(x, grid, "nearest", antialias=True),
        "mode must be 'bilinear' with antialias",
    ),
    (
        lambda: SF.warp(x, theta[0]),
        r"theta must have shape \(N, 2, 3\) or \(N, 3, 3\).*got \(2, 3\)",
    ),
    (
        lambda: SF.warp(x, theta, (2, 3, 4, 5)),
        r"size must be one integer or 2 integers, got \(2, 3, 4, 5\)",
    ),
    (lambda: SF.warp(x, theta, -1), "size must be 2 sizes, none negative"),
    (lambda: SF.warp(x, theta, 2**40), r"size must give an output of fewer than 2\*\*58"),
    (lambda: SF.affine_grid(theta, (3, 1, 4, 4)), "size must start with theta's batch size, 2"),
    (lambda: SF.affine_grid(theta, (2, 1, 4, 4, 4)), r"theta must have shape \(N, 3, 4\)"),
    (
        lambda: SF.affine_grid(theta, (2, 1, 0, 4)),
        "size must have 2 or 3 spatial sizes, all above 0",
    ),
    (lambda: SF.affine_grid(theta, (2, 1, 2**70, 4)), "size must give an output of fewer"),
    (lambda: SF.affine_grid(theta.long(), x.shape), "theta must have a dtype.*got torch.int64"),
    (lambda: SF.pad(x, (1, 2, 3)), r"pad must hold \(before, after\) pairs.*got \[1, 2, 3\]"),
    (
        lambda: SF.pad(x, (1,) * 10),
        r"pad must hold \(before, after\) pairs for at most the input's 4 dimensions",
    ),
    (lambda: SF.pad(x, (-6, 3)), "pad must not crop more elements than"),
    (lambda: SF.pad(x, (2**63, -(2**63)), "reflect"), r"pad must hold amounts below 2\*\*58"),
    (lambda: SF.pad(x[..., :0], (1, 1), "replicate"), "pad must leave at least one element"),
    (lambda: SF.pad(x, (1, 1), "edge"), "mode must be one of.*got 'edge'"),
    (lambda: SF.pad(x, (1, 1), "reflect", 2), "value must be left out in reflect mode, got 2"),
    (lambda: SF.pad(x.half(), (1, 1), value=1e10), "value must be representable in torch.float16"),
    (lambda: SF.flip(x, (1, -3)), "dims must name each dimension at most once"),
    (lambda: SF.flip(x, (4,)), r"dims must lie from -4 to 3, got \[4\]"),
    (lambda: SF.max_pool1d(x, 2), "input must have 3 dimensions, or 2 without a batch"),
    (lambda: SF.max_pool2d(x, 0), "kernel_size must be 2 integers from 1"),
    (lambda: SF.max_pool2d(x, 2, 2**31), "stride must be 2 integers from 1"),
    (lambda: SF.max_pool2d(x, (2, 2, 2)), "kernel_size must be one integer or 2"),
    (lambda: SF.max_pool2d(x, 3, 1, 2), "padding must be at most half of kernel_size"),
    (
        lambda: SF.max_pool2d(x, 3, dilation=2),
        r"input must be large enough for a window.*got size \(4, 5\)",
    ),
    (lambda: SF.max_pool2d(x[:, :0], 2), "input must have no empty dimension except the batch"),
    (lambda: SF.max_pool2d(x.bool(), 2), "input must have a dtype.*got torch.bool"),
    (
        lambda: SF.avg_pool2d(x, 2, divisor_override=0),
        "divisor_override must be.*other than 0, got 0",
    ),
    (lambda: SF.adaptive_avg_pool2d(x, -1), "output_size must be at least 0"),
    (lambda: SF.adaptive_max_pool2d(x, (1, 2, 3)), "output_size must be one integer or 2"),
]


@pytest.mark.both_paths
@pytest.mark.parametrize(
    ("call", "message"), INVALID_CALLS, ids=[message[:40] for _, message in INVALID_CALLS]
)
def test_bad_values(device, call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, RuntimeError)  # what code written for torch catches


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SF.warp(x.numpy(), theta), "input must be a tensor, got ndarray"),
        (lambda: SF.grid_sample(x, None), "grid must be a tensor, got NoneType"),
        (lambda: SF.grid_sample(x, grid, fill="red"), "fill must be a number, got 'red'"),
        (lambda: SF.max_pool2d(x, 2.0), "kernel_size must hold integers, got 2.0"),
        (lambda: SF.flip(x, 1), "dims must be a sequence of integers, got 1"),
    ],
)
def test_bad_types(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.both_paths
@pytest.mark.parametrize("start", [0, 1])
def test_a_tensor_whose_storage_was_freed(device, start):
    """FSDP leaves its parameters in this state."""
    image = torch.ones(3, 2, 4, device=device)[start:]
    SF.flip(image, [0]), SF.flip(image, [0])
    image.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="input must have memory"):
        SF.flip(image, [0])


def corrupt(draw, value):
    if torch.is_tensor(value):
        dim = draw.randrange(value.dim())
        return draw.choice(
            [
                value.narrow(dim, 0, value.shape[dim] // 2),
                torch.cat([value, value], dim),
                value.unsqueeze(dim),
                value.select(dim, 0),
                value.to(draw.choice([torch.float64, torch.float16, torch.int16, torch.uint8])),
                value * 3000 - 7,
            ]
        )
    if isinstance(value, list):
        changed = [draw.choice([n, n, 0, 1, -1, n + 1, 9, 2**62, -(2**62)]) for n in value]
        return draw.choice([changed, changed, value[1:], [*value, 2]])
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return draw.choice(
            ["", "matrix", "pixel", "nearest", "constant", "circular", "zeros,border"]
        )
    return torch.int16 if isinstance(value, torch.dtype) else draw.choice([0, -1, 5])


def test_direct_calls_are_checked_too(device, cases):
    """With corrupted arguments, a registered operator raises or works, but never crashes."""
    calls = [call for name in CALLS for call in recorded(name)]
    succeeded = 0
    for draw in cases(600):
        op, args = draw.choice(calls)
        args = [a.detach().to(device) if torch.is_tensor(a) else a for a in args]
        for index in draw.sample(range(len(args)), min(draw.choice([1, 1, 2]), len(args))):
            args[index] = corrupt(draw, args[index])
        with contextlib.suppress(ValueError, IndexError):
            result = op(*args)
            meta = op(*[a.to("meta") if torch.is_tensor(a) else a for a in args])
            first = (lambda r: r[0]) if isinstance(result, tuple) else (lambda r: r)
            assert (first(result).shape, first(result).dtype) == (
                first(meta).shape,
                first(meta).dtype,
            )
            succeeded += 1
    assert succeeded > 50
