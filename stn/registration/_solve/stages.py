"""The stages of registration: initial search, matrix, and displacement field, coarse to fine."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from stn.registration._solve.deform import deform, remove_folds, resize_field, warp_moving
from stn.registration._solve.grids import ImagePyramid, PyramidLevel
from stn.registration._solve.intensities import fit_intensity_map
from stn.registration._solve.linear import BFGS, generators_of
from stn.registration._solve.measures import METRIC_CLASSES, edge_agreement
from stn.registration._solve.search import distances, find_better_rotation, find_start

# The search, the deformation and the evaluation each use the coarsest pyramid level that has at
# least `side ** ndim` voxels. These tables give that side for 2D and 3D.
_SEARCH_SIDE = {2: 18, 3: 12}
_DEFORM_SIDE = {2: 30, 3: 20}
_EVALUATION_SIDE = {2: 56, 3: 32}
_LARGE_LEVEL_VOXELS = 2**21  # Pyramid levels of this size or more get fewer optimization steps.

# Thresholds on the edge agreement (0 to 1) after a linear alignment.
CHANCE_AGREEMENT = 0.14  # Unrelated images mostly score below this.
GOOD_AGREEMENT = 0.6  # The brains of two different people mostly score below this.
_SURE_AGREEMENT = 0.93  # Wrong matches of smooth objects mostly score below this.

ProgressCallback = Callable[[str, float], None]


@dataclass(frozen=True)
class PyramidPair:
    fixed: ImagePyramid
    moving: ImagePyramid

    @property
    def ndim(self) -> int:
        return self.fixed.finest.ndim

    @functools.cached_property
    def evaluation_level(self) -> int:
        return self.fixed.coarsest_with(_EVALUATION_SIDE[self.ndim])

    def at(self, level: int, matrix: np.ndarray) -> tuple[PyramidLevel, PyramidLevel]:
        return self.fixed[level], self.moving.matching_level(self.fixed, level, matrix)

    def aligned(
        self, matrix: np.ndarray, field: Tensor | None = None
    ) -> tuple[PyramidLevel, Tensor, Tensor]:
        """Return the fixed image, the warped moving image and their overlap weights.

        All three are at the moderate resolution that is used to evaluate results.
        """
        fixed, moving = self.at(self.evaluation_level, matrix)
        if field is not None:
            return fixed, *warp_moving(fixed, moving, matrix, resize_field(field, fixed.size))
        theta = moving.theta(matrix, fixed)
        return fixed, moving.warped(theta, fixed), moving.overlap_weights(theta, fixed)

    def agreement(self, matrix: np.ndarray, field: Tensor | None = None) -> float:
        return edge_agreement(*self.aligned(matrix, field))


def _fit_coarse(
    pair: PyramidPair, matrix: np.ndarray, transform: str, metric: str, top: int
) -> np.ndarray:
    """Optimize `matrix` on each pyramid level, from level `top` down to the evaluation level."""
    optimizer = BFGS(matrix, generators_of(transform, pair.fixed[top]), METRIC_CLASSES[metric])
    for level in range(top, pair.evaluation_level - 1, -1):
        for _ in range(3):  # Repeat after a large move, because the overlap has then changed.
            if optimizer.run(*pair.at(level, optimizer.matrix), 15, 0.05) < 1.5:
                break
    return optimizer.matrix


def _search_matrix(pair: PyramidPair, transform: str, metric: str, top: int) -> np.ndarray:
    """Find a coarse matrix, trying more expensive initial poses while edge agreement is low."""
    below = max(top - 1, pair.evaluation_level)
    arguments = (pair.fixed, pair.moving, top, transform != "rigid")
    best = _fit_coarse(pair, find_start(*arguments, wide=False), transform, metric, below)
    agreement = pair.agreement(best)

    def try_start(start: np.ndarray) -> None:
        nonlocal best, agreement
        candidate = _fit_coarse(pair, start, transform, metric, below)
        candidate_agreement = pair.agreement(candidate)
        is_better = candidate_agreement > 1.2 * agreement or 1 - candidate_agreement < 0.7 * (
            1 - agreement
        )
        # Reject a candidate with a much smaller overlap, because its edges can agree by chance.
        if is_better and pair.aligned(candidate)[2].sum() > 0.3 * pair.aligned(best)[2].sum():
            best, agreement = candidate, candidate_agreement

    identity = np.eye(pair.ndim + 1)
    if agreement < _SURE_AGREEMENT and distances(best, identity, pair.fixed[top]) > 1.5:
        try_start(identity)
    if agreement < _SURE_AGREEMENT and pair.ndim == 2:
        rotated = find_better_rotation(best, *pair.at(pair.evaluation_level, best))
        if rotated is not None:
            try_start(rotated)
    # Crops and rigid fits need a higher score than affine fits: a crop matches in many places and
    # a rigid object should match well, while two different subjects never match closely.
    is_crop = pair.fixed.finest.volume < 0.5 * pair.moving.finest.volume
    required = CHANCE_AGREEMENT if transform == "affine" else GOOD_AGREEMENT
    if agreement < (_SURE_AGREEMENT if is_crop else required):
        try_start(find_start(*arguments, wide=True))
    return best


def align_linearly(
    pair: PyramidPair,
    transform: str,
    metric: str,
    start: np.ndarray | None,
    report: ProgressCallback,
) -> tuple[np.ndarray, str]:
    """Fit the matrix, and return it with the name of the metric that was used.

    For `transform="deformable"`, the matrix is affine and is fitted only at low resolution.
    """
    # The overlap lies within the smaller image, so sample on its grid if it is much smaller.
    swap = pair.moving.finest.volume < 0.5 * pair.fixed.finest.volume
    if swap:
        pair, start = (
            PyramidPair(pair.moving, pair.fixed),
            None if start is None else np.linalg.inv(start),
        )
    if pair.fixed.finest.mask is not None:
        pair = PyramidPair(ImagePyramid(pair.fixed.finest.cropped_to_mask()), pair.moving)
    top, evaluation_level = pair.fixed.coarsest_with(_SEARCH_SIDE[pair.ndim]), pair.evaluation_level
    group = "affine" if transform == "deformable" else transform
    coarse_metric, fine_metric = ("lncc", "lncc+mi") if metric == "auto" else (metric, metric)
    report("start", 0)
    if start is None:
        matrix = _search_matrix(pair, group, coarse_metric, top)
    else:
        matrix = _fit_coarse(pair, start, group, coarse_metric, top)
    if metric == "auto" and transform in ("rigid", "similarity"):
        # Local correlation helps with uneven illumination, but is less accurate on smooth images.
        # So use mutual information alone if the illumination is even.
        rescaling = fit_intensity_map(*pair.aligned(matrix))
        if rescaling and rescaling.shading is None:
            fine_metric = "mi"
    if transform != "deformable":
        optimizer = BFGS(matrix, generators_of(group, pair.fixed[top]), METRIC_CLASSES[fine_metric])
        for level in range(evaluation_level, -1, -1):
            report("linear", 0.1 + 0.9 / 2 ** (pair.ndim * (level + 1)))
            evaluations = 4 if pair.fixed[level].values.numel() >= _LARGE_LEVEL_VOXELS else 20
            optimizer.run(*pair.at(level, optimizer.matrix), evaluations, 0.002)
        matrix = optimizer.matrix
    return np.linalg.inv(matrix) if swap else matrix, fine_metric


def _step_count(grid: PyramidLevel, level: int, top: int) -> int:
    """Return the number of updates for a level. Fine levels cost more and need fewer updates."""
    if level == top:
        return 40
    if level > 0:
        return 30
    return 15 if grid.values.numel() < _LARGE_LEVEL_VOXELS else 8


def align_deformably(
    pair: PyramidPair,
    matrix: np.ndarray,
    field: Tensor | None,
    metric: str,
    smoothness: float,
    report: ProgressCallback,
) -> tuple[Tensor, str]:
    """Fit the displacement field on the fixed grid, and return it with the name of its metric."""
    top = pair.fixed.coarsest_with(_DEFORM_SIDE[pair.ndim])
    used_metric, rescaling = metric, None
    if field is None:
        field = pair.fixed[top].values.new_zeros(1, pair.ndim, *pair.fixed[top].size)
    else:
        top = min(top, 1)  # Starting at a coarser level would lose the initial field's detail.
    plan = {level: _step_count(pair.fixed[level], level, top) for level in range(top, -1, -1)}
    total_work = sum(steps * pair.fixed[level].values.numel() for level, steps in plan.items())
    done = 0

    def on_step() -> None:
        nonlocal done
        done += fixed.values.numel()
        report("deformable", 0.1 + 0.88 * done / total_work)

    for level, steps in plan.items():
        # Choose the metric at the first level, and again at the second, when matching tissues
        # overlap better.
        if metric == "auto" and level >= top - 1:
            rescaling = fit_intensity_map(*pair.aligned(matrix, field))
            used_metric = "lncc+mse" if rescaling else "lncc+mi"
        fixed, moving = pair.at(level, matrix)
        field = deform(
            fixed,
            moving,
            matrix,
            resize_field(field, fixed.size),
            measure=METRIC_CLASSES[used_metric],
            rescaling=rescaling,
            smoothness=smoothness,
            steps=steps,
            on_step=on_step,
        )
        field = remove_folds(field)
    return field, used_metric
