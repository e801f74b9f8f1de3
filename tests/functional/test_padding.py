"""pad and flip on random ranks, strides and dtypes, against numpy."""

import itertools

import numpy as np
import pytest
import torch

import stn.functional as SF
from tests.support.draw import FLOATS, assert_same_gradients

NUMPY_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}
DTYPES = (
    *FLOATS,
    *FLOATS,
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.int64,
    torch.complex64,
    torch.complex128,
)


def padded_numbers(shape, pad, mode):
    """Return the 1-based index of the input element that each output copies; 0 is the constant."""
    numbers = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    for dim, before, after in zip(range(-1, -9, -1), pad[::2], pad[1::2], strict=False):
        numbers = np.moveaxis(numbers, dim, 0)
        order = np.arange(1, len(numbers) + 1)
        if mode == "circular":
            order = order[max(-before, 0) : len(order) + min(after, 0)]
        order = np.pad(order, (max(before, 0), max(after, 0)), NUMPY_MODES[mode])
        if mode != "circular":
            order = order[max(-before, 0) : len(order) + min(after, 0)]
        numbers = np.moveaxis(np.concatenate([0 * numbers[:1], numbers])[order], 0, dim)
    return torch.from_numpy(numbers.copy())


def compare(draw, device, call, x, numbers, value=0, layout=None):
    def gather(tensor):
        return torch.cat([tensor.new_tensor([value]), tensor.flatten()])[numbers]

    ours_in = draw.laid_out(x, device, layout).requires_grad_(x.is_floating_point())
    ours = call(ours_in)
    assert ours.dtype == x.dtype and torch.equal(ours.cpu(), gather(x))
    if x.is_floating_point():
        exact_in = x.double().requires_grad_()
        assert_same_gradients(draw, ours, [ours_in], gather(exact_in), [exact_in])


@pytest.mark.sharded
def test_pad(device, cases):
    for draw in cases(200):
        shape, mode = draw.sizes(draw.randint(1, 6), 5), draw.choice(list(NUMPY_MODES))
        pad = []
        for index, n in enumerate(reversed(shape[draw.randrange(len(shape)) :])):
            most = draw.choice([0, 2, 2, 2 * n + 3 if index < 2 else 1])
            before = draw.randint(-(n // 2), most) if most else 0
            least = 1 - n - (min(before, 0) if mode in ("constant", "circular") else before)
            pad += [before, draw.randint(least, max(most, least)) if most else 0]
        x = draw.values(shape, draw.choice(DTYPES))
        value = draw.choice([None, 1, 7]) if mode == "constant" else None
        numbers = padded_numbers(shape, pad, mode)
        compare(draw, device, lambda t: SF.pad(t, pad, mode, value), x, numbers, value or 0)


@pytest.mark.parametrize("channels_last", [False, True])
def test_gradient_of_padding_axes_of_size_one(device, channels_last):
    form = torch.channels_last if channels_last else torch.contiguous_format
    pad = [1, 0, 0, 1, 2, 0, 0, 1]
    for shape in itertools.product([1, 2], repeat=4):
        x = torch.empty(shape, device=device, memory_format=form).fill_(0).requires_grad_()
        numbers = padded_numbers(shape, pad, "replicate")
        grad = torch.arange(float(numbers.numel()))
        (ours,) = torch.autograd.grad(SF.pad(x, pad, "replicate"), x, grad.view_as(numbers).to(x))
        assert torch.equal(ours.flatten().cpu(), numbers.flatten().bincount(grad)[1:]), shape


def test_flip(device, cases):
    for draw in cases(100):
        rank = draw.randint(1, 7)
        x = draw.values(draw.sizes(rank, 4), draw.choice(DTYPES))
        dims = [d - rank * draw.flag() for d in draw.sample(range(rank), draw.randint(0, rank))]
        numbers = np.flip(np.arange(1, x.numel() + 1).reshape(x.shape), dims)
        compare(draw, device, lambda t: SF.flip(t, dims), x, torch.from_numpy(numbers.copy()))


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize(
    ("shape", "pad", "layout"),
    [
        ((2, 70001), (40000, 3), "contiguous"),
        ((3, 5, 90, 70), (2, 1, 3, -2), "contiguous"),
        ((3, 5, 90, 70), (2, 1, 3, -2), "channels_last"),
        ((1, 1100, 6, 7), (1, 1, 1, 1), "channels_last"),
    ],
)
def test_work_shared_by_threads(device, cases, threads, mode, shape, pad, layout):
    threads(3)
    draw, *_ = cases(1)
    x, numbers = draw.values(shape, torch.float32), padded_numbers(shape, pad, mode)
    compare(draw, device, lambda t: SF.pad(t, pad, mode), x, numbers, layout=layout)


def test_complex_gradient(device):
    x = torch.tensor([1 + 2j, 3j, 4], device=device, requires_grad=True)
    SF.pad(x, (2, 0), "reflect").backward(torch.tensor([1j, 2, 3, 4j, 5], device=device))
    assert x.grad.tolist() == [3, 2 + 4j, 5 + 1j]


def test_lazy_conjugates_and_negations_are_resolved(device):
    x = torch.tensor([1 + 2j, 3 - 4j], device=device)
    assert SF.flip(x.conj(), [0]).tolist() == [3 + 4j, 1 - 2j]
    assert SF.pad(x.conj().imag, (1, 0), value=9).tolist() == [9, -2, 4]


def test_scalars_expansions_and_many_dimensions(device):
    scalar = torch.tensor(3.0, device=device)
    assert SF.flip(scalar, [0]).item() == SF.pad(scalar, ()).item() == 3
    wide = torch.arange(3, device=device).expand(2, 3)
    assert SF.flip(wide, [0, 1]).tolist() == [[2, 1, 0]] * 2
    many = torch.arange(2**12, device=device).view([2] * 12)
    assert torch.equal(SF.flip(many, range(0, 12, 2)), many.flip(list(range(0, 12, 2))))


def test_constants_are_exact(device):
    def constant(value, dtype):
        return SF.pad(torch.zeros(1, dtype=dtype, device=device), (1, 0), value=value)[0]

    assert constant(2**62 + 1, torch.int64).item() == 2**62 + 1
    assert constant(1.7, torch.int32).item() == 1
    assert not constant(0.0, torch.float32).signbit() and constant(-0.0, torch.float32).signbit()
    assert constant(1 - 2j, torch.complex128).item() == 1 - 2j


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
def test_long_rows_at_every_alignment(device, cases, dtype):
    for draw in cases(12):
        shape = [2, draw.randint(1, 5), 512 // dtype.itemsize + draw.randint(-1, 17)]
        x, mode = draw.values(shape, dtype), draw.choice(list(NUMPY_MODES))
        pad = [draw.randint(0, 17), draw.randint(0, 17), 1, 0]
        numbers = padded_numbers(shape, pad, mode)
        compare(draw, device, lambda t: SF.pad(t, pad, mode), x, numbers, layout="contiguous")
        dims = draw.choice([[1], [2], [1, 2]])
        assert torch.equal(SF.flip(x.to(device), dims).cpu(), x.flip(dims))
