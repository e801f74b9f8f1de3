"""The order of work: a start, the matrix, and then the field, each from coarse to fine."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from stn.registration._solve.deform import deform, displaced, field_on, unfolded
from stn.registration._solve.grids import Grid, Pyramid
from stn.registration._solve.intensities import rescaling_between
from stn.registration._solve.linear import Climb, generators_of
from stn.registration._solve.measures import MEASURES, edge_agreement
from stn.registration._solve.search import distances, find_start, turned_better

# The side of a square or cube with as many voxels as each job needs, by the number of axes.
_SEARCH_SIDE = {2: 18, 3: 12}
_DEFORM_SIDE = {2: 30, 3: 20}
_JUDGE_SIDE = {2: 56, 3: 32}
_LARGE = 2**21  # voxels; a level of so many gets fewer steps

# Of edges under a matrix. Unrelated images mostly stay below the first, two people's brains below
# the second, and wrong matches of smooth things below the third.
CHANCE_AGREEMENT = 0.14
GOOD_AGREEMENT = 0.6
_SURE_AGREEMENT = 0.93

Report = Callable[[str, float], None]


@dataclass(frozen=True)
class Pair:
    fixed: Pyramid
    moving: Pyramid

    @property
    def ndim(self) -> int:
        return self.fixed.finest.ndim

    @functools.cached_property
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


def _rough(pair: Pair, matrix: np.ndarray, transform: str, metric: str, top: int) -> np.ndarray:
    """The matrix after climbing from level `top` to the one that is judged."""
    climb = Climb(matrix, generators_of(transform, pair.fixed[top]), MEASURES[metric])
    for level in range(top, pair.judged_level - 1, -1):
        for _ in range(3):  # again if it went far, since the overlap has then changed
            if climb.run(*pair.at(level, climb.matrix), 15, 0.05) < 1.5:
                break
    return climb.matrix


def _searched(pair: Pair, transform: str, metric: str, top: int) -> np.ndarray:
    """A rough matrix. While its edges don't agree, costlier starts get their turn."""
    below = max(top - 1, pair.judged_level)
    arguments = (pair.fixed, pair.moving, top, transform != "rigid")
    best = _rough(pair, find_start(*arguments, wide=False), transform, metric, below)
    agreement = pair.agreement(best)

    def challenge(start: np.ndarray) -> None:
        nonlocal best, agreement
        rival = _rough(pair, start, transform, metric, below)
        found = pair.agreement(rival)
        is_better = found > 1.2 * agreement or 1 - found < 0.7 * (1 - agreement)
        # A sliver of overlap can agree by luck.
        if is_better and pair.aligned(rival)[2].sum() > 0.3 * pair.aligned(best)[2].sum():
            best, agreement = rival, found

    identity = np.eye(pair.ndim + 1)
    if agreement < _SURE_AGREEMENT and distances(best, identity, pair.fixed[top]) > 1.5:
        challenge(identity)
    if agreement < _SURE_AGREEMENT and pair.ndim == 2:
        turned = turned_better(best, *pair.at(pair.judged_level, best))
        if turned is not None:
            challenge(turned)
    # A part fits in many places, and a rigid thing should fit well. Two subjects never do.
    is_part = pair.fixed.finest.volume < 0.5 * pair.moving.finest.volume
    enough = CHANCE_AGREEMENT if transform == "affine" else GOOD_AGREEMENT
    if agreement < (_SURE_AGREEMENT if is_part else enough):
        challenge(find_start(*arguments, wide=True))
    return best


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
    group = "affine" if transform == "deformable" else transform
    rough, fine = ("lncc", "lncc+mi") if metric == "auto" else (metric, metric)
    report("start", 0)
    if start is None:
        matrix = _searched(pair, group, rough, top)
    else:
        matrix = _rough(pair, start, group, rough, top)
    if metric == "auto" and transform in ("rigid", "similarity"):
        # Local correlation helps with uneven light, but is the less exact on smooth images.
        rescaling = rescaling_between(*pair.aligned(matrix))
        if rescaling and rescaling.shading is None:
            fine = "mi"
    if transform != "deformable":
        climb = Climb(matrix, generators_of(group, pair.fixed[top]), MEASURES[fine])
        for level in range(judged, -1, -1):
            report("linear", 0.1 + 0.9 / 2 ** (pair.ndim * (level + 1)))
            evaluations = 4 if pair.fixed[level].values.numel() >= _LARGE else 20
            climb.run(*pair.at(level, climb.matrix), evaluations, 0.002)
        matrix = climb.matrix
    return np.linalg.inv(matrix) if swap else matrix, fine


def _steps(grid: Grid, level: int, top: int) -> int:
    """Fine levels cost the most, and have the least left to do."""
    if level == top:
        return 40
    if level > 0:
        return 30
    return 15 if grid.values.numel() < _LARGE else 8


def align_deformably(
    pair: Pair,
    matrix: np.ndarray,
    field: Tensor | None,
    metric: str,
    smoothness: float,
    report: Report,
) -> tuple[Tensor, str]:
    """The field on the fixed grid, and the metric that gave it."""
    top = pair.fixed.coarsest_with(_DEFORM_SIDE[pair.ndim])
    chosen, rescaling = metric, None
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
        # Once more after the first level, when like tissues lie on each other.
        if metric == "auto" and level >= top - 1:
            rescaling = rescaling_between(*pair.aligned(matrix, field))
            chosen = "lncc+mse" if rescaling else "lncc+mi"
        fixed, moving = pair.at(level, matrix)
        field = deform(
            fixed,
            moving,
            matrix,
            field_on(field, fixed.size),
            measure=MEASURES[chosen],
            rescaling=rescaling,
            smoothness=smoothness,
            steps=steps,
            stepped=stepped,
        )
        field = unfolded(field)
    return field, chosen
