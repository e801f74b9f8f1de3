"""Following the subject from frame to frame, and deciding whether each fit is right.

A fit's score is the correlation of the two images, after normalizing their local contrast. These
attempts are made in turn, the cheapest first, until one gives a high enough score:

1. The batched fit to the template.
2. In a series, a fit to the last good frame. This handles a subject that changes or drifts away.
3. For a very noisy frame, a fit that is scored on a coarser level.
4. A search of all poses by the pairwise solver, which is the optimizer of `register`. This handles
   a frame that has moved suddenly.
"""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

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
from stn.registration._solve.evidence import GOOD_AGREEMENT, evidence_for
from stn.registration._solve.poses import distances
from stn.registration._solve.pyramid import ImagePyramid, PyramidPair

# A fit is accepted without a search if its score is at least this fraction of the usual score. The
# usual score is the median over the latest accepted frames, or 1 while there are fewer than
# `_MIN_HISTORY` of them.
_USUAL_FRACTION, _MIN_HISTORY, _HISTORY = 0.85, 2, 31
# If a frame has moved suddenly and scores below this fraction of the usual score, its edges must
# also line up with the template's.
_SUSPECT_FRACTION = 0.7
# Unrelated images can reach the first score by chance, and pure noise can reach the second.
_MIN_SCORE, _NOISE_SCORE = 0.4, 0.2
# If the search fails, a fit to the frame's neighbor is accepted above this score.
_LINK_SCORE = 0.6
_DIM_SCORE = 0.6  # A frame is dim if its noise keeps even a perfect fit below this score.
# Above this score, there is so little noise that a rough fit needs only the coarse levels.
CLEAN_SCORE = 0.95
_SEARCH_ONLY = Schedule(finest_level=16)  # This stops the pairwise solver on its coarse levels.
_NEAR = 2.0  # Two fits agree if they are at most this many voxels of the scored level apart.
_TIE = 0.95  # A score counts as equal to a higher one if it is at least this fraction of it.

_NO_MATCH = Unusable("failed", "the frame matches the template no better than by chance")

Method = Literal["template", "neighbor", "pairwise"]


class Match(NamedTuple):
    """A frame's matrix, which maps the template's world coordinates to the frame's.

    `method` is "template" if the frame was fitted to the template. It is "neighbor" if the frame
    resembles only its neighbor in the series, and "pairwise" if only the pairwise solver can fit
    it, for example because its contrast is inverted.
    """

    matrix: np.ndarray
    method: Method = "template"


class Track:
    """The matches of a set's frames.

    They are kept in one array, because many small objects would fragment the heap.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    @staticmethod
    def empty(count: int, ndim: int) -> Track:
        return Track(np.zeros(count, [("matrix", float, (ndim + 1, ndim + 1)), ("method", "S8")]))

    def __setitem__(self, index: int, result: Match | Unusable) -> None:
        if isinstance(result, Match):
            self.rows[index] = result
        else:  # Remember a failure, because finding it again would take a search.
            self.rows["method"][index] = "failed" if result.status == "failed" else ""

    def __getitem__(self, index: int) -> Match | Unusable | None:
        matrix, method = self.rows[index]
        if method == b"failed":
            return _NO_MATCH
        return Match(matrix, method.decode()) if method else None

    @property
    def is_matched(self) -> np.ndarray:
        return ~np.isin(self.rows["method"], [b"", b"failed"])


class _Fit(NamedTuple):
    score: float
    matrix: np.ndarray


class Tracker:
    """Fits batches of frames to `target`, in order.

    In a series, `neighbor` is the last good frame and `start` is its matrix. Each batch's fit
    begins at that matrix. If the frames are not a series, a fit begins with the frame's center on
    the template's center. If that fit is poor, a second one begins at the identity.
    """

    def __init__(
        self, reader: FrameReader, target: Target, transform: str, metric: str, is_series: bool
    ) -> None:
        self.target, self.start = target, np.eye(target.template.ndim + 1)
        self.neighbor: Frame | None = None
        # Whether `neighbor` matched only the frame before it, and not the template.
        self._is_adrift = False
        self._reader, self._is_series = reader, is_series
        self._transform, self._metric = transform, metric
        self._scores: collections.deque[float] = collections.deque(maxlen=_HISTORY)

    def follow(self, frame: Frame, match: Match) -> None:
        """In a series, let the next frame start from this one."""
        if self._is_series:
            self.neighbor, self.start = frame, match.matrix
            self._is_adrift = match.method == "neighbor"

    def fit(
        self, batch: dict[int, Frame | Unusable], is_rough: bool = False, track: Track | None = None
    ) -> dict[int, Match | Unusable]:
        """Fit the usable frames of `batch`. If `is_rough` is true, skip the finest level.

        If `track` has a result for a frame, that result is not checked again. Its matrix is only
        refined.
        """
        results: dict[int, Match | Unusable] = {
            index: each for index, each in batch.items() if isinstance(each, Unusable)
        }
        frames = {index: each for index, each in batch.items() if isinstance(each, Frame)}
        if frames:
            known = [track[index] if track else None for index in frames]
            results.update(zip(frames, self._fit([*frames.values()], known, is_rough), strict=True))
        return dict(sorted(results.items()))

    def _fit(
        self, frames: Sequence[Frame], known: Sequence[Match | Unusable | None], is_rough: bool
    ) -> list[Match | Unusable]:
        pyramid = ImagePyramid(stacked([frame.level for frame in frames]))
        start = self._start(frames[0])
        matrices = np.array([x.matrix if isinstance(x, Match) else start for x in known])
        scores = np.zeros(len(frames))
        if not all(known):
            matrices, scores = self.target.approach(pyramid, matrices)
        results: list[Match | Unusable] = []
        for i, (frame, match) in enumerate(zip(frames, known, strict=True)):
            result = match or self._checked(frame, start, _Fit(scores[i], matrices[i].copy()))
            if isinstance(result, Match) and self._needs_pairwise(result):
                result = self._pairwise(frame, result.matrix)
            if isinstance(result, Match):
                matrices[i] = result.matrix
                self.follow(frame, result)
            results.append(result)
        refined = [
            i for i, x in enumerate(results) if isinstance(x, Match) and x.method == "template"
        ]
        if refined and not (is_rough and scores.min() > CLEAN_SCORE):
            matrices = self.target.finish(pyramid, matrices, is_rough)
            for i in refined:
                results[i] = Match(matrices[i])
                if frames[i] is self.neighbor:
                    self.start = matrices[i]
        return results

    def _needs_pairwise(self, match: Match) -> bool:
        return match.method == "pairwise" or (match.method == "template" and self._metric != "auto")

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
            and not self._has_only_noise(frame)
        )
        if is_good and score > _MIN_SCORE:
            self._scores.append(score)
        return is_good

    def _approach(self, frame: Frame, start: np.ndarray, is_near: bool) -> _Fit:
        matrices, scores = self.target.approach(ImagePyramid(frame.level), start[None], is_near)
        return _Fit(scores[0], matrices[0])

    def _are_near(self, first: np.ndarray, second: np.ndarray) -> bool:
        level = self.target.template
        return bool(
            distances(first, second, level) * level.spacing.min() < _NEAR * self.target.voxel
        )

    def _checked(self, frame: Frame, start: np.ndarray, fit: _Fit) -> Match | Unusable:
        """Return `fit`, which began at `start`, if it is good. Or else make the other attempts."""
        if self.neighbor and not self._are_near(fit.matrix, self.start):
            # A periodic texture matches in many poses, so prefer the one near the last frame's.
            nearby = self._approach(frame, self.start, is_near=True)
            fit = nearby if nearby.score > _TIE * fit.score else fit
        is_doubtful = not self._is_usual(fit.score)
        if is_doubtful and is_noise(frame.level) and not self._reader.looks_like_noise:
            return Unusable("corrupt", "the frame holds only noise")
        if self._accepts(frame, fit.score):
            return Match(fit.matrix)
        linked = self._linked(frame)
        if linked and self._is_usual(linked.score):
            return self._by_neighbor(frame, linked)
        if not np.allclose(start, self.start):
            fit = _best(fit, self._approach(frame, self.start, is_near=False))
            if self._accepts(frame, fit.score):
                return Match(fit.matrix)
        if (matrix := self._fit_dim(frame)) is not None:
            return Match(matrix)
        return self._searched(frame, fit, linked)

    def _searched(self, frame: Frame, fit: _Fit, linked: _Fit | None) -> Match | Unusable:
        """Search all poses.

        `fit` and `linked` are the frame's fits to the template and to its neighbor. Neither was
        good enough to be accepted.
        """
        searched = self._pairwise(frame, None)
        if isinstance(searched, Unusable):
            if linked and linked.score > _LINK_SCORE:
                return self._by_neighbor(frame, linked)
            # If the series no longer resembles the template, a sudden move can be found only by a
            # search against the neighbor.
            linked = self._linked(frame, may_search=True) if self._is_adrift else None
            return self._by_neighbor(frame, linked) if linked else searched
        fit = _best(fit, self._approach(frame, searched.matrix, is_near=True))
        # A search of all poses can find a chance match, so use the fit to the neighbor if its score
        # is higher.
        if linked and linked.score > max(fit.score, _MIN_SCORE):
            return self._by_neighbor(frame, linked)
        if self._is_suspect(frame, _Fit(fit.score, searched.matrix)):
            return _NO_MATCH
        # If the frame's contrast differs from the template's, only the pairwise solver is right.
        agrees = self._is_usual(fit.score) or self._are_near(searched.matrix, fit.matrix)
        if fit.score < _MIN_SCORE or not agrees:
            return searched
        self._scores.append(fit.score)
        return Match(fit.matrix)

    def _is_suspect(self, frame: Frame, fit: _Fit) -> bool:
        """Return whether a frame of a series has both jumped and stopped resembling the template.

        Both rarely happen at once, so `fit` is then probably a chance match. The result is false if
        the edges of the two images line up well.
        """
        if self.neighbor is None or len(self._scores) < _MIN_HISTORY:
            return False
        expected = min(statistics.median(self._scores), self.target.attainable_score(frame.level))
        if fit.score > _SUSPECT_FRACTION * expected or self._are_near(fit.matrix, self.start):
            return False
        images = map(ImagePyramid, (self.target.template, frame.level))
        return evidence_for(PyramidPair(*images), fit.matrix).agreement < GOOD_AGREEMENT

    def _fit_dim(self, frame: Frame) -> np.ndarray | None:
        """Fit a frame that is so noisy that only a coarser level can confirm its matrix."""
        if self.target.attainable_score(frame.level) > _DIM_SCORE or self._has_only_noise(frame):
            return None
        target = self.target.coarser
        matrices, scores = target.approach(ImagePyramid(frame.level), self._start(frame)[None])
        needed = max(_USUAL_FRACTION * target.attainable_score(frame.level), _MIN_SCORE)
        return matrices[0] if scores[0] > needed else None

    def _has_only_noise(self, frame: Frame) -> bool:
        """Return whether an image looks like white noise, so that any score seems attainable."""
        return is_noise(frame.level) or is_noise(self.target.template)

    def _linked(self, frame: Frame, may_search: bool = False) -> _Fit | None:
        """Fit `frame` to its neighbor, and return the result as a matrix from the template."""
        if self.neighbor is None or self.neighbor.level is self.target.template:
            return None
        target, start = (
            self.target.moved_to(self.neighbor.level, self.start),
            np.eye(len(self.start)),
        )
        if may_search:
            if isinstance(searched := self._pairwise(frame, None, target), Unusable):
                return None
            start = searched.matrix
        pyramid = ImagePyramid(frame.level)
        matrices, scores = target.approach(pyramid, start[None], is_near=may_search)
        if scores[0] < _MIN_SCORE:
            return None
        return _Fit(scores[0], target.finish(pyramid, matrices)[0] @ self.start)

    def _by_neighbor(self, frame: Frame, linked: _Fit) -> Match:
        """Return a fit to the template if it agrees with `linked`, and otherwise `linked`.

        The template is preferred, because the errors of fits to neighbors add up.
        """
        fit = self._approach(frame, linked.matrix, is_near=True)
        if fit.score > _MIN_SCORE and self._are_near(fit.matrix, linked.matrix):
            self._scores.append(fit.score)
            return Match(fit.matrix)
        return Match(linked.matrix, "neighbor")

    def _pairwise(
        self, frame: Frame, start: np.ndarray | None, target: Target | None = None
    ) -> Match | Unusable:
        """Run the pairwise solver. Without `start`, it searches and stops at a rough fit."""
        target = target or self.target
        template, region = target.template, target.region
        fixed = template if region is None else replace(template, mask=template.valid * region)
        # A deformed frame may fail the check with a matrix alone, so then try a deformation too.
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
                return Match(solution.matrix.numpy(), "pairwise")
        return Unusable("failed", str(solution.failure))


def _best(*fits: _Fit) -> _Fit:
    return max(fits, key=lambda fit: fit.score)
