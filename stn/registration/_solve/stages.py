"""The order of work: a start, the matrix, and then the field, each from coarse to fine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from stn.registration._solve.deform import deform, displaced, field_on, unfolded
from stn.registration._solve.grids import Grid, Pyramid
from stn.registration._solve.intensities import Translation, translation_between
from stn.registration._solve.linear import Climb, generators_of
from stn.registration._solve.measures import MEASURES, T, edge_agreement
from stn.registration._solve.search import find_start

# The side of a square or cube with as many voxels as each job needs, by the number of axes.
_SEARCH_SIDE = {2: 18, 3: 12}
_JUDGE_SIDE = {2: 56, 3: 32}

Report = Callable[[str, float], None]


@dataclass(frozen=True)
class Pair:
    fixed: Pyramid
    moving: Pyramid

    @property
    def ndim(self) -> int:
        return self.fixed.finest.ndim

    @property
    def judged_level(self) -> int:
        return self.fixed.coarsest_with(_JUDGE_SIDE[self.ndim])

    def at(self, level: int, matrix: np.ndarray) -> tuple[Grid, Grid]:
        return self.fixed[level], self.moving.seen_from(self.fixed, level, matrix)

    def aligned(
        self, matrix: np.ndarray, field: Tensor | None = None
    ) -> tuple[Grid, Tensor, Tensor]:
        """At a modest size: the fixed image, the warped one, and where both are valid."""
        fixed, moving = self.at(self.judged_level, matrix)
        if field is not None:
            return fixed, *displaced(fixed, moving, matrix, field_on(field, fixed.size))
        theta = moving.theta(matrix, fixed)
        return fixed, moving.warped(theta, fixed), moving.shared(theta, fixed)

    def agreement(self, matrix: np.ndarray, field: Tensor | None = None) -> float:
        return edge_agreement(*self.aligned(matrix, field))

    def metric_for(
        self, matrix: np.ndarray, field: Tensor | None = None
    ) -> tuple[str, Translation | None]:
        translation = translation_between(*self.aligned(matrix, field))
        return "lncc+mse" if translation else "lncc+mi", translation


def align_linearly(
    pair: Pair, transform: str, metric: str, start: np.ndarray | None, report: Report
) -> tuple[np.ndarray, str]:
    """The matrix, and the metric that gave it. Before a deformation it is affine, and rough."""
    # Only the smaller image's voxels can overlap, so those are the ones to visit.
    swap = pair.moving.finest.volume < 0.5 * pair.fixed.finest.volume
    if swap:
        pair, start = Pair(pair.moving, pair.fixed), None if start is None else np.linalg.inv(start)
    if pair.fixed.finest.mask is not None:
        pair = Pair(Pyramid(pair.fixed.finest.cropped_to_mask()), pair.moving)
    top, judged = pair.fixed.coarsest_with(_SEARCH_SIDE[pair.ndim]), pair.judged_level
    generators = generators_of(
        "affine" if transform == "deformable" else transform, pair.fixed[top]
    )
    chosen = "lncc" if metric == "auto" else metric

    def rough(matrix: np.ndarray, first: int) -> Climb:
        climb = Climb(matrix, generators, MEASURES[chosen])
        for level in range(first, judged - 1, -1):
            for _ in range(3):  # again if it went far, since the overlap has then changed
                if climb.run(*pair.at(level, climb.matrix), 15, T.get("tol", 0.05)) < 1.5:
                    break
        return climb

    report("start", 0)
    if start is not None:
        climb = rough(start, top)
    else:
        below = max(top - 1, judged)
        climb = rough(find_start(pair.fixed, pair.moving, top, transform != "rigid", False), below)
        if (agreement := pair.agreement(climb.matrix)) < T.get("wide", 0.2):
            other = rough(
                find_start(pair.fixed, pair.moving, top, transform != "rigid", True), below
            )
            if pair.agreement(other.matrix) > 1.2 * agreement:
                climb = other
        T["lin"] = round(agreement, 2)
    if transform != "deformable":
        if metric == "auto" and pair.metric_for(climb.matrix)[1] is None:
            chosen = "lncc+mi"
        climb = Climb(climb.matrix, generators, MEASURES[chosen])
        for level in range(judged, -1, -1):
            report("linear", 0.1 + 0.9 / 2 ** (pair.ndim * (level + 1)))
            climb.run(*pair.at(level, climb.matrix), 25 if level == judged else 12, 0.005)
    return np.linalg.inv(climb.matrix) if swap else climb.matrix, chosen


def _steps(grid: Grid, level: int, top: int) -> int:
    """Fine levels cost the most, and have the least left to do."""
    if level == top:
        return T["steps"][0]
    if level > 0:
        return T["steps"][1]
    return T["steps"][2] if grid.values.numel() < 2**21 else T["steps"][3]


def align_deformably(
    pair: Pair,
    matrix: np.ndarray,
    field: Tensor | None,
    metric: str,
    smoothness: float,
    report: Report,
) -> tuple[Tensor, str]:
    """The field on the fixed grid, and the metric that gave it."""
    top = pair.fixed.coarsest_with(T["side"] * (1.5 if pair.ndim == 2 else 1))
    translation = None
    if metric == "auto":
        metric, translation = pair.metric_for(matrix, field)
    if field is None:
        field = pair.fixed[top].values.new_zeros(1, pair.ndim, *pair.fixed[top].size)
    else:
        top = min(top, 1)  # a coarser level would lose the detail that it came with
    plan = {level: _steps(pair.fixed[level], level, top) for level in range(top, -1, -1)}
    work = sum(steps * pair.fixed[level].values.numel() for level, steps in plan.items())
    done = 0

    def stepped() -> None:
        nonlocal done
        done += fixed.values.numel()
        report("deformable", 0.1 + 0.88 * done / work)

    for level, steps in plan.items():
        fixed, moving = pair.at(level, matrix)
        field = deform(
            fixed,
            moving,
            matrix,
            field_on(field, fixed.size),
            measure=MEASURES[metric],
            translation=translation,
            smoothness=smoothness,
            steps=steps,
            stepped=stepped,
        )
        field = unfolded(field)
    return field, metric
