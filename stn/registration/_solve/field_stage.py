"""The deformable stage of registration, which fits a displacement field.

On each coarse pyramid level, a lightly smoothed displacement field is fitted. It is scored on the
next finer level, whose detail the fit has not seen. A real deformation aligns that detail much
better than a field that was fitted to noise or to a difference in staining.

If the score improves no more than it would by chance, a smoother field is tried. If that fails too,
the field stays as it was. These trials would be slow on large levels, so those levels reuse the
smoothness that the last trial chose.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn.registration._solve.deform import (
    deform,
    remove_folds,
    resize_field,
    transform_field,
    warp_moving,
)
from stn.registration._solve.evidence import Judge
from stn.registration._solve.intensities import fit_intensity_map
from stn.registration._solve.landmarks import Landmarks
from stn.registration._solve.measures import METRIC_CLASSES
from stn.registration._solve.pyramid import PyramidPair
from stn.registration._solve.schedule import Schedule, steps_for

# Trial fits, which choose the smoothness, run on pyramid levels with at most this many voxels.
TRIAL_VOXELS = 2**18
# The fit starts on the coarsest level with at least `_COARSEST_SIDE[ndim] ** ndim` voxels.
_COARSEST_SIDE = {2: 15, 3: 10}
# Each entry is (smoothness to try, improvement expected by chance). An improvement is the fraction
# by which a fit reduces the mismatch between the images' edges. The value given here is the largest
# improvement that was measured when unrelated images were registered with that smoothness.
_TRIALS = ((1.0, 0.15), (3.0, 0.05))


class FieldFit(NamedTuple):
    """The result of the deformable stage.

    Attributes:
        field: The displacement field on the fixed image's grid, or None if no deformation improved
            the match.
        metric: The name of the last metric that was optimized.
        round_trip: An image of errors in world units, on a coarse pyramid level. Each point is
            mapped to the moving image, and then back by a second field that is fitted with the
            images swapped. The error is the distance from where the point started.
    """

    field: Tensor | None
    metric: str
    round_trip: Tensor | None


@dataclass(frozen=True)
class FieldStage:
    pair: PyramidPair
    matrix: np.ndarray
    metric: str
    schedule: Schedule
    landmarks: Landmarks | None
    # The amount of blur in the images, in voxels. Finer detail cannot be matched, because it is
    # either noise or visible only in the sharper of the two images.
    blur: float
    measures_round_trip: bool = True

    def _zero(self, level: int) -> Tensor:
        fixed = self.pair.fixed[level]
        return fixed.values.new_zeros(1, fixed.ndim, *fixed.size)

    def _corrected(self, level: int, field: Tensor) -> Tensor:
        field = resize_field(field, self.pair.fixed[level].size)
        if self.landmarks is None:
            return field
        return self.landmarks.correct(self.pair.fixed, level, self.matrix, field)

    def _fit(self, level: int, field: Tensor, smoothness: float) -> tuple[Tensor, str]:
        """Refine `field` on one pyramid level, and return it with the name of the metric used."""
        pair, metric, rescaling = self.pair, self.metric, None
        if metric == "auto":
            fixed, moving = pair.at(max(pair.evaluation_level, level - 1), self.matrix)
            rescaling = fit_intensity_map(fixed, *warp_moving(fixed, moving, self.matrix, field))
            metric = "lncc+mse" if rescaling else "lncc+mi"
        fixed, moving = pair.at(level, self.matrix)
        steps = steps_for(self.schedule.deformable_steps, fixed.values.numel())
        if level == 0 and pair.evaluation_level > 0:
            steps = min(steps, self.schedule.deformable_steps[1] // 2)
        field = deform(
            fixed,
            moving,
            self.matrix,
            resize_field(field, fixed.size),
            measure=METRIC_CLASSES[metric],
            rescaling=rescaling,
            smoothness=smoothness,
            steps=steps,
        )
        return remove_folds(self._corrected(level, field)), metric

    def _is_motion(self, level: int, before: Tensor, after: Tensor) -> bool:
        """Return whether the fitted field `after` seems to describe real motion.

        `before` is the field from which the fit started. If it has any nonzero value, the result is
        always true. If it is all zeros, `after` must align the next coarser pyramid level better
        than `before` does.

        That test works because real motion shows at every scale. A field that only sharpens the
        edges of a blurred image matches the fine detail better, but the coarse structure worse.
        """
        if before.any():
            return True
        return bool(Judge(self.pair, level + 1, self.matrix, before).gains(after).sum() > 0)

    def run(
        self, start: Tensor | None, smoothness: float | None, report: Callable[[float], None]
    ) -> FieldFit:
        """Fit the displacement field, from coarse pyramid levels to fine ones.

        If `smoothness` is given, every level uses it. If it is None, trial fits choose it.
        """
        image, metric = self.pair.fixed, self.metric
        top = image.coarsest_with(_COARSEST_SIDE[self.pair.ndim])
        if start is not None:
            # Begin at level 1 or finer, because a coarser level would lose the detail of `start`.
            top = min(top, 1)
        # Detail finer than `self.blur` voxels cannot be matched between the images. So skip the
        # pyramid levels whose voxels are smaller than about twice that size.
        sharpest = image.level_nearest(image.spacing * max(2 * self.blur, 1))
        last = min(max(self.schedule.finest_level, sharpest), top)
        # A trial fit is scored on the next finer level, so the trials stop one level coarser than
        # `sharpest`. If `self.blur` is above 0, they stop two levels coarser. In a blurred image,
        # adjacent levels have similar noise, which would inflate the score.
        judged = sharpest + 1 + (self.blur > 0)
        last_trial = min(max(image.finest_within(TRIAL_VOXELS), last, judged), top)
        field = self._corrected(top, self._zero(top) if start is None else start)
        choice, choices, checked = smoothness, {}, field
        for level in range(top, last - 1, -1):
            report((image[level].values.numel() / image[last].values.numel()) / 2**self.pair.ndim)
            if smoothness is None and level >= last_trial:
                judge = Judge(self.pair, max(level - 1, 0), self.matrix, field)
                choice = None
                for candidate, chance_gain in _TRIALS:
                    tried, metric = self._fit(level, field, candidate)
                    if judge.prefers(tried, chance_gain) and self._is_motion(level, field, tried):
                        field, choice = tried, candidate
                        break
            elif choice is not None:
                field, metric = self._fit(level, field, choice)
            if level >= last_trial:
                choices[level], checked = choice, field
        if choice is None and not field.any():
            return FieldFit(None, metric, None)
        if field.shape[2:] != image.finest.size:
            field = remove_folds(self._corrected(0, field))
        is_measured = start is None and self.measures_round_trip
        round_trip = self._round_trip(checked, choices) if is_measured else None
        return FieldFit(field, metric, round_trip)

    def _round_trip(self, forward: Tensor, choices: dict[int, float | None]) -> Tensor:
        """Map each point with `forward` and then back, and return its distance from its start.

        The backward field is fitted here, with the images swapped. `choices` maps each pyramid
        level to the smoothness of the forward fit, which the backward fit reuses. None means that
        the level is not fitted. The distances are in world units.
        """
        pair, inverse = self.pair, np.linalg.inv(self.matrix)
        marks = self.landmarks and Landmarks(self.landmarks.moving, self.landmarks.fixed)
        stage = replace(self, pair=pair.swapped, matrix=inverse, landmarks=marks)
        backward = None
        for level, choice in choices.items():
            other = pair.moving.level_matching(pair.fixed, level, self.matrix)
            other = max(other, pair.moving.finest_within(4 * TRIAL_VOXELS))
            backward = stage._corrected(other, stage._zero(other) if backward is None else backward)
            if choice is not None:
                backward = stage._fit(other, backward, choice)[0]
        assert backward is not None
        fixed, moving = pair.fixed[level], pair.moving[other]
        forward = resize_field(forward, fixed.size)
        errors = transform_field(fixed.voxels_to_world[:-1, :-1], forward)
        returns = transform_field((inverse @ moving.voxels_to_world)[:-1, :-1], backward)
        for error, values in zip(errors.split(1, 1), returns.split(1, 1), strict=True):
            error += warp_moving(fixed, replace(moving, values=values), self.matrix, forward)[0]
        return torch.linalg.vector_norm(errors, dim=1, keepdim=True)
