"""Fitting matrices for a batch of frames, by the inverse compositional Gauss-Newton method.

A warped frame is regressed on the template, on a constant, and on the template's derivatives with
respect to the matrix. The first two coefficients absorb changes of brightness, and the others give
the step. Only the template is differentiated, so a step costs one warp and one matrix product, and
the step is linear in the frame's noise, which therefore causes no bias.

Coarse levels compare images whose local contrast is normalized, which hides uneven illumination.
The finest level compares plain intensities, which is more precise for noisy frames. If a frame's
residual on that level is not white noise, the fit is repeated with normalized contrast.
"""

from __future__ import annotations

import copy
import functools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.backends.reference.fields import neighbors
from stn.registration._solve.deform import warp_moving
from stn.registration._solve.linear import exponential, generators_of
from stn.registration._solve.nuisance import denoised, noise_blur
from stn.registration._solve.pyramid import ImagePyramid, PyramidLevel, as_tensor

# A fit starts on the coarsest level that has at least `_COARSEST_SIDE[ndim] ** ndim` voxels. In the
# same way, `_SCORED_SIDE` selects the level on which a fit is scored.
_COARSEST_SIDE, _SCORED_SIDE = {2: 18, 3: 10}, {2: 38, 3: 18}
# Levels with more voxels are skipped, because this many determine a matrix precisely enough.
_MAX_VOXELS = 2**20
_MAX_STEP = 1.5  # The longest Gauss-Newton step, in voxels.
_MIN_BLUR = 0.7  # This blur, in voxels, hides the errors of linear interpolation.
# Images are blurred by this multiple of `noise_blur`, which is the blur at which the template's
# signal becomes as strong as its noise.
_NOISE_BLUR = 1.5
_CONTRAST_SIGMA = 3.0  # The window of the local contrast, in voxels.
_VARIANCE_SIGMA = 3.0  # The window in which the variance of the residual is measured, in voxels.
# No voxel's variance counts as less than this fraction of the mean, which bounds the weights.
_VARIANCE_FLOOR = 0.2
# A wide blur keeps only a small, known fraction of the energy of white noise. A residual counts as
# white noise if the blur keeps at most this multiple of that fraction.
_WHITENESS = 2.0


class Target:
    """A template, and the terms of the regression that depend only on it.

    Args:
        template: The template. It may have a batch axis, with one template for each frame.
        region: Optional weights of the template's voxels, with the shape (1, 1, *size).
        transform: The kind of transform, such as "rigid". For "deformable", the matrix is affine.
    """

    def __init__(self, template: PyramidLevel, region: Tensor | None, transform: str) -> None:
        self.template, self.region = template, region
        self.transform = "affine" if transform == "deformable" else transform
        self._pyramid = ImagePyramid(template)
        self._layout = layout = ImagePyramid(
            replace(template, values=template.values[:1], mask=region)
        )
        self._finest = layout.finest_within(_MAX_VOXELS)
        self._coarsest = max(layout.coarsest_with(_COARSEST_SIDE[template.ndim]), self._finest)
        self._scored = max(layout.coarsest_with(_SCORED_SIDE[template.ndim]), self._finest)
        self._designs: dict[tuple[int, bool, str], _Design] = {}

    def moved_to(self, frame: PyramidLevel, matrix: np.ndarray) -> Target:
        """Return a `Target` whose template is `frame`.

        `matrix` maps this target's template to `frame`. It is used to resample `region`.
        """
        if self.region is None:
            return Target(frame, None, self.transform)
        source = PyramidLevel(self.region, None, self.template.grid)
        region = torch.mul(*warp_moving(frame, source, np.linalg.inv(matrix)))
        is_in_view = region.max() > 0.5
        return Target(frame, region if is_in_view else None, self.transform)

    @functools.cached_property
    def coarser(self) -> Target:
        """This target, with fits scored one level coarser, where they are less noisy."""
        other = copy.copy(self)
        other._scored = min(self._scored + 1, self._coarsest)
        vars(other).pop("signal", None)
        return other

    @property
    def voxel(self) -> float:
        """The voxel size of the level on which fits are scored, in world units."""
        return self._layout.spacing_at(self._scored)

    @functools.cached_property
    def _noise_blur(self) -> float:
        return noise_blur(self._layout[self._finest])

    def _blur(self, level: int) -> float:
        """Return the sigma that blurs the template and the frames on a level, in its voxels."""
        return max(_NOISE_BLUR * self._noise_blur / 2 ** (level - self._finest), _MIN_BLUR)

    def _sides(
        self, frames: ImagePyramid, level: int, is_local: bool, transform: str | None = None
    ) -> tuple[_Design, PyramidLevel]:
        """Return the regressors (from the template) and the responses (the frames) on one level.

        If `is_local` is true, the local contrast of both is normalized.
        """
        key = level, is_local, transform or self.transform
        if key not in self._designs:
            region = self._layout[level]
            fixed = _features(denoised(self._pyramid[level], self._blur(level)), is_local)
            fixed = fixed if region.mask is None else replace(fixed, mask=fixed.valid * region.mask)
            self._designs[key] = _Design(fixed, generators_of(key[2], region))
        return self._designs[key], _features(self._matching(frames, level), is_local)

    def _matching(self, frames: ImagePyramid, level: int) -> PyramidLevel:
        """Return the frames with the resolution and the blur of one of the template's levels."""
        spacing = self._layout.spacing_at(level)
        other = frames.level_nearest(spacing)
        return denoised(frames[other], self._blur(level) * spacing / frames.spacing_at(other))

    def approach(
        self, frames: ImagePyramid, matrices: np.ndarray, is_near: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit `matrices` (B, ndim + 1, ndim + 1) on the coarse levels. Return them, with scores.

        A score is the correlation of the images after normalizing their local contrast. If the
        matrices are already close (`is_near`), the coarsest levels are skipped.
        """
        if not is_near and self.transform not in ("translation", "rigid"):
            # Start with a rigid fit, because the scale and the shear diverge far from the solution.
            matrices = _fit(*self._sides(frames, self._coarsest, True, "rigid"), matrices)[0]
        for level in range(self._scored if is_near else self._coarsest, self._scored - 1, -1):
            matrices, regression = _fit(*self._sides(frames, level, True), matrices)
        return matrices, regression.correlation()

    def attainable_score(self, frame: PyramidLevel) -> float:
        """Return the score of a perfect fit of `frame`, given its noise and the template's."""
        return math.sqrt(self.signal * self._signal_fraction(frame))

    @functools.cached_property
    def signal(self) -> float:
        """The fraction of the template's variance on the scored level that is not white noise."""
        return self._signal_fraction(self.template)

    def _signal_fraction(self, image: PyramidLevel) -> float:
        """Return the fraction of an image's variance on the scored level that isn't white noise."""
        # Estimate the noise by negating every second voxel. White noise stays white noise, but the
        # subject moves to the high frequencies, which downsampling removes.
        noise = (image.values - denoised(image, 2.0).values).mul_(image.valid)
        for axis in range(image.ndim):
            noise[0, 0].movedim(axis, 0)[::2].neg_()
        both = ImagePyramid(replace(image, values=torch.cat([image.values, noise])))
        detail = _detail(self._matching(both, self._scored))
        energies = _sums(detail.mul_(_inverse_contrast(detail[:1])).square_()).flatten().tolist()
        return float(max(1 - energies[1] / (energies[0] + 1e-12), 0))

    def finish(
        self, frames: ImagePyramid, matrices: np.ndarray, is_rough: bool = False
    ) -> np.ndarray:
        """Refine the matrices that `approach` found. A rough fit stops at half the resolution."""
        last = min(self._finest + is_rough, self._scored)
        for level in range(self._scored - 2, last, -2):
            matrices = _fit(*self._sides(frames, level, True), matrices)[0]
        # Dark regions have a small residual, and so a large weight. But in a noisy template their
        # derivatives are only noise, so raise the floor that limits the weights.
        floor = _VARIANCE_FLOOR + 4 * self._noise_blur**2
        plain, regression = _weighted_fit(*self._sides(frames, last, False), matrices, floor)
        is_white = _is_white(
            regression.residual().mul_(regression.weights.sqrt()), self._blur(last)
        )
        if is_white.all():
            return plain
        local = _weighted_fit(*self._sides(frames, last, True), matrices, floor)[0]
        return np.where(is_white[:, None, None], plain, local)


def _features(level: PyramidLevel, is_local: bool) -> PyramidLevel:
    """Return the values to compare, with a mask that leaves out the edges of the valid region."""
    if level.mask is None:
        inner = torch.ones_like(level.values[:1])
    else:
        inner = SF.gaussian_blur(level.mask, 0.7, truncate=1.5).sub_(0.8).mul_(5).clamp_(min=0)
    for axis in (axis for axis, side in enumerate(level.size, 2) if side >= 12):
        inner.narrow(axis, 0, 1).zero_()
        inner.narrow(axis, -1, 1).zero_()
    values = local_contrast(level) if is_local else level.values
    return PyramidLevel(values, inner, level.grid)


def local_contrast(level: PyramidLevel) -> Tensor:
    """Subtract the local mean, and scale down the regions of more than average contrast.

    Regions of low contrast are not amplified, because in a dim frame they hold only noise.
    """
    detail = _detail(level)
    return detail.mul_(_inverse_contrast(detail))


def _local_mean(values: Tensor) -> Tensor:
    return SF.gaussian_blur(values, _CONTRAST_SIGMA, truncate=2)


def _detail(level: PyramidLevel) -> Tensor:
    if level.mask is None:
        return level.values - _local_mean(level.values)
    mean = _local_mean(level.values * level.mask).div_(_local_mean(level.mask).add_(1e-4))
    return (level.values - mean).mul_(level.mask)


def _inverse_contrast(detail: Tensor) -> Tensor:
    power = _local_mean(detail.square())
    return power.add_(_sums(power) / power[0].numel() + 1e-12).rsqrt_()


class _Design:
    """The regressors on one level: a derivative for each generator, the template, and a constant.

    A generator is one direction in which the matrix can change, such as a shift along x. Each
    derivative is scaled to a motion of one voxel. `rows` has the shape (templates, regressors,
    voxels).
    """

    def __init__(self, fixed: PyramidLevel, generators: np.ndarray) -> None:
        self.fixed, self.generators = fixed, generators * fixed.spacing.min()
        values, size = fixed.values, fixed.size
        axes = [(2 * torch.arange(side).to(values) + (1 - side)) / side for side in size]
        points = [axis.flatten() for axis in torch.meshgrid(axes, indexing="ij")[::-1]]
        slopes = [
            (ahead - behind).mul_(side / 4).flatten(2)
            for (behind, ahead), side in zip(neighbors(values), size[::-1], strict=True)
        ]
        normalized = fixed.from_world @ self.generators @ fixed.to_world
        if np.abs(normalized[:, -1]).max() > 1e-9:  # The matrix has perspective.
            slopes.append(-torch.stack([a * b for a, b in zip(slopes, points, strict=True)]).sum(0))
        homogeneous = torch.stack([*points, torch.ones_like(points[0])])
        self.rows = values.new_zeros(len(values), len(generators) + 2, homogeneous.shape[1])
        for axis, slope in enumerate(slopes):
            self.rows[:, :-2].addcmul_(slope, as_tensor(normalized[:, axis], values) @ homogeneous)
        self.rows[:, -2], self.rows[:, -1] = values.flatten(1), 1
        self.columns = self.rows.mT.squeeze(0)

    def normal_matrices(self, weights: Tensor) -> np.ndarray:
        """Return the weighted products of all pairs of regressors, for `weights` (B, voxels)."""
        rows = self.rows.expand(len(weights), -1, -1)
        return _to_numpy(torch.stack([(r * w) @ r.T for r, w in zip(rows, weights, strict=True)]))


class _Regression:
    """Each frame's weighted least-squares problem. `weights` has a warped batch's shape."""

    def __init__(self, design: _Design, moving: PyramidLevel, weights: Tensor) -> None:
        self.design, self.moving, self.weights = design, moving, weights
        self._normal = design.normal_matrices(weights.flatten(1))
        # The ridge term keeps a matrix from changing in directions that the image doesn't
        # determine.
        diagonal = self._normal.diagonal(axis1=1, axis2=2)
        ridge = 1e-6 * diagonal + 1e-9
        ridge[:, :-2] += 1e-4 * diagonal[:, :-2].mean(1, keepdims=True)
        self._inverse = np.linalg.inv(self._normal + ridge[:, None] * np.eye(ridge.shape[1]))

    def step(self, matrices: np.ndarray) -> np.ndarray:
        """Solve the regression for the frames warped by `matrices`, and return the steps.

        `residual` and `correlation` use the results of the last call of this method.
        """
        fixed = self.design.fixed
        self._warped = self.moving.warped(self.moving.theta(matrices, fixed), fixed)
        self._products = _to_numpy((self._warped * self.weights).flatten(2) @ self.design.columns)
        self._coefficients = self._products @ self._inverse
        # The step is divided by the brightness gain. A poor match has a gain near 0, so limit the
        # gain to keep the step short.
        return -self._coefficients[:, 0, :-2] / np.maximum(self._coefficients[:, 0, -2:-1], 0.4)

    def residual(self) -> Tensor:
        fitted = as_tensor(self._coefficients, self._warped) @ self.design.columns.mT
        return fitted.view_as(self._warped).sub_(self._warped)

    def correlation(self) -> np.ndarray:
        """Return each frame's correlation with the template, or 0 if they barely overlap."""
        product, total = self._products[:, 0, -2:].T
        square = _to_numpy(_sums(self._warped.square().mul_(self.weights)).flatten())
        (own_square, own_total), (_, count) = np.moveaxis(self._normal[:, -2:, -2:], 0, -1) + 1e-9
        variances = (square - total**2 / count) * (own_square - own_total**2 / count)
        scores = (product - total * own_total / count) / np.sqrt(np.maximum(variances, 1e-12))
        fixed, moving = self.design.fixed, self.moving
        sizes = [_to_numpy(level.valid.flatten(1).sum(1)) for level in (fixed, moving)]
        smaller = np.minimum(sizes[0], sizes[1] * moving.spacing.prod() / fixed.spacing.prod())
        return np.where(count > 0.2 * smaller, scores, 0.0)

    def converge(self, matrices: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Take steps until they are shorter than `tolerance` voxels.

        Return the matrices, and the distance that each one has moved, in voxels.
        """
        step = self.step(matrices)
        moved, stretch = np.zeros_like(step), np.ones(len(step))
        is_active = np.ones(len(step), bool)
        for _ in range(12):
            length = stretch * np.linalg.norm(step, axis=1)
            taken = step * (is_active * stretch / np.maximum(length / _MAX_STEP, 1))[:, None]
            motion = np.tensordot(taken, self.design.generators, 1)
            matrices, moved = matrices @ exponential(motion, parts=1), moved + taken
            is_active &= length > tolerance
            if not is_active.any():
                break
            # Noise in the template makes the steps too short. Estimate the missing factor from the
            # difference between consecutive steps, as in the secant method.
            earlier, step = step, self.step(matrices)
            change = (taken * (earlier - step)).sum(1)
            stretch = np.clip((taken**2).sum(1) / np.maximum(change, 1e-30), 0.5, 4)
        return matrices, np.linalg.norm(moved, axis=1)


def _to_numpy(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().astype(float)


def _overlap(design: _Design, moving: PyramidLevel, matrices: np.ndarray) -> Tensor:
    fixed = design.fixed
    inside = SF.warp(moving.valid, moving.theta(matrices, fixed), fixed.size)
    return inside.mul_(2).sub_(1).clamp_(min=0).mul_(fixed.valid)


def _fit(
    design: _Design, moving: PyramidLevel, matrices: np.ndarray
) -> tuple[np.ndarray, _Regression]:
    is_active = np.ones(len(matrices), bool)
    for _ in range(3):  # Repeat after a large move, which changes where the images overlap.
        regression = _Regression(design, moving, _overlap(design, moving, matrices))
        found, moved = regression.converge(matrices, 0.1)
        matrices = np.where(is_active[:, None, None], found, matrices)
        is_active &= moved > 2
        if not is_active.any():
            break
    return matrices, regression


def _weighted_fit(
    design: _Design, moving: PyramidLevel, matrices: np.ndarray, floor: float
) -> tuple[np.ndarray, _Regression]:
    """Fit with each voxel weighted by the inverse of the local variance of the residual.

    This suits shot noise, which grows with the brightness. It also lowers the weight of whatever
    the template lacks, such as a passing particle.
    """
    overlap = _overlap(design, moving, matrices)
    regression = _Regression(design, moving, overlap)
    regression.step(matrices)
    squares = regression.residual().square_().mul_(overlap)
    mean = _sums(squares) / (_sums(overlap) + 1e-9) + 1e-12
    variance = SF.gaussian_blur(squares, _VARIANCE_SIGMA, truncate=2).div_(mean)
    regression = _Regression(design, moving, overlap.div_(variance.add_(floor)))
    return regression.converge(matrices, 0.02)[0], regression


def _sums(values: Tensor) -> Tensor:
    return values.sum(tuple(range(1, values.dim())), keepdim=True)


def _is_white(residual: Tensor, blur: float) -> np.ndarray:
    """Return whether each image of a batch looks like white noise that was blurred by `blur`."""
    wide = SF.gaussian_blur(residual, 4 * blur, truncate=2.5)
    expected = (1 + 4**2) ** (1 - residual.dim() / 2)
    kept = _sums(wide.square_()) < _WHITENESS * expected * _sums(residual.square())
    return kept.flatten().cpu().numpy()
