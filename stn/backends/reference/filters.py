"""Plain PyTorch implementations of Gaussian blur and local normalized cross-correlation.

Filters are computed as sums of shifted slices, because a GPU may run a convolution in lower
precision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.devices import is_apple
from stn.backends.reference import remap


def _filter_along(input: Tensor, dim: int, taps: Sequence[float], padding: str) -> Tensor:
    """Apply a symmetric 1D filter along `dim`, which must be negative.

    `taps[k]` is the weight at distance k from the center.
    """
    radius, size = len(taps) - 1, input.shape[dim]
    padded = remap.pad(input, [0, 0] * (-1 - dim) + [radius, radius], padding, 0)
    output = input * taps[0]
    for k in range(1, radius + 1):
        pair = padded.narrow(dim, radius - k, size) + padded.narrow(dim, radius + k, size)
        output = torch.add(output, pair, alpha=taps[k])
    return output


def blur(input: Tensor, sigma: Sequence[float], radius: Sequence[int], padding: str) -> Tensor:
    """Apply a Gaussian blur along each spatial axis. `sigma` and `radius` are in pixels."""
    for dim in range(-len(sigma), 0):
        outer = [math.exp(-0.5 * (k / sigma[dim]) ** 2) for k in range(1, radius[dim] + 1)]
        total = 1 + 2 * sum(outer)
        input = _filter_along(input, dim, [tap / total for tap in (1, *outer)], padding)
    return input


def _window_sums(input: Tensor, radius: Sequence[int]) -> Tensor:
    for dim in range(-len(radius), 0):
        input = _filter_along(input, dim, [1.0] * (radius[dim] + 1), "constant")
    return input


def _widened(tensor: Tensor, use_double: bool) -> Tensor:
    return tensor.double() if use_double and not is_apple(tensor.device) else tensor


def _moments(a: Tensor, b: Tensor, radius: Sequence[int], eps: float) -> tuple[Tensor, ...]:
    """Return each window's pixel count, the two means, the two variances and the covariance.

    `eps` is added to both variances.
    """
    count = _window_sums(torch.ones_like(a[:1, :1]), radius)
    mean_a, mean_b, aa, bb, ab = (
        _window_sums(x, radius) / count for x in (a, b, a * a, b * b, a * b)
    )
    variance_a = (aa - mean_a * mean_a).clamp(min=0) + eps
    variance_b = (bb - mean_b * mean_b).clamp(min=0) + eps
    return count, mean_a, mean_b, variance_a, variance_b, ab - mean_a * mean_b


def lncc(a: Tensor, b: Tensor, radius: Sequence[int], eps: float, use_double: bool) -> Tensor:
    """Return the squared correlation of `a` and `b` in the window around each pixel."""
    *_, variance_a, variance_b, covariance = _moments(
        _widened(a, use_double), _widened(b, use_double), radius, eps
    )
    return (covariance * covariance / (variance_a * variance_b)).clamp(max=1).to(a.dtype)


def lncc_grad(
    grad: Tensor, a: Tensor, b: Tensor, radius: Sequence[int], eps: float, use_double: bool
) -> Tensor:
    """Return the gradient of `lncc` with respect to `a`."""
    a, b = _widened(a, use_double), _widened(b, use_double)
    count, mean_a, mean_b, variance_a, variance_b, covariance = _moments(a, b, radius, eps)
    b_factor = 2 * grad / count * covariance / (variance_a * variance_b)
    a_factor = b_factor * covariance / variance_a
    b_factor, a_factor, offset = (
        _window_sums(x, radius) for x in (b_factor, a_factor, a_factor * mean_a - b_factor * mean_b)
    )
    return (b_factor * b - a_factor * a + offset).to(grad.dtype)
