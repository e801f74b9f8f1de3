"""Bringing values into [0, 1], and finding out whether two images share an intensity scale."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._solve.grids import Grid, resized

_SAMPLES = 20_000
_OUTLIERS = 0.002  # the share at either end that is clamped, such as metal or hot pixels
_GRAY_LEVELS = 16
_SHADING_SIDE = 16
_DARK = 0.05  # is added before a ratio is taken, so that the background has one


def value_range(values: Tensor, mask: Tensor | None) -> tuple[float, float]:
    """The lowest and highest value that count, apart from a few outliers."""
    counted = values.flatten() if mask is None else values[mask]
    # A stride that shares no factor with usual sizes visits every column.
    stride = next(s for s in (1, 7, 31, 127, 509, 2039) if len(counted) < s * _SAMPLES or s == 2039)
    some = np.sort(counted[::stride].cpu().numpy())
    low, high = (float(some[round(q * (len(some) - 1))]) for q in (_OUTLIERS, 1 - _OUTLIERS))
    # In a sparse image the outliers are all that there is to see.
    if np.count_nonzero(abs(some - np.median(some)) > 0.1 * (high - low)) < 0.02 * len(some):
        low, high = (end.item() for end in counted.aminmax())
    return low, high


@dataclass(frozen=True)
class Rescaling:
    """From the fixed image's values to the moving one's: a straight line, and uneven light."""

    slope: float
    offset: float
    shading: Tensor | None = None  # a smooth factor, on a tiny copy of the fixed grid

    def __call__(self, fixed: Tensor) -> Tensor:
        values = (fixed * self.slope).add_(self.offset)
        if self.shading is None:
            return values
        return values.add_(_DARK).mul_(resized(self.shading, fixed.shape[2:])).sub_(_DARK)


def rescaling_between(fixed: Grid, warped: Tensor, weights: Tensor) -> Rescaling | None:
    """For images that are roughly aligned. None if they are of two contrasts."""
    a, b, shares = _flat(fixed.values), _flat(warped), _flat(weights)
    shares = shares / (shares.sum() + 1e-9)
    spread_b = _variance(b, shares)
    if min(_variance(a, shares), spread_b) < 1e-8:
        return None
    even = _line(a, b, shares)
    shading = _shading(fixed, even, warped, weights, rounds=1)
    straight, shaded = (_flat(x(fixed.values)) for x in (even, replace(even, shading=shading)))
    even_error, shaded_error = shares @ (b - straight) ** 2, shares @ (b - shaded) ** 2

    # Misalignment leaves an error under any model, so each is judged against a freer one.
    curved_error = min(_unexplained(b, shaded, shares), _unexplained(shaded, b, shares))
    if shaded_error > min(2 * curved_error + 0.03 * spread_b, spread_b):
        return None
    if even_error < 1.3 * shaded_error + 0.005 * spread_b:
        return even
    # Uneven light widens the spread, so the line is fitted once more without it.
    light = resized(_shading(fixed, even, warped, weights, rounds=6), fixed.size)
    line = _line(a, _flat((warped + _DARK) / light) - _DARK, shares)
    return replace(line, shading=_shading(fixed, line, warped, weights, rounds=6))


def _flat(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().ravel()


def _variance(values: np.ndarray, shares: np.ndarray) -> float:
    return float(shares @ (values - shares @ values) ** 2)


def _line(a: np.ndarray, b: np.ndarray, shares: np.ndarray) -> Rescaling:
    """By moments, since a regression's slope would shrink with what is still misaligned."""
    slope = (_variance(b, shares) / _variance(a, shares)) ** 0.5
    return Rescaling(slope, float(shares @ b - slope * (shares @ a)))


def _shading(fixed: Grid, line: Rescaling, found: Tensor, weights: Tensor, rounds: int) -> Tensor:
    """The ratio of two images' local means, over a sixth of the field of view."""
    size = [min(n, _SHADING_SIDE) for n in fixed.size]
    pool = SF.adaptive_avg_pool2d if fixed.ndim == 2 else SF.adaptive_avg_pool3d
    means = pool(
        torch.cat([found, line(fixed.values)], 1).add_(_DARK).clamp_(min=0).mul_(weights), size
    )
    extent = fixed.spacing * fixed.size
    sigma, shading = (extent.max() / 6 / extent * size).tolist(), torch.ones_like(means[:, :1])
    for _ in range(rounds):  # a blur flattens a ramp near the edge, which the later rounds restore
        blurred = SF.gaussian_blur(means, sigma, truncate=3) + 1e-4
        ratio = blurred[:, :1] / blurred[:, 1:]
        shading *= ratio
        means[:, 1:] *= ratio
    return shading


def _unexplained(values: np.ndarray, by: np.ndarray, shares: np.ndarray) -> float:
    """The variance that is left when `values` may be any function of `by`."""
    level = (by.clip(0, 1) * (_GRAY_LEVELS - 0.5)).astype(int)
    means = np.bincount(level, shares * values) / (np.bincount(level, shares) + 1e-12)
    return float(shares @ (values - means[level]) ** 2)
