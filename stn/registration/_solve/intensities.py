"""Bringing values into [0, 1], and finding out whether two images share an intensity scale."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._solve.grids import Grid, resized

_SAMPLES = 20_000
_OUTLIERS = 0.002  # the share at either end that is clamped, such as metal or hot pixels
_LEVELS = 16
_SHADING_SIDE = 16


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
    """From the fixed image's values to the moving one's."""

    slope: float
    offset: float

    def __call__(self, fixed: Tensor) -> Tensor:
        return (fixed * self.slope).add_(self.offset)


def choose_metric(fixed: Grid, warped: Tensor, weights: Tensor) -> tuple[str, Rescaling | None]:
    """For images that are roughly aligned. Only those that share a scale have a rescaling."""
    a, b, shares = (x.flatten().cpu().numpy() for x in (fixed.values, warped, weights))
    shares = shares / (shares.sum() + 1e-9)
    mean_a, mean_b = shares @ a, shares @ b
    spread_a, spread_b = (shares @ (x * x) for x in (a - mean_a, b - mean_b))
    if min(spread_a, spread_b) < 1e-8:
        return "lncc+mi", None
    # By moments, since a regression's slope would shrink with what is still misaligned.
    slope = float(np.sqrt(spread_b / spread_a))
    rescaling = Rescaling(slope, float(mean_b - slope * mean_a))
    expected = rescaling(fixed.values)
    shaded = expected * _shading(fixed, expected, warped, weights)
    straight, uneven = (x.flatten().cpu().numpy() for x in (expected, shaded))
    error, shaded_error = shares @ (b - straight) ** 2, shares @ (b - uneven) ** 2

    # Misalignment leaves an error under any model, so each is judged against a freer one.
    curved_error = min(_unexplained(b, uneven, shares), _unexplained(uneven, b, shares))
    if shaded_error > min(2 * curved_error + 0.03 * spread_b, spread_b):
        return "lncc+mi", None  # two contrasts
    if error > 1.3 * shaded_error + 0.005 * spread_b:
        return "lncc+mi", None  # one contrast, lit unevenly
    return "lncc+mse", rescaling


def _shading(fixed: Grid, expected: Tensor, found: Tensor, weights: Tensor) -> Tensor:
    """The ratio of two images' local means, over a sixth of the field of view."""
    size = [min(n, _SHADING_SIDE) for n in fixed.size]
    pool = SF.adaptive_avg_pool2d if fixed.ndim == 2 else SF.adaptive_avg_pool3d
    means = pool(torch.cat([found, expected], 1).add_(0.05).clamp_(min=0).mul_(weights), size)
    extent = fixed.spacing * fixed.size
    means = SF.gaussian_blur(means, (extent.max() / 6 / extent * size).tolist(), truncate=3)
    return resized((means[:, :1] + 1e-4) / (means[:, 1:] + 1e-4), fixed.size)


def _unexplained(values: np.ndarray, by: np.ndarray, shares: np.ndarray) -> float:
    """The variance that is left when `values` may be any function of `by`."""
    level = (by.clip(0, 1) * (_LEVELS - 0.5)).astype(int)
    means = np.bincount(level, shares * values) / (np.bincount(level, shares) + 1e-12)
    return float(shares @ (values - means[level]) ** 2)
