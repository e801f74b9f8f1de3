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
from stn.registration._solve.deform import warp_moving, warp_values
from stn.registration._solve.pyramid import PyramidLevel, PyramidPair, dot, total

# `Judge` scores an image block by block. It splits each image axis into `_BLOCKS[ndim]` blocks.
_BLOCKS = {2: 12, 3: 6}
# `regional_mean` returns a map with this many cells along each axis. It averages over a Gaussian
# window whose sigma is `_REGION_SIGMA` times the image's side length.
_REGION_CELLS, _REGION_SIGMA = 32, 0.05
# Two images count as well aligned if the correlation of their edge directions
# (`Evidence.agreement`) is above this value. For scans of different subjects, such as two people's
# brains, the correlation usually stays below this value.
GOOD_AGREEMENT = 0.6
# `prominence` compares an alignment with those that are shifted by this range of voxels.
_SHIFTS = (3.0, 4.5)
_MAX_AGREEMENT = 0.995  # Fisher's z-transformation is infinite at 1, so its argument is limited.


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
    pairs = zip(neighbors(values), level.axis_scales[::-1].tolist(), strict=True)
    return torch.cat([(ahead - behind).mul_(scale) for (behind, ahead), scale in pairs], 1)


def _directions(values: Tensor, level: PyramidLevel, weights: Tensor) -> Tensor:
    """Encode the edge direction at each voxel as a vector that ignores the gradient's sign."""
    return edge_directions_op(values, weights, level.axis_scales.tolist())


def _interior(weights: Tensor) -> Tensor:
    """Return `weights` with zeros along the border of the region where the images overlap.

    The border is excluded because its gradients depend on voxels outside the overlap. If too little
    weight would remain, `weights` is returned unchanged.
    """
    interior = SF.gaussian_blur(weights, 0.7, truncate=1.5).sub_(0.8).mul_(5).clamp_(min=0)
    return interior if total(interior) > 0.1 * total(weights) else weights


def edge_evidence(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> Evidence:
    weights = _interior(weights)
    a, b = (
        _directions(x, fixed, weights)[0].flatten(1).cpu().numpy() for x in (fixed.values, warped)
    )
    energy = [np.einsum("ci,ci->i", x, x) for x in (a, b)]
    product, variance = dot(a, b), dot(*energy) / len(a)
    energies = np.array([x.sum() for x in energy], float) + 1e-12
    agreement = float(np.clip(product / energies.prod() ** 0.5, 0, 1))
    # Neighboring voxels are correlated, which multiplies the variance of `product` by a factor.
    # Estimate that factor with Bartlett's formula, from each image's autocorrelation at a lag of
    # one voxel.
    strides = np.cumprod([1, *fixed.size[:0:-1]])
    lagged = np.array([[dot(x[:, lag:], x[:, :-lag]) for x in (a, b)] for lag in strides])
    lagged = (lagged / energies).prod(1).clip(0, 0.99)
    deviation = math.sqrt(variance * ((1 + lagged) / (1 - lagged)).prod() + 1e-12)
    # Apply Fisher's z-transformation (atanh), which raises the significance of a correlation that
    # is close to 1.
    gain = math.atanh(min(agreement, _MAX_AGREEMENT)) / max(agreement, 1e-9)
    return Evidence(agreement, float(gain * product / deviation))


def _aligned(
    pair: PyramidPair, matrix: np.ndarray, coarser: int
) -> tuple[PyramidLevel, Tensor, Tensor]:
    """Return one image, the other image warped onto it, and the weights of their overlap."""
    pair, reorder = pair.on_smaller(matrix)
    fixed, moving = pair.at(pair.evaluation_level + coarser, reorder(matrix))
    return fixed, *warp_moving(fixed, moving, reorder(matrix))


def evidence_for(pair: PyramidPair, matrix: np.ndarray) -> Evidence:
    """Measure how well `matrix` aligns the edges of the two images, at `pair.evaluation_level`."""
    key = matrix.tobytes()
    if key not in pair.evidence:
        pair.evidence[key] = edge_evidence(*_aligned(pair, matrix, 0))
    return Evidence(*pair.evidence[key])


def prominence(pair: PyramidPair, matrix: np.ndarray, coarser: int) -> float:
    """Return by how many standard deviations `matrix` beats the best slightly shifted alignment.

    Unrelated images can reach a high `Evidence.significance` if each has a dominant direction, as
    text, a wall or a horizon does. But such edges line up just as well after a shift along them,
    whereas a true match gets worse in every direction.

    The images are compared at the pyramid level `pair.evaluation_level + coarser`.
    """
    fixed, warped, weights = _aligned(pair, matrix, coarser)
    found, interior = edge_evidence(fixed, warped, weights), _interior(weights)
    if found.agreement == 0:
        return 0.0
    # Correlate the edges at all shifts at once. The padding keeps them from wrapping around.
    size, axes = [n + 2 * math.ceil(_SHIFTS[1]) for n in fixed.size], list(range(-fixed.ndim, 0))
    a, b = (
        torch.fft.rfftn(_directions(x, fixed, interior), size, axes) for x in (fixed.values, warped)
    )
    products = torch.fft.irfftn((a * b.conj())[0].sum(0), size, axes).cpu().numpy()
    steps = fixed.spacing / fixed.spacing.min()
    offsets = [np.fft.fftfreq(n, 1 / n) * step for n, step in zip(size, steps, strict=True)]
    distances = np.sqrt(sum(offset**2 for offset in np.ix_(*offsets)))
    nearby = products[(distances >= _SHIFTS[0]) & (distances <= _SHIFTS[1])].max()
    agreements = found.agreement * np.array([1, nearby / max(products.flat[0], 1e-12)])
    here, shifted = np.arctanh(agreements.clip(0, _MAX_AGREEMENT))
    return float(found.significance * (1 - shifted / here))


def _pooled(values: Tensor, side: int) -> Tensor:
    """Average `values` over a grid of blocks, with at most `side` blocks along each axis."""
    pool = SF.adaptive_avg_pool2d if values.dim() == 4 else SF.adaptive_avg_pool3d
    return pool(values, [min(n, side) for n in values.shape[2:]])


def regional_mean(values: Tensor, level: PyramidLevel) -> Tensor:
    """Return wide local means of `values`, which cover the image `level`, on a coarse grid."""
    cells = _pooled(values, _REGION_CELLS)
    spacing = level.spacing * level.size / cells.shape[2:]
    sigma = _REGION_SIGMA * level.volume ** (1 / level.ndim) / spacing
    return SF.gaussian_blur(cells, sigma.tolist(), truncate=2.5)


class Judge:
    """Compares displacement fields by how well they align the images' edges on a pyramid level."""

    def __init__(self, pair: PyramidPair, level: int, matrix: np.ndarray, field: Tensor) -> None:
        self._fixed, self._moving = pair.at(level, matrix)
        self._matrix = matrix
        warped, weights = warp_moving(self._fixed, self._moving, matrix, field)
        self._weights = _interior(weights)
        self._edges = _directions(self._fixed.values, self._fixed, self._weights)
        self._chance = 2 * total(self._edges.square()) / warped.numel() + 1e-12
        self._mismatch = self._squared_errors(warped)
        self._errors = self._block_errors(self._mismatch)

    def _squared_errors(self, warped: Tensor) -> Tensor:
        """Return how much the edge directions of `warped` and the fixed image differ, per voxel."""
        errors = _directions(warped, self._fixed, self._weights).sub_(self._edges).square_()
        return errors.sum(1, keepdim=True)

    def _mismatch_with(self, field: Tensor) -> Tensor:
        return self._squared_errors(warp_values(self._fixed, self._moving, self._matrix, field))

    def _block_errors(self, mismatch: Tensor) -> np.ndarray:
        """Sum `mismatch` over each image block. The total is about 1 for unrelated images."""
        blocks = _pooled(mismatch, _BLOCKS[self._fixed.ndim])
        return blocks.cpu().numpy().ravel().astype(float) / (self._chance * blocks.numel())

    def gains(self, field: Tensor) -> np.ndarray:
        """Return the decrease in edge mismatch that `field` achieves in each block of the image.

        The baseline is the field that was passed to the constructor.
        """
        return self._errors - self._block_errors(self._mismatch_with(field))

    def support(self, field: Tensor, chance_gain: float) -> Tensor:
        """Return a smooth, coarse map that is 1 where `field` improves on the baseline, else 0.

        The map rises from 0 to 1 as the local mismatch falls by one to two times the fraction
        `chance_gain`.
        """
        both = torch.cat([self._mismatch, self._mismatch_with(field)], 1)
        before, after = regional_mean(both, self._fixed).split(1, 1)
        improved = ((before - after) / (chance_gain * before + 1e-12) - 1).clamp_(0, 1)
        # Widen the region, so that the map falls beside the motion and not within it.
        return regional_mean(improved, self._fixed).mul_(2).clamp_(max=1)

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
