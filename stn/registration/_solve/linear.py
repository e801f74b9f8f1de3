"""Rigid, similarity and affine alignment, by BFGS on the group of such matrices.

Each step multiplies the matrix by the exponential of a sum of generators, so a rigid motion stays
rigid and no matrix mirrors. The generators are scaled so that a step's length is the distance by
which it moves the image's points, as a root mean square.
"""

from __future__ import annotations

import itertools

import numpy as np

from stn.functional._ops.sample import sample_source_grad_op
from stn.registration._solve.grids import Grid
from stn.registration._solve.measures import Measure

_LONGEST_STEP = 1.5  # voxels


def exponential(generators: np.ndarray) -> np.ndarray:
    """Of modest matrices, in a fraction of the time that torch's takes."""
    identity, small = np.eye(generators.shape[-1]), generators / 64
    # Padé's approximant, which keeps a rotation exact.
    even = identity + small @ small / 12
    return np.linalg.matrix_power(np.linalg.solve(even - small / 2, even + small / 2), 64)


def generators_of(transform: str, fixed: Grid) -> np.ndarray:
    """(parameters, ndim + 1, ndim + 1), in the fixed image's world."""
    ndim = fixed.ndim
    units = np.eye((ndim + 1) ** 2).reshape((ndim + 1,) * 4)  # [i, j] has its 1 at (i, j)
    generators = [units[i, ndim] for i in range(ndim)]
    if transform == "affine":
        generators += [units[i, j] for i in range(ndim) for j in range(ndim)]
    else:
        generators += [units[i, j] - units[j, i] for i, j in itertools.combinations(range(ndim), 2)]
    if transform == "similarity":
        generators.append(sum(units[i, i] for i in range(ndim)))
    # About the image's center, so that the whitening stays well conditioned far from the origin.
    centered = np.eye(ndim + 1)
    centered[:-1, -1] = -fixed.to_world[:-1, -1]
    stacked = np.array(generators) @ centered
    # A thin slab is taken to be thicker, or steps would stretch it wildly.
    half_axes = fixed.to_world.copy()
    lengths = np.linalg.norm(half_axes[:-1, :-1], axis=0)
    half_axes[:-1, :-1] *= np.maximum(lengths.max() / 4 / lengths, 1) / 3**0.5
    moves = (stacked @ half_axes).reshape(len(stacked), -1)
    whitening = np.linalg.inv(np.linalg.cholesky(moves @ moves.T))
    return np.tensordot(whitening, stacked, 1)


class Climb:
    """One matrix on its way up, through one level after another."""

    def __init__(self, matrix: np.ndarray, generators: np.ndarray, measure: type[Measure]) -> None:
        self.matrix = matrix
        self._generators = generators.reshape(len(generators), -1)
        self._measure = measure
        self._inverse_curvature: np.ndarray | None = None

    def run(self, fixed: Grid, moving: Grid, evaluations: int, tolerance: float) -> float:
        """Climb until a step is below `tolerance` voxels. Returns the voxels moved in all."""
        # The overlap is held still, so that the score can't gain by changing it.
        weights = moving.shared(moving.theta(self.matrix, fixed), fixed)
        weights = weights.mul_(2).sub_(1).clamp_(min=0)
        total = weights.sum().item()
        if total < 1:
            return 0.0
        measure, voxel = self._measure(fixed, weights), fixed.spacing.min()
        options = ("matrix", list(fixed.size), "bilinear", "border", False, 0.0)

        def evaluate(matrix: np.ndarray) -> tuple[float, np.ndarray]:
            theta = moving.theta(matrix, fixed)
            score, pull = measure.score_and_pull(moving.warped(theta, fixed))
            by_theta = sample_source_grad_op(pull, moving.values, theta, *options)[0].cpu().numpy()
            by_step = (moving.from_world @ matrix)[:-1].T @ by_theta @ fixed.to_world.T
            return score, self._generators @ by_step.ravel() / total

        score, slope = evaluate(self.matrix)
        step, moved = self._step(slope, voxel), np.zeros_like(slope)
        for _ in range(evaluations):
            if not np.linalg.norm(step) > tolerance * voxel:
                break
            matrix = self.matrix @ exponential((step @ self._generators).reshape(self.matrix.shape))
            new_score, new_slope = evaluate(matrix)
            self._learn(step, slope - new_slope)
            if new_score > score:
                self.matrix, score, slope, moved = matrix, new_score, new_slope, moved + step
                step = self._step(slope, voxel)
            else:  # to the top of the parabola through both scores
                rise = slope @ step
                step = step * max(0.5 * rise / (rise + score - new_score + 1e-30), 0.1)
        return float(np.linalg.norm(moved) / voxel)

    def _step(self, slope: np.ndarray, voxel: float) -> np.ndarray:
        if self._inverse_curvature is None:
            return slope * (0.5 * voxel / (np.linalg.norm(slope) + 1e-30))
        step = self._inverse_curvature @ slope
        return step * min(_LONGEST_STEP * voxel / (np.linalg.norm(step) + 1e-30), 1)

    def _learn(self, step: np.ndarray, fall: np.ndarray) -> None:
        """BFGS's update, from how far the slope fell along a step."""
        bend = step @ fall
        if not bend > 1e-30:
            if self._inverse_curvature is not None:
                self._inverse_curvature *= 2  # still on the peak's flank: be bolder
            return
        identity = np.eye(len(step))
        if self._inverse_curvature is None:
            self._inverse_curvature = identity * (step @ step / bend)
        across = identity - np.outer(step, fall / bend)
        self._inverse_curvature = across @ self._inverse_curvature @ across.T
        self._inverse_curvature += np.outer(step, step / bend)
