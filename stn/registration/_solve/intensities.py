"""Scaling intensities to [0, 1], and fitting a map from one image's intensities to another's."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._solve.pyramid import PyramidLevel, dot, resized

_SAMPLES = 20_000
# When an image's intensity range is computed, this fraction of its pixels is ignored at each end of
# the range. Such outliers come from metal implants or defective pixels, for example.
_OUTLIER_FRACTION = 0.002
_GRAY_LEVELS = 16
_SHADING_SIDE = 16
# Uneven illumination is estimated as the ratio of two images' intensities. This offset is added to
# both intensities, so that the ratio is finite for black pixels.
_DARK_OFFSET = 0.05


def value_range(values: Tensor, mask: Tensor | None) -> tuple[float, float]:
    """Return the lowest and highest value inside the mask, ignoring a few outliers."""
    valid = values.flatten()
    if mask is not None:  # NumPy selects several times as fast as torch.
        valid = torch.from_numpy(values.cpu().numpy()[mask.cpu().numpy()])
    # To save time, look at only every `stride`-th value. The stride is a prime that doesn't divide
    # common image widths, so that these values come from all columns of the image.
    stride = next(s for s in (1, 7, 31, 127, 509, 2039) if len(valid) < s * _SAMPLES or s == 2039)
    sample = np.sort(valid[::stride].cpu().numpy())
    low, high = (
        float(sample[round(q * (len(sample) - 1))])
        for q in (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION)
    )
    # If the image is nearly all background, its real content looks like outliers. In that case,
    # use the true minimum and maximum.
    is_content = abs(sample - sample[len(sample) // 2]) > 0.1 * (high - low)
    if np.count_nonzero(is_content) < 0.02 * len(sample):
        low, high = (end.item() for end in valid.aminmax())
    return low, high


@dataclass(frozen=True)
class IntensityMap:
    """A map from the fixed image's intensities to the moving image's.

    The map is a linear function. If `shading` is set, the function's result is multiplied by it.
    `shading` is a smooth gain that models uneven illumination. It covers the fixed image at a low
    resolution.
    """

    slope: float
    offset: float
    shading: Tensor | None = None

    def __call__(self, fixed: Tensor) -> Tensor:
        values = (fixed * self.slope).add_(self.offset)
        if self.shading is None:
            return values
        return (
            values.add_(_DARK_OFFSET)
            .mul_(resized(self.shading, fixed.shape[2:]))
            .sub_(_DARK_OFFSET)
        )


def fit_intensity_map(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> IntensityMap | None:
    """Fit a map from the fixed image's intensities to those of the roughly aligned `warped` image.

    The map is a linear function, optionally multiplied by a smooth gain (shading). Return None if
    no such map fits well, as for scans of different modalities.
    """
    a, b, probabilities = _flat(fixed.values), _flat(warped), _flat(weights)
    probabilities = probabilities / (probabilities.sum() + 1e-9)
    variance_b = _variance(b, probabilities)
    if min(_variance(a, probabilities), variance_b) < 1e-8:
        return None
    uniform = _fit_line(a, b, probabilities)
    shading = _estimate_shading(fixed, uniform, warped, weights, rounds=1)
    linear = uniform.slope * a + uniform.offset
    shaded = (linear + _DARK_OFFSET) * _flat(resized(shading, fixed.size)) - _DARK_OFFSET
    uniform_error, shaded_error = (
        dot(probabilities, (b - linear) ** 2),
        dot(probabilities, (b - shaded) ** 2),
    )

    # Judge each map by comparing its error with that of a more flexible map: the shaded map with a
    # nonlinear one, and the uniform map with the shaded one. A fixed threshold would not work,
    # because misalignment leaves some error under any map.
    nonlinear_error = min(
        _residual_variance(b, shaded, probabilities), _residual_variance(shaded, b, probabilities)
    )
    if shaded_error > min(2 * nonlinear_error + 0.03 * variance_b, variance_b):
        return None
    if uniform_error < 1.3 * shaded_error + 0.005 * variance_b:
        return uniform
    # Divide `warped` by the estimated shading and fit the linear function again, because shading
    # inflates the variance and so biases the slope.
    light = resized(_estimate_shading(fixed, uniform, warped, weights, rounds=6), fixed.size)
    line = _fit_line(a, _flat((warped + _DARK_OFFSET) / light) - _DARK_OFFSET, probabilities)
    return replace(line, shading=_estimate_shading(fixed, line, warped, weights, rounds=6))


def _flat(values: Tensor) -> np.ndarray:
    """Return the values as a flat array. Of a large image, a sample is enough for a few means."""
    return values.cpu().numpy().ravel()[:: 11 if values.numel() > 2**15 else 1].astype(float)


def _variance(values: np.ndarray, probabilities: np.ndarray) -> float:
    return dot(probabilities, (values - dot(probabilities, values)) ** 2)


def _fit_line(a: np.ndarray, b: np.ndarray, probabilities: np.ndarray) -> IntensityMap:
    """Fit a linear map from `a` to `b` by matching their weighted means and variances.

    A least-squares fit would underestimate the slope while the images are still misaligned.
    """
    slope = (_variance(b, probabilities) / _variance(a, probabilities)) ** 0.5
    return IntensityMap(slope, dot(probabilities, b - slope * a))


def _estimate_shading(
    fixed: PyramidLevel, line: IntensityMap, warped: Tensor, weights: Tensor, rounds: int
) -> Tensor:
    """Estimate a smooth gain, as the ratio of the local means of `warped` and `line(fixed)`.

    The local means come from a Gaussian blur whose sigma is a sixth of the image's longest side.
    """
    size = [min(n, _SHADING_SIDE) for n in fixed.size]
    pool = SF.adaptive_avg_pool2d if fixed.ndim == 2 else SF.adaptive_avg_pool3d
    means = pool(
        torch.cat([warped, line(fixed.values)], 1).add_(_DARK_OFFSET).clamp_(min=0).mul_(weights),
        size,
    )
    extent = fixed.spacing * fixed.size
    sigma, shading = (extent.max() / 6 / extent * size).tolist(), torch.ones_like(means[:, :1])
    # Refine the estimate in several rounds, because a single blur underestimates a gradual change
    # of the gain near the image's edge.
    for _ in range(rounds):
        blurred = SF.gaussian_blur(means, sigma, truncate=3) + 1e-4
        ratio = blurred[:, :1] / blurred[:, 1:]
        shading *= ratio
        means[:, 1:] *= ratio
    return shading


def _residual_variance(values: np.ndarray, by: np.ndarray, probabilities: np.ndarray) -> float:
    """Group `values` by the gray level of `by`, and return the weighted within-group variance."""
    level = (by.clip(0, 1) * (_GRAY_LEVELS - 0.5)).astype(int)
    means = np.bincount(level, probabilities * values) / (np.bincount(level, probabilities) + 1e-12)
    return dot(probabilities, (values - means[level]) ** 2)
