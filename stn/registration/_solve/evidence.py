"""Measuring how well the edges of two images line up, and how far that is above chance.

No optimizer maximizes these measures, so they are an independent check of the optimizers' results.
They don't depend on the contrast of the images.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.backends.reference.fields import neighbors
from stn.functional._ops.fields import edge_directions_op
from stn.registration._solve.deform import warp_moving
from stn.registration._solve.pyramid import PyramidLevel, PyramidPair, total

# `Judge` scores an image block by block. It splits each image axis into `_BLOCKS[ndim]` blocks.
_BLOCKS = {2: 12, 3: 6}


class Evidence(NamedTuple):
    """The evidence that two images are aligned.

    Attributes:
        agreement: The correlation between the edge directions of the two images. It is about 0 for
            unrelated images, and 1 for a perfect match.
        significance: A z-score: how many standard deviations the correlation is above chance. It
            grows with the number of independent edges that the images share.
    """

    agreement: float
    significance: float


def _gradient(values: Tensor, level: PyramidLevel) -> Tensor:
    """Return the gradient by central differences, with the shape (1, ndim, *size).

    Each component is the change over the same distance: twice the smallest voxel spacing.
    """
    scales = level.spacing.min() / level.spacing[::-1]
    pairs = zip(neighbors(values), scales.tolist(), strict=True)
    return torch.cat([(ahead - behind).mul_(scale) for (behind, ahead), scale in pairs], 1)


def _directions(values: Tensor, level: PyramidLevel, weights: Tensor) -> Tensor:
    """Encode the edge direction at each voxel as a vector that ignores the gradient's sign."""
    return edge_directions_op(values, weights, (level.spacing.min() / level.spacing).tolist())


def _interior(weights: Tensor) -> Tensor:
    """Return `weights` with zeros along the border of the region where the images overlap.

    The border is excluded because its gradients depend on voxels outside the overlap. If too little
    weight would remain, `weights` is returned unchanged.
    """
    interior = SF.gaussian_blur(weights, 0.7, truncate=1.5).sub_(0.8).mul_(5).clamp_(min=0)
    return interior if total(interior) > 0.1 * total(weights) else weights


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    # Unlike `np.dot`, `einsum` never uses threads, so its rounding doesn't depend on their number.
    return float(np.einsum("...i,...i", a, b).sum())


def edge_evidence(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> Evidence:
    weights = _interior(weights)
    a, b = (
        _directions(x, fixed, weights)[0].flatten(1).cpu().numpy() for x in (fixed.values, warped)
    )
    energy = [np.einsum("ci,ci->i", x, x) for x in (a, b)]
    product, variance = _dot(a, b), _dot(*energy) / len(a)
    energies = np.array([x.sum() for x in energy], float) + 1e-12
    agreement = float(np.clip(product / energies.prod() ** 0.5, 0, 1))
    # Neighboring voxels are correlated, which multiplies the variance of `product` by a factor.
    # Estimate that factor with Bartlett's formula, from each image's autocorrelation at a lag of
    # one voxel.
    strides = np.cumprod([1, *fixed.size[:0:-1]])
    lagged = np.array([[_dot(x[:, lag:], x[:, :-lag]) for x in (a, b)] for lag in strides])
    lagged = (lagged / energies).prod(1).clip(0, 0.99)
    deviation = math.sqrt(variance * ((1 + lagged) / (1 - lagged)).prod() + 1e-12)
    # Apply Fisher's z-transformation (atanh), which raises the significance of a correlation that
    # is close to 1.
    gain = math.atanh(min(agreement, 0.995)) / max(agreement, 1e-9)
    return Evidence(agreement, float(gain * product / deviation))


def evidence_for(pair: PyramidPair, matrix: np.ndarray, coarser: int = 0) -> Evidence:
    """Measure how well `matrix` aligns the edges of the two images.

    The images are compared at the pyramid level `pair.evaluation_level + coarser`. A higher level
    has a lower resolution.
    """
    pair, reorder = pair.on_smaller(matrix)
    fixed, moving = pair.at(pair.evaluation_level + coarser, reorder(matrix))
    return edge_evidence(fixed, *warp_moving(fixed, moving, reorder(matrix)))


class Judge:
    """Compares displacement fields by how well they align the images' edges on a pyramid level."""

    def __init__(self, pair: PyramidPair, level: int, matrix: np.ndarray, field: Tensor) -> None:
        self._fixed, self._moving = pair.at(level, matrix)
        self._matrix = matrix
        warped, weights = warp_moving(self._fixed, self._moving, matrix, field)
        self._weights = _interior(weights)
        self._edges = _directions(self._fixed.values, self._fixed, self._weights)
        self._errors = self._block_errors(warped)

    def _block_errors(self, warped: Tensor) -> np.ndarray:
        """Return, for each image block, how much the edges of `warped` and the fixed image differ.

        The edges are compared by their directions. The sum over all blocks is about 1 for unrelated
        images.
        """
        fixed = self._fixed
        errors = _directions(warped, fixed, self._weights).sub_(self._edges).square_()
        pool = SF.adaptive_avg_pool2d if fixed.ndim == 2 else SF.adaptive_avg_pool3d
        blocks = pool(
            errors.sum(1, keepdim=True), [min(n, _BLOCKS[fixed.ndim]) for n in fixed.size]
        )
        chance = 2 * total(self._edges.square()) / warped.numel() + 1e-12
        return blocks.cpu().numpy().ravel().astype(float) / (chance * blocks.numel())

    def gains(self, field: Tensor) -> np.ndarray:
        """Return the decrease in edge mismatch that `field` achieves in each block of the image.

        The baseline is the field that was passed to the constructor.
        """
        warped = warp_moving(self._fixed, self._moving, self._matrix, field)[0]
        return self._errors - self._block_errors(warped)

    def prefers(self, field: Tensor, chance_gain: float) -> bool:
        """Return whether `field` improves the alignment more than would be expected by chance.

        The baseline is the field that was passed to the constructor.

        Fitting a field reduces the mismatch of the images' edges even if the images are unrelated.
        `chance_gain` is the size of that reduction, as a fraction of the mismatch. It is multiplied
        by the square of the baseline's mismatch to give the required improvement, because images
        that already match well can gain little by chance.
        """
        gains = self.gains(field)
        # `gains` has one value per block of the image. This condition holds only if several blocks
        # improve, so a large gain in a single block is not enough.
        is_significant = gains.sum() > 2 * np.linalg.norm(gains)
        return bool(is_significant and gains.sum() > chance_gain * self._errors.sum() ** 2)


def unit_contrast(values: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """Subtract the local mean and divide by the local contrast. Voxels of weight 0 become 0."""
    coverage = SF.gaussian_blur(weights, sigma, truncate=2.5).add_(1e-3)
    mean = SF.gaussian_blur(values * weights, sigma, truncate=2.5).div_(coverage)
    detail = (values - mean).mul_(weights)
    power = SF.gaussian_blur(detail.square(), sigma, truncate=2.5).div_(coverage)
    # Add `floor` to the local variance, so that the division does not amplify noise in flat
    # regions.
    floor = 0.1 * power.mean(-1).flatten(1).mean(1).view(-1, *[1] * (values.dim() - 1))
    return detail.mul_(power.add_(floor + 1e-12).rsqrt_())


def remaining_shift(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> Tensor:
    """Estimate how far each region is still misaligned, in world units (Lucas-Kanade method).

    The estimated distance can't exceed a few voxels of the pyramid level `fixed`.
    """

    def local(values: Tensor) -> Tensor:
        return SF.gaussian_blur(values * weights, 3.0, truncate=2.5)

    a, b = (unit_contrast(x, weights, 3.0) for x in (fixed.values, warped))
    b *= local(a * b).sign()
    slopes = _gradient(a + b, fixed) / 4
    stiffness = local(slopes.square().mean(1, keepdim=True))
    shift = local(slopes * (a - b)) / (stiffness + 0.05 * stiffness.mean() + 1e-12)
    return shift.square().sum(1, keepdim=True).sqrt() * float(fixed.spacing.min())
