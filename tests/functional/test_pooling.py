"""The pools on random shapes, strides, dtypes and windows, against torch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import stn.functional as SF
from tests.support.draw import FLOATS, assert_near, assert_same_gradients


def draw_windows(draw, ndim, dilated):
    """Draw sizes that fit a window, and arguments for which no window holds only padding."""
    if draw.flag(0.25):
        return [n + 1 for n in draw.sizes(ndim, 8)], {"kernel_size": 2}
    kernel = [draw.choice([1, 2, 3, 3, 4, 5, 9, 40 if ndim < 3 else 2]) for _ in range(ndim)]
    arguments = {
        "kernel_size": kernel,
        "stride": draw.choice([None, [draw.choice([1, 1, 2, 2, 3, 7]) for _ in kernel]]),
        "padding": [draw.randint(0, k // 2) for k in kernel],
        "ceil_mode": draw.flag(),
    }
    dilation = [draw.choice([1, 1, 2, 3]) if dilated and k < 9 else 1 for k in kernel]
    if dilated:
        arguments["dilation"] = dilation
    extents = [d * k for k, d in zip(kernel, dilation, strict=True)]
    return [
        n - 1 + extent for n, extent in zip(draw.sizes(ndim, 9), extents, strict=True)
    ], arguments


def draw_adaptive(draw, ndim):
    sizes = draw.sizes(ndim, 12)
    if draw.flag(0.15):
        return [2 * n for n in sizes], {"output_size": sizes}
    output_size = [draw.choice([1, 2, 3, 7, n + 3, *[None] * (ndim > 1)]) for n in sizes]
    return sizes, {"output_size": output_size}


def draw_input(draw, sizes, dtype):
    channels = draw.channels() if math.prod(sizes) < 3000 else 2
    return draw.values([*[draw.randint(1, 3)] * draw.flag(0.85), channels, *sizes], dtype)


def compare_maxima(draw, device, name, x, arguments, layout=None):
    ours_in, exact_in = (
        draw.laid_out(x, device, layout).requires_grad_(),
        x.double().requires_grad_(),
    )
    exact, exact_indices = getattr(F, name)(exact_in, **arguments, return_indices=True)
    ours, indices = getattr(SF, name)(ours_in, **arguments, return_indices=True)
    assert indices.dtype == torch.int64 and torch.equal(indices.cpu(), exact_indices)
    tracked, plain = (getattr(SF, name)(t, **arguments) for t in (ours_in, ours_in.detach()))
    for output in (ours, tracked, plain):
        torch.testing.assert_close(output.cpu(), exact.to(x.dtype), rtol=0, atol=0, equal_nan=True)
    assert_same_gradients(draw, draw.choice([ours, tracked]), [ours_in], exact, [exact_in])


def compare_averages(draw, device, name, x, arguments, layout=None):
    ours_in, exact_in = (
        draw.laid_out(x, device, layout).requires_grad_(),
        x.double().requires_grad_(),
    )
    ours, exact = getattr(SF, name)(ours_in, **arguments), getattr(F, name)(exact_in, **arguments)
    assert ours.dtype == x.dtype
    assert_near(ours, exact)
    assert_same_gradients(draw, ours, [ours_in], exact, [exact_in])


def add_special_values(draw, x, values):
    """Sprinkle in special values, or round so that there are ties."""
    if draw.flag(0.4):
        x = x.round()
    if draw.flag(0.4):
        for value in values:
            x = x.masked_fill(draw.normal(*x.shape) > draw.choice([-1, 1.5, 2.5]), value)
    return x


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.sharded
def test_max_pool(device, cases, adaptive):
    for draw in cases(90):
        ndim = draw.choice([1, 2, 2, 3])
        sizes, arguments = draw_adaptive(draw, ndim) if adaptive else draw_windows(draw, ndim, True)
        x = add_special_values(
            draw, draw_input(draw, sizes, draw.choice(FLOATS)), [-math.inf, math.nan]
        )
        compare_maxima(draw, device, f"{'adaptive_' * adaptive}max_pool{ndim}d", x, arguments)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.sharded
def test_avg_pool(device, cases, adaptive):
    for draw in cases(90):
        ndim = draw.choice([1, 2, 2, 3])
        sizes, arguments = (
            draw_adaptive(draw, ndim) if adaptive else draw_windows(draw, ndim, False)
        )
        if not adaptive:
            arguments["count_include_pad"] = draw.flag()
            if ndim > 1:
                arguments["divisor_override"] = draw.choice([None, None, 3, -2])
        x = add_special_values(draw, draw_input(draw, sizes, draw.choice(FLOATS)), [math.inf])
        compare_averages(draw, device, f"{'adaptive_' * adaptive}avg_pool{ndim}d", x, arguments)


def test_integers(device, cases):
    for draw in cases(40):
        ndim = draw.choice([2, 3])
        sizes, arguments = draw_windows(draw, ndim, False)
        x = draw_input(
            draw,
            sizes,
            draw.choice([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]),
        )
        ours = getattr(SF, f"max_pool{ndim}d")(
            draw.laid_out(x, device), **arguments, return_indices=True
        )
        exact = getattr(F, f"max_pool{ndim}d")(x.long(), **arguments, return_indices=True)
        assert ours[0].dtype == x.dtype
        assert torch.equal(ours[0].cpu().long(), exact[0]) and torch.equal(ours[1].cpu(), exact[1])
        if device.type == "cpu":  # where torch averages int64
            x = x.long() // 2**12
            ours = getattr(SF, f"avg_pool{ndim}d")(draw.laid_out(x, device), **arguments)
            assert torch.equal(ours, getattr(F, f"avg_pool{ndim}d")(x, **arguments))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((1, 2, 21000), {"kernel_size": 5, "stride": 2, "padding": 2}),  # splits the rows
        ((1, 1, 9000), {"output_size": 5000}),
        ((2, 1, 9000), {"output_size": 2}),
        ((1, 1, 301, 215), {"kernel_size": 3, "stride": 2, "padding": 1}),  # splits the plane
        ((1, 2, 301, 215), {"kernel_size": 2}),
        ((1, 1, 70, 30, 33), {"output_size": (9, 2, 4)}),
        ((1, 1100, 5, 6), {"kernel_size": 3, "stride": 1}),
    ],
)
def test_work_shared_by_threads(device, cases, threads, shape, arguments, layout):
    threads(3)
    draw, *_ = cases(1)
    name = f"{'adaptive_' * ('output_size' in arguments)}{{}}_pool{len(shape) - 2}d"
    x = draw.values(shape, torch.float32)
    compare_maxima(draw, device, name.format("max"), x, arguments, layout)
    compare_averages(draw, device, name.format("avg"), x, arguments, layout)


def test_dilated_windows_that_miss_the_input(device, cases):
    """Against padding by hand, since torch reads outside the plane here."""
    for draw in cases(30):
        sizes = [draw.randint(1, 4) for _ in range(2)]
        dilation = [draw.randint(1, n + 1) for n in sizes]
        x = draw.normal(2, draw.choice([1, 5]), *sizes)
        ours_in, exact_in = draw.laid_out(x, device).requires_grad_(), x.clone().requires_grad_()
        ours, indices = SF.max_pool2d(ours_in, 2, 1, 1, dilation, return_indices=True)
        exact = F.max_pool2d(F.pad(exact_in, (1, 1, 1, 1), value=-math.inf), 2, 1, 0, dilation)
        assert_near(ours, exact)
        assert torch.equal(indices.cpu() == -1, exact.isinf())
        assert_same_gradients(draw, ours, [ours_in], exact, [exact_in])
