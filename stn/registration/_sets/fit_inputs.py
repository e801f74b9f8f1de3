"""Preparing the frames of a set for fitting, and finding those that can't be used."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._grid import VoxelGrid
from stn.registration._planes import SlicePlanes
from stn.registration._register import _check_pair, _solver_input, to_grayscale
from stn.registration._scan import Scan, in_one_world
from stn.registration._solve import InputImage
from stn.registration._solve.nuisance import without_spikes
from stn.registration._solve.pyramid import PyramidLevel

Status = Literal["ok", "blank", "corrupt", "failed"]

# A batch has at most this many frames and voxels. Larger batches would not fit in the CPU's cache.
_BATCH_FRAMES, _BATCH_VOXELS = 16, 2**19
# This many frames are examined to find what is typical of the set, such as padding that doesn't
# move.
_PROBES = 5


class Unusable(NamedTuple):
    """The reason why a frame gets no alignment."""

    status: Status
    reason: str


@dataclass(frozen=True, eq=False)
class Frame:
    """A frame without its hot pixels, in the optimizer's coordinates.

    Attributes:
        level: The values, with a mean of 0 and a standard deviation of 1. Its mask leaves out NaN
            and padding.
        grid: The grid of the scan. For a single slice with 3D coordinates, this grid is 3D and the
            grid of `level` is 2D.
        mean: The mean of the scan's intensities.
        deviation: Their standard deviation.
    """

    level: PyramidLevel
    grid: VoxelGrid
    mean: float
    deviation: float


def is_noise(level: PyramidLevel) -> bool:
    """Return whether neighboring voxels are no more alike than those of white noise."""
    count = float(level.valid.sum())
    values = (level.values - (level.values * level.valid).sum() / count) * level.valid
    lagged = sum((values * values.roll(1, axis)).sum() for axis in range(2, values.dim()))
    chance = 4 / math.sqrt(level.ndim * count)
    return bool(lagged / level.ndim < chance * values.square().sum())


def as_input(level: PyramidLevel) -> InputImage:
    mask = None if level.mask is None else level.mask[0, 0] > 0.5
    return InputImage(level.values[0, 0], level.grid.affine, mask)


def evenly_spaced(length: int, count: int) -> list[int]:
    """Split `range(length)` into up to `count` equal parts, and return their middle indices."""
    count = min(count, length)
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]


class FrameReader:
    """Reads the frames of a set, and prepares them in the coordinates of the scan `anchor`.

    If `anchor` is None, a frame of the most common kind becomes the anchor. Frames are of one kind
    if they have the same number of dimensions and the same kind of world coordinates.
    """

    def __init__(self, frames: Sequence[Scan], anchor: Scan | None = None) -> None:
        self._frames = frames
        probes = self._probes()
        if anchor is None and not probes:
            raise InputError("every frame is blank or corrupt, so there is nothing to align")
        self.anchor = _most_common(probes) if anchor is None else anchor
        _check_pair(self.anchor._grid, self.anchor._grid, 0)
        self._checked = self.anchor._grid
        size = _most_common(probes).size if probes else None
        aperture = _aperture(
            [to_grayscale(x).squeeze().nan_to_num() for x in probes if x.size == size]
        )
        self._aperture = None if aperture is None else aperture.to(self.anchor.values.device)

    def __len__(self) -> int:
        return len(self._frames)

    def _probes(self) -> list[Scan]:
        """Split the set into equal parts, and return each part's first readable, nonblank frame."""
        probes = []
        for part in range(_PROBES):
            for index in range(part * len(self) // _PROBES, (part + 1) * len(self) // _PROBES):
                try:
                    scan = self._frames[index]
                except InputError:
                    continue
                if not torch.equal(*scan.values.float().nan_to_num(0, 0, 0).aminmax()):
                    probes.append(scan)
                    break
        return probes

    @functools.cached_property
    def looks_like_noise(self) -> bool:
        """Whether the typical frame looks like white noise, as a fine speckle pattern does."""
        frames = [self.read(index) for index in evenly_spaced(len(self), _PROBES)]
        votes = [is_noise(frame.level) for frame in frames if isinstance(frame, Frame)]
        return 2 * sum(votes) >= len(votes)

    def planes(self, grid: VoxelGrid) -> SlicePlanes:
        return SlicePlanes(self.anchor._grid, grid)

    def _image(self, scan: Scan, mask: Scan | None = None) -> InputImage:
        grid, device = self.planes(scan._grid).moving, self.anchor.values.device
        return _solver_input("the frame" if mask is None else "template", scan, mask, grid, device)

    def region(self, scan: Scan, mask: Scan | None) -> Tensor | None:
        """Return `mask` on the grid of `scan`, with the shape of a level's values."""
        valid = None if mask is None else self._image(scan, mask).mask
        return None if valid is None else valid.float()[None, None]

    def prepare(self, scan: Scan) -> Frame | Unusable:
        image = self._image(scan)
        values, mask = _without_hot_pixels(image.values.contiguous()), image.mask
        if self._aperture is not None and self._aperture.shape == values.shape:
            mask = self._aperture if mask is None else mask & self._aperture
        valid = values if mask is None else values[mask]
        low, high = map(float, valid.aminmax()) if valid.numel() else (0, 0)
        if low == high:
            return Unusable("blank", "the frame has one value everywhere")
        # Scale first, because the squares of very large or small values don't fit in float32.
        if not high - low < torch.finfo(values.dtype).max:
            return Unusable("corrupt", "the frame's values are beyond the range of float32")
        values = (values - low).div_(high - low)
        offset = float((values if mask is None else values[mask]).mean())
        values -= offset
        valid = values.flatten() if mask is None else values[mask]
        spread = math.sqrt(float(valid @ valid) / len(valid))
        mean, deviation = low + offset * (high - low), spread * (high - low)
        values /= spread
        level = PyramidLevel(
            values[None, None],
            None if mask is None else mask.contiguous().to(values)[None, None],
            VoxelGrid(tuple(values.shape), image.affine),
        )
        return Frame(level, scan._grid, mean, deviation)

    def read(self, index: int) -> Frame | Unusable:
        try:
            scan = in_one_world(self.anchor, self._frames[index])[1]
            if (scan.size, scan._grid.world) != (self._checked.size, self._checked.world):
                _check_pair(self.anchor._grid, scan._grid, 0)
                self._checked = scan._grid
            return self.prepare(scan)
        except InputError as error:
            return Unusable("corrupt", str(error))

    def batches(self, indices: Iterable[int]) -> Iterator[dict[int, Frame | Unusable]]:
        return batches((index, self.read(index)) for index in indices)


def batches(
    frames: Iterable[tuple[int, Frame | Unusable]],
) -> Iterator[dict[int, Frame | Unusable]]:
    """Group consecutive frames into batches whose usable frames share one grid."""
    batch: dict[int, Frame | Unusable] = {}
    grid = None
    for index, frame in frames:
        if isinstance(frame, Frame):
            if batch and grid and not is_same_grid(grid, frame.level.grid):
                yield batch
                batch = {}
            grid = frame.level.grid
        batch[index] = frame
        voxels = math.prod(grid.size) if grid else 0
        if len(batch) == _BATCH_FRAMES or (len(batch) + 1) * voxels > _BATCH_VOXELS:
            yield batch
            batch = {}
    if batch:
        yield batch


def is_same_grid(first: VoxelGrid, second: VoxelGrid) -> bool:
    return first.size == second.size and torch.equal(first.affine, second.affine)


def stacked(levels: Sequence[PyramidLevel]) -> PyramidLevel:
    """Join images that share one grid into a level whose values have a batch axis."""
    is_masked = any(level.mask is not None for level in levels)
    mask = torch.cat([level.valid for level in levels]) if is_masked else None
    return PyramidLevel(torch.cat([level.values for level in levels]), mask, levels[0].grid)


def _without_hot_pixels(values: Tensor) -> Tensor:
    """Replace isolated extreme voxels, unless that would remove most of the image's content.

    In a very dim frame, the content consists of single photons, which look like hot pixels.
    """
    cleaned = without_spikes(values)
    if torch.equal(cleaned, values):
        return values
    low = cleaned.min()
    kept, had = torch.stack([(x - low).sign_().sum() for x in (cleaned, values)]).tolist()
    return cleaned if 2 * kept > had else values


def _most_common(scans: Sequence[Scan]) -> Scan:
    kinds = [(scan.ndim, scan._grid.world, 1 in scan.size) for scan in scans]
    return scans[kinds.index(collections.Counter(kinds).most_common(1)[0][0])]


def _aperture(images: Sequence[Tensor]) -> Tensor | None:
    """Return a mask that excludes the constant border that most of `images` share, or None.

    Such a border is padding, or the outside of an aperture. Its edge doesn't move with the subject,
    so it would bias the fit toward no motion. An empty background is not excluded, because its edge
    does move.
    """
    if len(images) < 2:
        return None
    arrays = [image.cpu().numpy() for image in images]
    insides = np.array([_inside_border(array) for array in arrays])
    common = insides.mean(0) > 0.5
    agrees = [np.count_nonzero(inside != common) < 0.01 * common.sum() for inside in insides]
    if common.all() or np.mean(agrees) <= 0.5:
        return None
    # If the region inside the border is thin or has no detail, only its outline can be aligned, so
    # the border must not be masked.
    array, core = arrays[agrees.index(True)], common.copy()
    for axis in range(core.ndim):
        core &= np.roll(core, 2, axis) & np.roll(core, -2, axis)
    if core.sum() < 0.3 * common.sum() or array[core].std() < 0.01 * np.ptp(array[common]):
        return None
    return torch.from_numpy(common)


def _inside_border(values: np.ndarray) -> np.ndarray:
    """Return a mask that is false on the image's constant border.

    The border's value is the most common value of the corners. A voxel is on the border if a
    straight line of that value leads from it to the image's edge, along any axis.
    """
    corners, counts = np.unique(values[np.ix_(*[[0, -1]] * values.ndim)], return_counts=True)
    differs, inside = values != corners[counts.argmax()], np.ones(values.shape, bool)
    for axis in range(values.ndim):
        inside &= np.logical_or.accumulate(differs, axis)
        inside &= np.flip(np.logical_or.accumulate(np.flip(differs, axis), axis), axis)
    return inside
