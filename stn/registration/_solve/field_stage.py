"""The deformable stage of registration, which fits a displacement field.

On each coarse pyramid level, a lightly smoothed displacement field is fitted. It is scored on the
next finer level, whose detail the fit has not seen. A real deformation aligns that detail much
better than a field that was fitted to noise or to a difference in staining.

If the score improves no more than it would by chance, a smoother field is tried. If that fails too,
the field stays as it was. These trials would be slow on large levels, so those levels reuse the
smoothness that the last trial chose.

After the last trial, the field is averaged with a fit in the opposite direction. If the matrix
alone already aligns the images well, the final field keeps its detail only where that helps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stn.registration._solve.deform import (
    deform,
    remove_folds,
    resize_field,
    transform_field,
    warp_moving,
    warp_values,
)
from stn.registration._solve.evidence import GOOD_AGREEMENT, Judge, evidence_for, regional_mean
from stn.registration._solve.intensities import fit_intensity_map
from stn.registration._solve.landmarks import Landmarks
from stn.registration._solve.measures import METRIC_CLASSES
from stn.registration._solve.pyramid import PyramidPair, resized
from stn.registration._solve.schedule import Schedule, steps_for

# Trial fits, which choose the smoothness, run on pyramid levels with at most this many voxels.
TRIAL_VOXELS = 2**18
# The fit starts on the coarsest level with at least `_COARSEST_SIDE[ndim] ** ndim` voxels.
_COARSEST_SIDE = {2: 15, 3: 10}
# A flexible field reduces the mismatch of unrelated images' edges by up to this fraction.
_CHANCE_GAIN = 0.15
_FLEXIBLE, _STIFF = 1.0, 3.0  # The values of `smoothness` that the trials compare.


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
    is_symmetric: bool = True  # Whether to also fit in the opposite direction, which takes time.

    @functools.cached_property
    def _is_one_scene(self) -> bool:
        """Whether the matrix alone aligns the images well, as it does for two views of a scene."""
        return evidence_for(self.pair, self.matrix).agreement > GOOD_AGREEMENT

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
            field,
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
        choice, choices, round_trip, support = smoothness, {}, None, None
        for level in range(top, last - 1, -1):
            report((image[level].values.numel() / image[last].values.numel()) / 2**self.pair.ndim)
            if smoothness is None and level >= last_trial:
                field, choice, metric = self._try(level, field)
            elif choice is not None:
                field, metric = self._fit(level, field, choice)
            choices[level] = choice
            if level != last_trial:
                continue
            if choice is None and not field.any():
                return FieldFit(None, metric, None)
            if start is None:
                support = self._support(level, field) if smoothness is None else None
                if self.is_symmetric:
                    field, round_trip = self._symmetrized(level, field, choices)
        if support is not None:
            # Outside the regions that have moved, keep only the field's smooth trend.
            trend = resized(regional_mean(field, image.finest), field.shape[2:])
            field = trend.lerp(field, resized(support, field.shape[2:]))
        if support is not None or field.shape[2:] != image.finest.size:
            field = remove_folds(self._corrected(0, field))
        return FieldFit(field, metric, round_trip)

    def _try(self, level: int, field: Tensor) -> tuple[Tensor, float | None, str]:
        """Return the first trial fit that improves on `field`, with its smoothness and metric.

        If none does, return `field` and the smoothness None.
        """
        judge = Judge(self.pair, max(level - 1, 0), self.matrix, field)
        # A stiff field has little freedom to fit noise, so any consistent gain counts. But if the
        # matrix may explain the whole pair, a small gain is no reason to start deforming.
        stiff_gain = _CHANCE_GAIN if self._is_one_scene and not field.any() else 0.0
        for smoothness, chance_gain in ((_FLEXIBLE, _CHANCE_GAIN), (_STIFF, stiff_gain)):
            tried, metric = self._fit(level, field, smoothness)
            if judge.prefers(tried, chance_gain) and self._is_motion(level, field, tried):
                return tried, smoothness, metric
        return field, None, metric

    def _support(self, level: int, field: Tensor) -> Tensor | None:
        """Return weights from 0 to 1 that mark the regions where the detail of `field` is motion.

        In two views of one scene, only a part may have moved. In the other parts, the detail
        follows noise and changes of lighting. Return None to keep the detail everywhere.
        """
        if self.landmarks or not self._is_one_scene:
            return None
        judge = Judge(self.pair, max(level - 1, 0), self.matrix, self._zero(level))
        return judge.support(field, _CHANCE_GAIN)

    def _symmetrized(
        self, level: int, forward: Tensor, choices: dict[int, float | None]
    ) -> tuple[Tensor, Tensor]:
        """Average `forward` with a fit in the opposite direction, whose errors partly differ.

        `choices` maps each pyramid level to the smoothness of the forward fit, which the backward
        fit reuses. None means that the level is not fitted.

        Returns:
            The averaged field on pyramid level `level`, and `FieldFit.round_trip`.
        """
        pair, inverse = self.pair, np.linalg.inv(self.matrix)
        marks = self.landmarks and Landmarks(self.landmarks.moving, self.landmarks.fixed)
        stage = replace(self, pair=pair.swapped, matrix=inverse, landmarks=marks)
        backward = None
        for fitted, choice in choices.items():
            other = pair.moving.level_matching(pair.fixed, fitted, self.matrix)
            other = max(other, pair.moving.finest_within(4 * TRIAL_VOXELS))
            backward = stage._corrected(other, stage._zero(other) if backward is None else backward)
            if choice is not None:
                backward = stage._fit(other, backward, choice)[0]
        assert backward is not None
        fixed, moving = pair.fixed[level], pair.moving[other]
        forward = resize_field(forward, fixed.size)
        to_fixed = np.linalg.solve(fixed.voxels_to_world, inverse @ moving.voxels_to_world)
        errors, returns = forward.clone(), transform_field(to_fixed[:-1, :-1], backward)
        for error, values in zip(errors.split(1, 1), returns.split(1, 1), strict=True):
            error += warp_values(fixed, replace(moving, values=values), self.matrix, forward)
        in_world = transform_field(fixed.voxels_to_world[:-1, :-1], errors)
        averaged = remove_folds(self._corrected(level, forward - errors / 2))
        return averaged, in_world.square_().sum(1, keepdim=True).sqrt_()
