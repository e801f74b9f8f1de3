"""Following the subject from frame to frame, with the pairwise solver as the fallback."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from stn._base.errors import InputError
from stn.registration._sets.fit_inputs import (
    Frame,
    FrameReader,
    Unusable,
    as_input,
    is_noise,
    stacked,
)
from stn.registration._sets.fit_linear import Target
from stn.registration._solve import Schedule, solve
from stn.registration._solve.poses import distances
from stn.registration._solve.pyramid import ImagePyramid

# A fit is accepted without a search if its score is at least this fraction of the usual score. The
# usual score is the median over the latest accepted frames, and 1 until there are a few of those.
_USUAL_FRACTION, _MIN_HISTORY, _HISTORY = 0.85, 2, 31
_MIN_SCORE, _NOISE_SCORE = 0.4, 0.2  # Unrelated images, and noise, can reach these scores.
_CLEAN_SCORE = 0.95  # With so little noise, the coarse levels are precise enough for a rough fit.
_SEARCH_ONLY = Schedule(finest_level=16)  # This stops the pairwise solver on its coarse levels.


class Match(NamedTuple):
    """A frame's matrix, which maps the template's world coordinates to the frame's.

    `is_pairwise` is true if only the pairwise solver can fit the frame, for example because its
    contrast is inverted.
    """

    matrix: np.ndarray
    is_pairwise: bool = False


class Tracker:
    """Fits batches of frames to `target`, in order.

    In a series, each batch starts from `start`, the matrix of the last good frame. Other frames
    start with their center on the template's center, and then from where they lie.
    """

    def __init__(
        self, reader: FrameReader, target: Target, transform: str, metric: str, is_series: bool
    ) -> None:
        self.target, self.start = target, np.eye(target.template.ndim + 1)
        self._reader, self._is_series = reader, is_series
        self._transform, self._metric = transform, metric
        self._scores: collections.deque[float] = collections.deque(maxlen=_HISTORY)

    def fit(
        self, batch: dict[int, Frame | Unusable], is_rough: bool = False
    ) -> dict[int, Match | Unusable]:
        """Fit the usable frames of `batch`. If `is_rough` is true, skip the finest level."""
        results = {i: x for i, x in batch.items() if isinstance(x, Unusable)}
        frames = {i: x for i, x in batch.items() if isinstance(x, Frame)}
        found = self._fit(list(frames.values()), is_rough) if frames else []
        return dict(sorted({**results, **dict(zip(frames, found, strict=True))}.items()))

    def _fit(self, frames: Sequence[Frame], is_rough: bool) -> list[Match | Unusable]:
        pyramid = ImagePyramid(stacked([frame.level for frame in frames]))
        start = self._start(frames[0])
        matrices, scores = self.target.approach(pyramid, np.array([start] * len(frames)))
        results: list[Match | Unusable] = []
        for i, frame in enumerate(frames):
            results.append(result := self._checked(frame, start, matrices[i], scores[i]))
            if isinstance(result, Match):
                matrices[i] = result.matrix
                self.start = result.matrix if self._is_series else self.start
        if not (is_rough and scores.min() > _CLEAN_SCORE):
            matrices = self.target.finish(pyramid, matrices, is_rough)
        return [
            result if isinstance(result, Unusable) or result.is_pairwise else Match(matrix)
            for result, matrix in zip(results, matrices, strict=True)
        ]

    def _start(self, frame: Frame) -> np.ndarray:
        if self._is_series:
            return self.start
        matrix = np.eye(len(self.start))
        matrix[:-1, -1] = frame.level.center - self.target.template.center
        return matrix

    def _is_usual(self, score: float) -> bool:
        usual = statistics.median(self._scores) if len(self._scores) >= _MIN_HISTORY else 1.0
        return score > max(_USUAL_FRACTION * usual, _MIN_SCORE)

    def _accepts(self, frame: Frame, score: float) -> bool:
        """Return whether a score is usual, or is as high as the noise allows."""
        is_good = self._is_usual(score) or (
            score > _NOISE_SCORE
            and score > self.target.attainable_score(frame.level)
            and not (is_noise(frame.level) or is_noise(self.target.template))
        )
        if is_good and score > _MIN_SCORE:
            self._scores.append(score)
        return is_good

    def _approach(self, frame: Frame, start: np.ndarray, is_near: bool) -> tuple[np.ndarray, float]:
        matrices, scores = self.target.approach(ImagePyramid(frame.level), start[None], is_near)
        return matrices[0], scores[0]

    def _checked(
        self, frame: Frame, start: np.ndarray, matrix: np.ndarray, score: float
    ) -> Match | Unusable:
        """Accept the fit from `start`, or else fit from `self.start`, or else search."""
        is_doubtful = not self._is_usual(score)
        if is_doubtful and is_noise(frame.level) and not self._reader.looks_like_noise:
            return Unusable("corrupt", "the frame holds only noise")
        is_good = self._accepts(frame, score)
        if not is_good and not np.allclose(start, self.start):
            retried = self._approach(frame, self.start, is_near=False)
            matrix, score = max((matrix, score), retried, key=lambda fit: fit[1])
            is_good = self._accepts(frame, score)
        if is_good:
            return Match(matrix) if self._metric == "auto" else self._pairwise(frame, matrix)
        searched = self._pairwise(frame, None)
        if isinstance(searched, Unusable):
            return searched
        polished = self._approach(frame, searched.matrix, is_near=True)
        matrix, score = max((matrix, score), polished, key=lambda fit: fit[1])
        level = self.target.template
        apart = distances(searched.matrix, matrix, level) * level.spacing.min() / self.target.voxel
        # If the frame's contrast differs from the template's, only the pairwise solver is right.
        if score < _MIN_SCORE or (apart > 2 and not self._is_usual(score)):
            return self._pairwise(frame, searched.matrix)
        self._scores.append(score)
        return Match(matrix) if self._metric == "auto" else self._pairwise(frame, matrix)

    def _pairwise(self, frame: Frame, start: np.ndarray | None) -> Match | Unusable:
        """Run the pairwise solver. Without `start`, it searches and stops at a rough fit."""
        template, region = self.target.template, self.target.region
        fixed = template if region is None else replace(template, mask=template.valid * region)
        # A matrix alone may explain too little of a deformed frame to count as a match.
        for transform in dict.fromkeys([self.target.transform, self._transform]):
            try:
                solution = solve(
                    as_input(fixed),
                    as_input(frame.level),
                    transform=transform,
                    metric=self._metric,
                    schedule=_SEARCH_ONLY if start is None and transform != "deformable" else None,
                    start=None if start is None else torch.from_numpy(start),
                )
            except InputError as error:
                return Unusable("failed", str(error))
            if not solution.failure:
                return Match(solution.matrix.numpy(), is_pairwise=True)
        return Unusable("failed", str(solution.failure))
