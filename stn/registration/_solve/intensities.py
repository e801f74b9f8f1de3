"""Bringing values into [0, 1], and finding out whether two images share an intensity scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._solve.grids import Grid, resized
from stn.registration._solve.measures import T

_SAMPLES = 20_000
_OUTLIERS = 0.002  # the share at either end that is clamped, such as metal or hot pixels
_LEVELS = 16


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
class Translation:
    """From the fixed image's values to the moving one's: a straight line, and uneven brightness."""

    slope: float
    offset: float
    shading: Tensor  # a smooth factor, on a coarse copy of the fixed grid

    def __call__(self, fixed: Tensor) -> Tensor:
        return (fixed * self.slope).add_(self.offset).mul_(resized(self.shading, fixed.shape[2:]))


def translation_between(fixed: Grid, warped: Tensor, weights: Tensor) -> Translation | None:
    """For images that are roughly aligned. None if no straight line will do: a second contrast."""
    a, b, shares = (x.flatten().cpu().numpy() for x in (fixed.values, warped, weights))
    if shares.sum() < _LEVELS:
        return None
    shares = shares / shares.sum()
    mean_a, mean_b = shares @ a, shares @ b
    spread_a, spread_b = (shares @ (x * x) for x in (a - mean_a, b - mean_b))
    if min(spread_a, spread_b) < 1e-8:
        return None
    # By moments, since a regression's slope would shrink with what is still misaligned.
    slope = float(np.sqrt(spread_b / spread_a))
    offset = float(mean_b - slope * mean_a)
    straight = fixed.values * slope + offset
    small = fixed.size if max(fixed.size) < 24 else [max(n // 4, 1) for n in fixed.size]
    sums = torch.cat([warped, straight], 1).add_(0.05).clamp_(min=0).mul_(weights)
    sums = (SF.adaptive_avg_pool2d, SF.adaptive_avg_pool3d)[fixed.ndim - 2](sums, small)
    extent = fixed.spacing * fixed.size
    sums = SF.gaussian_blur(sums, (extent.max() / T["shade"] / extent * small).tolist(), truncate=3)
    translation = Translation(slope, offset, (sums[:, :1] + 1e-4) / (sums[:, 1:] + 1e-4))

    expected = translation(fixed.values).flatten().cpu().numpy()
    error = shares @ (b - expected) ** 2
    best = min(_unexplained(b, expected, shares), _unexplained(expected, b, shares))
    T["dbg"] = (round(float(error / best), 2), round(float(error / spread_b), 2))
    return (
        translation
        if error < T.get("thr", 2) * best + 0.01 * spread_b and error < spread_b
        else None
    )


def _unexplained(values: np.ndarray, by: np.ndarray, shares: np.ndarray) -> float:
    """The variance that is left when `values` may be any function of `by`."""
    level = (by.clip(0, 1) * (_LEVELS - 0.5)).astype(int)
    means = np.bincount(level, shares * values) / (np.bincount(level, shares) + 1e-12)
    return float(shares @ (values - means[level]) ** 2)
