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
from stn.registration._solve.deform import warp_moving
from stn.registration._solve.pyramid import PyramidLevel, PyramidPair, total

_BLOCKS = {2: 12, 3: 6}  # `Judge` splits each axis into this many blocks.


class Evidence(NamedTuple):
    """The evidence that two images are aligned.

    Attributes:
        agreement: The correlation of the directions of their edges: 0 for chance, 1 for perfect.
        significance: The same correlation in standard deviations of what chance would give. It
            grows with the number of independent edges that the images share.
    """

    agreement: float
    significance: float


def _gradient(values: Tensor, level: PyramidLevel) -> Tensor:
    """Return central differences (1, ndim, *size), per two voxels of the smallest spacing."""
    scales = level.spacing.min() / level.spacing[::-1]
    pairs = zip(neighbors(values), scales.tolist(), strict=True)
    return torch.cat([(ahead - behind).mul_(scale) for (behind, ahead), scale in pairs], 1)


def _directions(values: Tensor, level: PyramidLevel, weights: Tensor) -> Tensor:
    """Describe each voxel's edge by channels that don't change if the contrast is inverted.

    The channels are the traceless part of the gradient's outer product with itself. All strong
    edges get about the same length, and edges far weaker than the mean get almost none.
    """
    gradient = _gradient(values, level)
    square = gradient.square().sum(1, keepdim=True)
    mean = total(square * weights) / (total(weights) + 1e-9)
    x, y, *rest = gradient.split(1, 1)
    channels = [(x * x - y * y) / 2, x * y]
    for z in rest:
        channels += [x * z, y * z, (3 * z * z - square) / 12**0.5]
    return torch.cat(channels, 1).mul_(weights / square.add_(mean + 1e-12))


def _interior(weights: Tensor) -> Tensor:
    """Drop the voxels next to the end of the overlap, whose gradients use invalid neighbors."""
    interior = SF.gaussian_blur(weights, 0.7, truncate=1.5).sub_(0.8).mul_(5).clamp_(min=0)
    return interior if total(interior) > 0.1 * total(weights) else weights


def edge_evidence(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> Evidence:
    weights = _interior(weights)
    both = torch.cat([_directions(x, fixed, weights) for x in (fixed.values, warped)])
    energy = both.square().sum(1)
    terms = [(both[0] * both[1]).sum(0), energy[0] * energy[1], *energy]
    for axis in range(2, both.dim()):
        terms += list((both * both.roll(1, axis)).sum(1))
    sums = torch.stack(terms).sum(-1).flatten(1).cpu().numpy().sum(1, dtype=float)
    product, variance, energies = sums[0], sums[1] / both.shape[1], sums[2:4] + 1e-12
    agreement = float(np.clip(product / energies.prod() ** 0.5, 0, 1))
    # Neighboring voxels are not independent. Bartlett's formula gives the factor by which that
    # raises the variance, from each image's correlation with its own neighbors.
    lagged = (sums[4:].reshape(-1, 2) / energies).prod(1).clip(0, 0.99)
    deviation = math.sqrt(variance * ((1 + lagged) / (1 - lagged)).prod() + 1e-12)
    # Fisher's transformation gives a nearly perfect match the extra weight that it deserves.
    gain = math.atanh(min(agreement, 0.995)) / max(agreement, 1e-9)
    return Evidence(agreement, float(gain * product / deviation))


def evidence_for(pair: PyramidPair, matrix: np.ndarray, coarser: int = 0) -> Evidence:
    """Return the evidence for a matrix, at `coarser` levels above the evaluation level."""
    pair, reorder = pair.on_smaller(matrix)
    fixed, moving = pair.at(pair.evaluation_level + coarser, reorder(matrix))
    return edge_evidence(fixed, *warp_moving(fixed, moving, reorder(matrix)))


class Judge:
    """Compares displacement fields by the edges that they line up on one pyramid level."""

    def __init__(self, pair: PyramidPair, level: int, matrix: np.ndarray, field: Tensor) -> None:
        self._fixed, self._moving = pair.at(level, matrix)
        self._matrix = matrix
        warped, weights = warp_moving(self._fixed, self._moving, matrix, field)
        self._weights = _interior(weights)
        self._edges = _directions(self._fixed.values, self._fixed, self._weights)
        self._errors = self._block_errors(warped)

    def _block_errors(self, warped: Tensor) -> np.ndarray:
        """Return each block's mismatch. The sum over blocks is about 1 for unrelated images."""
        fixed = self._fixed
        errors = _directions(warped, fixed, self._weights).sub_(self._edges).square_()
        pool = SF.adaptive_avg_pool2d if fixed.ndim == 2 else SF.adaptive_avg_pool3d
        blocks = pool(
            errors.sum(1, keepdim=True), [min(n, _BLOCKS[fixed.ndim]) for n in fixed.size]
        )
        chance = 2 * total(self._edges.square()) / warped.numel() + 1e-12
        return blocks.cpu().numpy().ravel().astype(float) / (chance * blocks.numel())

    def gains(self, field: Tensor) -> np.ndarray:
        """Return how much of the first field's mismatch `field` removes in each block."""
        warped = warp_moving(self._fixed, self._moving, self._matrix, field)[0]
        return self._errors - self._block_errors(warped)

    def prefers(self, field: Tensor, chance_gain: float) -> bool:
        """Return whether `field` is better than the first field by more than chance explains.

        `chance_gain` is the fraction of the mismatch that such a fit removes from unrelated images.
        The better the images already match, the less there is to gain by chance.
        """
        gains = self.gains(field)
        # The gain must also be spread over several blocks: this is a test of the blocks' signs.
        is_significant = gains.sum() > 2 * np.linalg.norm(gains)
        return bool(is_significant and gains.sum() > chance_gain * self._errors.sum() ** 2)


def unit_contrast(values: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """Subtract the local mean and divide by the local contrast. The result is 0 outside."""
    coverage = SF.gaussian_blur(weights, sigma, truncate=2.5).add_(1e-3)
    mean = SF.gaussian_blur(values * weights, sigma, truncate=2.5).div_(coverage)
    detail = (values - mean).mul_(weights)
    power = SF.gaussian_blur(detail.square(), sigma, truncate=2.5).div_(coverage)
    # The floor keeps the noise of flat regions from being amplified.
    floor = 0.1 * power.mean(-1).flatten(1).mean(1).view(-1, *[1] * (values.dim() - 1))
    return detail.mul_(power.add_(floor + 1e-12).rsqrt_())


def remaining_shift(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> Tensor:
    """Estimate how far each region is still misaligned, in world units, as Lucas and Kanade do.

    The estimate can't exceed a few voxels of this level.
    """

    def local(values: Tensor) -> Tensor:
        return SF.gaussian_blur(values * weights, 3.0, truncate=2.5)

    a, b = (unit_contrast(x, weights, 3.0) for x in (fixed.values, warped))
    b *= local(a * b).sign()
    slopes = _gradient(a + b, fixed) / 4
    stiffness = local(slopes.square().mean(1, keepdim=True))
    shift = local(slopes * (a - b)) / (stiffness + 0.05 * stiffness.mean() + 1e-12)
    return shift.square().sum(1, keepdim=True).sqrt() * float(fixed.spacing.min())
