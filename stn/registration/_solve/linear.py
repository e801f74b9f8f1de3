"""Linear registration, by BFGS on the Lie group of the chosen kind of matrix.

Each step multiplies the matrix by the exponential of a weighted sum of generators, so a rigid
transform stays rigid and no step introduces a reflection. The generators are scaled so that the
length of a step equals the root mean square distance by which it moves the image's points.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from stn.functional._ops.sample import sample_source_grad_op
from stn.registration._solve.measures import SimilarityMetric
from stn.registration._solve.pyramid import PyramidLevel, as_tensor, has_perspective, total

_MAX_STEP_VOXELS = 1.5

# A function of a matrix and a voxel size. It returns a cost, and the gradient of that cost with
# respect to a small matrix D, when the matrix is replaced with `matrix @ (I + D)`.
Penalty = Callable[[np.ndarray, float], tuple[float, np.ndarray]]


def exponential(generators: np.ndarray, parts: int = 64) -> np.ndarray:
    """Return the matrix exponential, computed as `exp(generators / parts)` to the power `parts`.

    This function is faster than `torch.linalg.matrix_exp`.
    """
    identity, small = np.eye(generators.shape[-1]), generators / parts
    # Use a Padé approximant, because it keeps rotation matrices exactly orthogonal.
    even = identity + small @ small / 12
    return np.linalg.matrix_power(np.linalg.solve(even - small / 2, even + small / 2), parts)


def generators_of(transform: str, fixed: PyramidLevel) -> np.ndarray:
    """Return the Lie algebra generators for a kind of transform, such as "rigid".

    The generators act on the world coordinates of `fixed`. The result has the shape
    (number of parameters, ndim + 1, ndim + 1).
    """
    ndim = fixed.ndim
    # `units[i, j]` is the matrix with a 1 at (i, j) and zeros elsewhere.
    units = np.eye((ndim + 1) ** 2).reshape((ndim + 1,) * 4)
    generators = [units[i, ndim] for i in range(ndim)]
    if transform in ("affine", "projective"):
        generators += [units[i, j] for i in range(ndim) for j in range(ndim)]
    elif transform != "translation":
        generators += [units[i, j] - units[j, i] for i, j in itertools.combinations(range(ndim), 2)]
    if transform == "similarity":
        generators.append(sum(units[i, i] for i in range(ndim)))
    if transform == "projective":
        generators += [units[ndim, i] for i in range(ndim)]
    # Treat each side of the image as at least a quarter as long as the longest side. Otherwise a
    # small optimizer step could stretch a thin volume by a large factor.
    half_axes = fixed.to_world[:-1, :-1]
    lengths = np.linalg.norm(half_axes, axis=0)
    half_axes = half_axes * np.maximum(lengths.max() / 4 / lengths, 1)
    # Whiten the generators: combine them so that the displacements that they cause are orthogonal
    # and have a root mean square of 1. The displacements are measured at a few points that have the
    # same variance as the voxel positions. The points are relative to the image center, so that the
    # whitening is well conditioned even if the image is far from the origin.
    points = np.array(list(itertools.product((-(0.5**0.5), 0, 0.5**0.5), repeat=ndim)))
    moves = velocities(np.array(generators), points @ half_axes.T).reshape(len(generators), -1)
    whitening = np.linalg.inv(np.linalg.cholesky(moves @ moves.T / len(points)))
    centered = np.eye(ndim + 1)
    centered[:-1, -1] = -fixed.center
    return np.linalg.inv(centered) @ np.tensordot(whitening, np.array(generators), 1) @ centered


def velocities(generators: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the velocity that each Lie algebra generator gives to each of the P points.

    The result has the shape (number of generators, P, ndim).
    """
    moved = np.column_stack([points, np.ones(len(points))]) @ generators.transpose(0, 2, 1)
    return moved[..., :-1] - points * moved[..., -1:]


class BFGS:
    """A BFGS optimizer that adjusts `matrix` to maximize the similarity of two images.

    It keeps its Hessian estimate between calls of `run`, which may use different pyramid levels.
    If `penalty` is given, the cost that it returns is subtracted from the similarity score.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        generators: np.ndarray,
        measure: type[SimilarityMetric],
        penalty: Penalty | None = None,
    ) -> None:
        self.matrix = matrix
        self._penalty = penalty
        self._rows = len(matrix) - (not (has_perspective(generators) or has_perspective(matrix)))
        self._generators = generators.reshape(len(generators), -1)
        self._measure = measure
        self._inverse_hessian: np.ndarray | None = None

    def run(
        self, fixed: PyramidLevel, moving: PyramidLevel, evaluations: int, tolerance: float
    ) -> float:
        """Optimize `self.matrix`, and return the distance that it moved the image, in voxels.

        Stop after `evaluations` trial steps, or after a step shorter than `tolerance` voxels.
        """
        # The weights mark the voxels where the two images overlap. Compute them only once, so that
        # the optimizer can't raise the score by changing which voxels are compared.
        weights = moving.overlap_weights(moving.theta(self.matrix, fixed), fixed)
        weights = weights.mul_(2).sub_(1).clamp_(min=0)
        count = total(weights)
        if count < len(self._generators):  # There are fewer voxels than parameters to fit.
            return 0.0
        measure, voxel = self._measure(fixed, weights), float(fixed.spacing.min())
        from_world, to_world = moving.from_world[: self._rows], fixed.to_world
        options = ("matrix", list(fixed.size), "bilinear", "border", False, 0.0)

        def evaluate(matrix: np.ndarray) -> tuple[float, np.ndarray]:
            to_moving = from_world.dot(matrix)
            theta = as_tensor(to_moving.dot(to_world)[None], weights)
            score, warped_grad = measure.score_and_gradient(moving.warped(theta, fixed))
            theta_grad = sample_source_grad_op(warped_grad, moving.values, theta, *options)
            step_grad = to_moving.T.dot(theta_grad.numpy(force=True)[0]).dot(to_world.T) / count
            if self._penalty:
                cost, cost_grad = self._penalty(matrix, voxel)
                score, step_grad = score - cost, step_grad - cost_grad
            return score, self._generators @ step_grad.ravel()

        score, gradient = evaluate(self.matrix)
        step, moved = self._step(gradient, voxel), np.zeros_like(gradient)
        for _ in range(evaluations):
            generator = (step @ self._generators).reshape(self.matrix.shape)
            matrix = self.matrix @ exponential(generator, parts=1)
            if not math.hypot(*step) > tolerance * voxel:
                # So short a step can do little harm, so take it without the cost of a check.
                if math.hypot(*step) > 0:
                    self.matrix = matrix
                break
            new_score, new_gradient = evaluate(matrix)
            self._update_hessian(step, gradient - new_gradient)
            if new_score > score:
                self.matrix, score, gradient, moved = matrix, new_score, new_gradient, moved + step
                step = self._step(gradient, voxel)
            else:
                # The score did not improve, so shorten the step. Aim at the maximum of the parabola
                # that matches `score`, `gradient` and `new_score` along the step.
                predicted_gain = gradient @ step
                step = step * max(
                    0.5 * predicted_gain / (predicted_gain + score - new_score + 1e-30), 0.1
                )
        return math.hypot(*moved) / voxel

    def _step(self, gradient: np.ndarray, voxel: float) -> np.ndarray:
        if self._inverse_hessian is None:
            return gradient * (0.5 * voxel / (math.hypot(*gradient) + 1e-30))
        step = self._inverse_hessian @ gradient
        return step * min(_MAX_STEP_VOXELS * voxel / (math.hypot(*step) + 1e-30), 1)

    def _update_hessian(self, step: np.ndarray, gradient_decrease: np.ndarray) -> None:
        """Apply the BFGS update. `gradient_decrease` is the old gradient minus the new one."""
        curvature = step @ gradient_decrease
        if not curvature > 1e-30:
            if self._inverse_hessian is not None:
                # Double the step length, because the score is not concave here, which suggests that
                # the maximum is still far away.
                self._inverse_hessian *= 2
            return
        if self._inverse_hessian is None:
            self._inverse_hessian = np.eye(len(step)) * (step @ step / curvature)
        predicted = self._inverse_hessian @ gradient_decrease
        weight = (1 + gradient_decrease @ predicted / curvature) / 2
        change = (step / curvature)[:, None] * (weight * step - predicted)
        self._inverse_hessian += change + change.T
