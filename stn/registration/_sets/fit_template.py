"""Building the mean template of a set.

1. A sample of the frames is aligned to its most typical member, the seed.
2. The matrices are changed so that they average to the identity, which removes the seed's pose.
3. Each member is fitted to the mean of the other members. Its own noise in the mean would
   otherwise bias the fit toward its current pose. For a deformable template, the fields are then
   fitted in the same way, and the mean's shape is corrected after each round.
4. The frames outside the sample are fitted to that mean, and added to it one batch at a time. A
   series is processed in both directions from the seed, so that each fit starts from the result of
   a close neighbor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._grid import VoxelGrid
from stn.registration._scan import Scan
from stn.registration._sets.fit_field import fit_field
from stn.registration._sets.fit_inputs import (
    Frame,
    FrameReader,
    Unusable,
    batches,
    evenly_spaced,
    is_same_grid,
    stacked,
)
from stn.registration._sets.fit_linear import Target, local_contrast
from stn.registration._sets.fit_mean import Mean, Part, centering, rough_mean
from stn.registration._sets.fit_tracker import CLEAN_SCORE, Match, Method, Track, Tracker
from stn.registration._solve.poses import distances
from stn.registration._solve.pyramid import ImagePyramid, PyramidLevel, resized
from stn.registration._storage import Storage

# The sample is held in memory, so it has as many frames as fit into `_SAMPLE_VOXELS` voxels. The
# other four constants are the lower and upper limits of that number of frames.
_MIN_SAMPLE, _SAMPLE_VOXELS = 5, 2**24
_MAX_SAMPLE_OF_CLEAN_SERIES, _MAX_SAMPLE_OF_SERIES, _MAX_SAMPLE = 8, 16, 32
_SEEDS = 3  # If most of the sample doesn't match a seed, another is tried, up to this many in all.
# The matrices are refined until they move by less than `_SETTLED` voxels on average, for at most
# `_MATRIX_ROUNDS` rounds. Noisy frames need several rounds.
_MATRIX_ROUNDS, _SETTLED = 4, 0.3
# The finest pyramid level of the displacement fields, in each round of a deformable template.
_FIELD_ROUNDS = (2, 1)


@dataclass
class _Member:
    frame: Frame
    matrix: np.ndarray
    method: Method
    field: Tensor | None = None


@dataclass(frozen=True)
class TemplateBuilder:
    reader: FrameReader
    transform: str
    metric: str
    is_series: bool
    mask: Scan | None
    report: Callable[[float], None]

    def target(self, template: PyramidLevel, grid: VoxelGrid) -> Target:
        """Return `template` as a target. `grid` is its grid in the scans' coordinates."""
        scan = Scan._from_parts(template.values[0].reshape(grid.size), grid, Storage("float32"))
        return Target(template, self.reader.region(scan, self.mask), self.transform)

    def tracker(self, template: PyramidLevel, grid: VoxelGrid) -> Tracker:
        return Tracker(
            self.reader, self.target(template, grid), self.transform, self.metric, self.is_series
        )

    def build(self) -> tuple[Scan, Track]:
        """Return the template, and the rough match of each frame with it."""
        seed, members = self._seeded(self._sample())
        grid = self._grid([member.frame for member in members.values()])
        flat = self.reader.planes(grid).moving
        zeros = self.reader.anchor.values.new_zeros(1, 1, *flat.size, dtype=torch.float32)
        sample = list(members.values())
        mean, parts = self._centered_mean(PyramidLevel(zeros, None, flat), sample)
        for _ in range(_MATRIX_ROUNDS if len(sample) > 1 else 0):
            moved = self._refine_matrices(sample, mean, parts, grid)
            mean, parts = self._centered_mean(mean.guide, sample)
            if moved < _SETTLED or self.transform == "deformable":
                break
        if len(sample) > 1 and self.transform == "deformable":
            for number, level in enumerate(_FIELD_ROUNDS):
                self.report(0.2 + 0.3 * number / len(_FIELD_ROUNDS))
                self._refine_fields(sample, mean, parts, grid, level)
                mean, parts = _mean_of(mean.image(mean.correction()), sample)
        del parts
        track = Track.empty(len(self.reader), flat.ndim)
        for index, member in members.items():
            track[index] = Match(member.matrix, member.method)
        correction = None
        if len(members) < len(self.reader):
            correction = self._add_others(seed, members, mean, grid, track)
            track.rows["matrix"] = track.rows["matrix"] @ correction
        values = mean.in_frame_units(mean.image(mean.correction(correction)).values)
        return Scan._from_parts(values.reshape(grid.size), grid, Storage("float32")), track

    @functools.cached_property
    def _is_clean_series(self) -> bool:
        """Whether the frames have so little noise that a few of them make a precise mean."""
        if not self.is_series:
            return False
        frame = self.reader.read(len(self.reader) // 2)
        if isinstance(frame, Unusable):
            return False
        return Target(frame.level, None, "translation").signal > CLEAN_SCORE

    def _sample(self) -> dict[int, Frame]:
        """Read evenly spaced frames. An unusable frame is replaced by the nearest usable one."""
        fitting = _SAMPLE_VOXELS // math.prod(self.reader.anchor.size)
        most = _MAX_SAMPLE_OF_SERIES if self.is_series else _MAX_SAMPLE
        most = _MAX_SAMPLE_OF_CLEAN_SERIES if self._is_clean_series else most
        length, sample = len(self.reader), {}
        count = min(max(fitting, _MIN_SAMPLE), most, length)
        for part, middle in enumerate(evenly_spaced(length, count)):
            indices = range(part * length // count, (part + 1) * length // count)
            for index in sorted(indices, key=lambda index: abs(index - middle)):
                if isinstance(frame := self.reader.read(index), Frame):
                    sample[index] = frame
                    break
        if not sample:
            raise InputError("every frame is blank or corrupt, so there is nothing to align")
        return sample

    def _seeded(self, sample: dict[int, Frame]) -> tuple[int, dict[int, _Member]]:
        """Return the seed, and the members of the sample that match it, with their matrices."""
        best: dict[int, _Member] = {}
        seeds = _by_typicality(sample)
        for _ in range(_SEEDS):
            seed = seeds[0]
            members = {seed: _Member(sample[seed], np.eye(sample[seed].level.ndim + 1), "template")}
            tracker = self.tracker(sample[seed].level, sample[seed].grid)
            for side in _outward(seed, sample):
                tracker.follow(sample[seed], Match(members[seed].matrix))
                for batch in batches((index, sample[index]) for index in side):
                    for index, match in tracker.fit(batch, is_rough=True).items():
                        if isinstance(match, Match):
                            members[index] = _Member(sample[index], *match)
                    self.report(0.2 * max(len(best), len(members)) / len(sample))
            best = max(best, members, key=len)
            seeds = [index for index in seeds if index not in members]
            if len(seeds) <= len(best):
                break
        return next(iter(best)), dict(sorted(best.items()))

    def _grid(self, frames: Sequence[Frame]) -> VoxelGrid:
        """Return the grid with the largest field of view, moved to the frames' mean position."""

        def rank(frame: Frame) -> tuple[object, ...]:
            extent = np.float32(frame.level.spacing.prod() * math.prod(frame.level.size))
            return extent, math.prod(frame.grid.size), frame.grid.affine.tolist()

        grid = max(frames, key=rank).grid
        if grid.world == "pixels" or all(is_same_grid(grid, frame.grid) for frame in frames):
            return grid
        centers = torch.stack([frame.grid.normalized_to_world[:, -1] for frame in frames])
        affine = grid.affine.clone()
        affine[:, -1] += centers.mean(0) - grid.normalized_to_world[:, -1]
        return replace(grid, affine=affine)

    def _centered_mean(
        self, onto: PyramidLevel, sample: Sequence[_Member]
    ) -> tuple[Mean, list[Part]]:
        frames = [member.frame for member in sample]
        centers = np.array([frame.level.center for frame in frames])
        correction = centering([member.matrix for member in sample], centers)
        for member in sample:
            member.matrix = member.matrix @ correction
        return _mean_of(rough_mean(onto, frames, [member.matrix for member in sample]), sample)

    def _refine_matrices(
        self, sample: Sequence[_Member], mean: Mean, parts: Sequence[Part], grid: VoxelGrid
    ) -> float:
        """Fit each member to the mean of the others. Return the mean distance moved, in voxels."""
        # The final fit uses a mean that contains the frame itself, whose own noise then biases the
        # fit toward the current matrix. A short, noisy set therefore needs precise matrices now.
        moved, is_rough = 0.0, self._is_clean_series or len(self.reader) > 4 * len(sample)
        frames_by_place = ((i, x.frame) for i, x in enumerate(sample) if x.method == "template")
        for batch in batches(frames_by_place):
            target = self.target(stacked([mean.image(None, parts[i]) for i in batch]), grid)
            frames = ImagePyramid(stacked([sample[i].frame.level for i in batch]))
            matrices = np.array([sample[i].matrix for i in batch])
            matrices = target.approach(frames, matrices, is_near=True)[0]
            if self.transform != "deformable":
                matrices = target.finish(frames, matrices, is_rough)
            for i, matrix in zip(batch, matrices, strict=True):
                # Two frames would swap places if each moved all the way to the other.
                if len(sample) > 2 or i > 0:
                    moved += float(distances(matrix, sample[i].matrix, mean.guide))
                    sample[i].matrix = matrix
        return moved / len(sample)

    def _refine_fields(
        self,
        sample: Sequence[_Member],
        mean: Mean,
        parts: Sequence[Part],
        grid: VoxelGrid,
        level: int,
    ) -> None:
        correction, region = mean.correction(), self.target(mean.guide, grid).region
        for member, part in zip(sample, parts, strict=True):
            others = mean.image(correction, part)
            options = member.matrix, self.metric, level, member.field
            field = fit_field(others, region, member.frame.level, *options)
            # The other members move too, so a whole step would overshoot.
            earlier = torch.zeros_like(field) if member.field is None else member.field
            member.field = earlier.lerp(field, 1 - 1 / len(sample))

    def _add_others(
        self, seed: int, members: dict[int, _Member], mean: Mean, grid: VoxelGrid, track: Track
    ) -> np.ndarray:
        """Add the other frames to `mean` and `track`. Return the matrix that centers the mean."""
        tracker = self.tracker(mean.image(mean.correction()), grid)
        template, region = tracker.target.template, tracker.target.region
        centers = np.empty((len(self.reader), template.ndim))
        centers[list(members)] = [member.frame.level.center for member in members.values()]
        # In a series, the sample's members are fitted again, because now each fit can start from a
        # close neighbor.
        indices = [i for i in range(len(self.reader)) if self.is_series or i not in members]
        done = 0
        for side in _outward(seed, indices):
            tracker.follow(members[seed].frame, Match(members[seed].matrix))
            for batch in self.reader.batches(side):
                for index, match in tracker.fit(batch, is_rough=True).items():
                    track[index] = match
                    if not (isinstance(match, Match) and isinstance(frame := batch[index], Frame)):
                        continue
                    centers[index] = frame.level.center
                    if index not in members:
                        field = None
                        if self.transform == "deformable":
                            options = match.matrix, self.metric, _FIELD_ROUNDS[-1]
                            field = fit_field(template, region, frame.level, *options)
                        mean.add(frame, match.matrix, field)
                done += len(batch)
                self.report(0.5 + 0.5 * done / len(indices))
        return centering(list(track.rows["matrix"][track.is_matched]), centers[track.is_matched])


def _outward(seed: int, indices: Collection[int]) -> list[list[int]]:
    """Return the indices on each side of `seed`, with the nearest first.

    The longer side comes first, so that the tracker has learned the usual score before it starts
    the shorter side.
    """
    sides = [i for i in indices if i > seed], [i for i in indices if i < seed][::-1]
    return sorted(sides, key=len, reverse=True)


def _mean_of(guide: PyramidLevel, sample: Sequence[_Member]) -> tuple[Mean, list[Part]]:
    mean = Mean(guide)
    return mean, [mean.add(member.frame, member.matrix, member.field) for member in sample]


def _by_typicality(sample: dict[int, Frame]) -> list[int]:
    """Sort the frames' indices by their thumbnails' similarity to the others, highest first."""
    thumbnails = []
    for frame in sample.values():
        level = frame.level
        small = level.downsampled(float((level.spacing * level.size).max()) / 16)
        thumbnails.append(resized(local_contrast(small), [16] * level.ndim))
    vectors = torch.cat(thumbnails).flatten(1).cpu().double().numpy()
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, 0)
    return [list(sample)[i] for i in np.argsort(-similarity.sum(1), kind="stable")]
