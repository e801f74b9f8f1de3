"""gaussian_blur against matrices built with numpy."""

import numpy as np
import pytest
import torch

import stn
import stn.functional as SF
from tests.support.draw import FLOATS, assert_near, assert_same_gradients

NUMPY_MODES = {"reflection": "symmetric", "zeros": "constant", "circular": "wrap"}


def blur_matrix(size, sigma, padding_mode, truncate):
    radius = int(sigma * truncate + 0.5)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
    padded = np.pad(np.eye(size), ((radius, radius), (0, 0)), NUMPY_MODES[padding_mode])
    return torch.tensor(sum(tap * padded[k : k + size] for k, tap in enumerate(taps)) / taps.sum())


def exact_blur(image, sigmas, padding_mode="reflection", truncate=4.0):
    for dim, sigma in enumerate(sigmas, 2):
        matrix = blur_matrix(image.shape[dim], sigma, padding_mode, truncate)
        image = (image.movedim(dim, -1) @ matrix.T).movedim(-1, dim)
    return image


def test_values_and_gradients(device, cases):
    for draw in cases(40):
        ndim = draw.choice([2, 3])
        shape = (draw.randint(1, 2), draw.choice([1, 3]), *draw.sizes(ndim, 9))
        values = draw.values(shape, draw.choice(FLOATS))
        sigmas = [draw.choice([0, 0.3, 0.5, 0.8, 1, 1.7, 6]) for _ in range(ndim)]
        options = {"padding_mode": draw.choice(list(NUMPY_MODES)), "truncate": draw.choice([2, 4])}
        image, wide = draw.laid_out(values, device).requires_grad_(), values.double().clone()
        ours = SF.gaussian_blur(image, sigmas, **options)
        exact = exact_blur(wide.requires_grad_(), sigmas, **options)
        assert ours.dtype == image.dtype
        assert_near(ours, exact)
        assert_same_gradients(draw, ours, [image], exact, [wide])


@pytest.mark.parametrize("shape", [(1, 1, 37, 150, 131), (1, 1, 301, 203), (3, 1, 3, 90, 77)])
def test_strips_and_threads_leave_no_seams(device, threads, shape):
    image = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    results = []
    for count in (1, 5):
        threads(count)
        results.append(SF.gaussian_blur(image.to(device), 1.2))
    assert_near(results[0], exact_blur(image.double(), [1.2] * (len(shape) - 2)))
    assert_near(results[1], results[0].cpu().double(), noise=1e-7)


@pytest.mark.default_backend
@pytest.mark.parametrize("padding_mode", NUMPY_MODES)
@pytest.mark.parametrize("size", [(40001, 1), (40001, 1, 2), (1, 40001, 2)], ids=str)
def test_a_very_long_axis_has_no_seams(device, size, padding_mode):
    """The CPU kernel divides such an axis into blocks, even with one thread."""
    image = torch.rand(1, 1, *size, generator=torch.Generator().manual_seed(0))
    sigmas = [1.5 * (n > 2) for n in size]
    taps = np.exp(-0.5 * (np.arange(-6, 7) / 1.5) ** 2)
    columns = np.pad(image.double().view(40001, -1), ((6, 6), (0, 0)), NUMPY_MODES[padding_mode])
    exact = np.lib.stride_tricks.sliding_window_view(columns, 13, 0) @ taps / taps.sum()
    ours = SF.gaussian_blur(image.to(device), sigmas, padding_mode=padding_mode)
    assert_near(ours, torch.tensor(exact).view_as(image))


def test_keeps_the_memory_format_and_takes_an_empty_batch(device):
    image = torch.rand(2, 3, 5, 6, device=device).contiguous(memory_format=torch.channels_last)
    assert stn.nn.GaussianBlur(1)(image).is_contiguous(memory_format=torch.channels_last)
    assert SF.gaussian_blur(image[:0], 1).shape == (0, 3, 5, 6)


@pytest.mark.parametrize(
    ("shape", "sigma", "options", "message"),
    [
        ((4, 4), 1, {}, "input must have shape"),
        ((1, 1, 0, 4), 1, {}, "no empty spatial axis"),
        ((1, 1, 4, 4), -1, {}, "sigma must"),
        ((1, 1, 4, 4), float("nan"), {}, "sigma must"),
        ((1, 1, 4, 4), 1e9, {}, "sigma must"),
        ((1, 1, 4, 4), (1, 2, 3), {}, "sigma must be one number or 2"),
        ((1, 1, 4, 4), "1", {}, "sigma must be a number"),
        ((1, 1, 4, 4), 1, {"truncate": 0}, "truncate must"),
        ((1, 1, 4, 4), 1, {"padding_mode": "border"}, "padding_mode must be one of"),
    ],
)
def test_bad_arguments(shape, sigma, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SF.gaussian_blur(torch.zeros(shape), sigma, **options)
