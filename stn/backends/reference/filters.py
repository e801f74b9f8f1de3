"""The twins of the blur and of local correlation.

Filters are sums of shifted slices, because a GPU may run a convolution in lower precision.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stn.backends.reference import remap


def _along(input: Tensor, dim: int, taps: Sequence[float], padding: str) -> Tensor:
    """A symmetric filter along a dimension counted from the end. Its taps start at the center."""
    radius, size = len(taps) - 1, input.shape[dim]
    padded = remap.pad(input, [0, 0] * (-1 - dim) + [radius, radius], padding, 0)
    output = input * taps[0]
    for k in range(1, radius + 1):
        pair = padded.narrow(dim, radius - k, size) + padded.narrow(dim, radius + k, size)
        output = torch.add(output, pair, alpha=taps[k])
    return output


def blur(input: Tensor, sigma: Sequence[float], radius: Sequence[int], padding: str) -> Tensor:
    for dim in range(-len(sigma), 0):
        outer = [math.exp(-0.5 * (k / sigma[dim]) ** 2) for k in range(1, radius[dim] + 1)]
        total = 1 + 2 * sum(outer)
        input = _along(input, dim, [tap / total for tap in (1, *outer)], padding)
    return input


def _window_sums(input: Tensor, radius: Sequence[int]) -> Tensor:
    for dim in range(-len(radius), 0):
        input = _along(input, dim, [1.0] * (radius[dim] + 1), "constant")
    return input


def _widened(tensor: Tensor, use_double: bool) -> Tensor:
    return tensor.double() if use_double and tensor.device.type != "mps" else tensor


def _moments(a: Tensor, b: Tensor, radius: Sequence[int], eps: float) -> tuple[Tensor, ...]:
    """Each window's count of pixels, both means, both variances with eps, and the covariance."""
    count = _window_sums(torch.ones_like(a[:1, :1]), radius)
    mean_a, mean_b, aa, bb, ab = (
        _window_sums(x, radius) / count for x in (a, b, a * a, b * b, a * b)
    )
    variance_a = (aa - mean_a * mean_a).clamp(min=0) + eps
    variance_b = (bb - mean_b * mean_b).clamp(min=0) + eps
    return count, mean_a, mean_b, variance_a, variance_b, ab - mean_a * mean_b


def lncc(a: Tensor, b: Tensor, radius: Sequence[int], eps: float, use_double: bool) -> Tensor:
    *_, variance_a, variance_b, covariance = _moments(
        _widened(a, use_double), _widened(b, use_double), radius, eps
    )
    return (covariance * covariance / (variance_a * variance_b)).clamp(max=1).to(a.dtype)


def lncc_grad(
    grad: Tensor, a: Tensor, b: Tensor, radius: Sequence[int], eps: float, use_double: bool
) -> Tensor:
    a, b = _widened(a, use_double), _widened(b, use_double)
    count, mean_a, mean_b, variance_a, variance_b, covariance = _moments(a, b, radius, eps)
    gain = 2 * grad / count * covariance / (variance_a * variance_b)
    loss = gain * covariance / variance_a
    gain, loss, rest = (
        _window_sums(x, radius) for x in (gain, loss, loss * mean_a - gain * mean_b)
    )
    return (gain * b - loss * a + rest).to(grad.dtype)
