"""Resampling every frame of a set with its alignment, in batches where that is possible."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import stn.functional as SF
from stn.registration._alignment import Alignment
from stn.registration._grid import is_affine
from stn.registration._sampling import _nearest_storable
from stn.registration._scan import Scan, as_scan, in_world_of
from stn.registration._sets.frames import Frames, same_grid
from stn.registration._sets.store import AlignmentStore
from stn.registration._values import background

# A batch has about this many values, so that it stays in the CPU's cache.
_BATCH_VALUES, _MAX_BATCH = 2**19, 64
# float32 holds the values of these dtypes exactly.
_NARROW_DTYPES = ("uint8", "int8", "uint16", "int16", "float32")


class AlignedFrames:
    """The frames of a set, resampled with their alignments when they are requested.

    Args:
        frames: The frames that were fitted, or another series on the same grid.
        store: Their alignments.
        fill: The value outside the frames. The default is their background.
        labels: Whether the frames are label maps.
        inverse: Whether the frames are on the template's grid, and are mapped back to the series.
    """

    def __init__(
        self,
        frames: Frames,
        store: AlignmentStore,
        fill: float | None = None,
        *,
        labels: bool = False,
        inverse: bool = False,
    ) -> None:
        self.frames, self._store, self._labels, self._inverse = frames, store, labels, inverse
        self._statuses = [record.status for record in store.records()]
        self._fills = [] if fill is None else [fill]
        scan = self.typical() if frames.is_series and fill is None else None
        if scan and not (scan._storage.labels or scan._storage.alpha):
            # Use one value for a whole series, because each frame's own would flicker with noise.
            channels = scan.values.reshape(*scan.size, -1).unbind(-1)
            self._fills = [background(each, scan.ndim, scan._storage)[0] for each in channels]

    def typical(self) -> Scan:
        """Return the first frame that was aligned, before it is resampled."""
        return (
            self._read(self._statuses.index("ok")) if "ok" in self._statuses else self.frames.first
        )

    def one(self, index: int) -> Scan:
        """Return one aligned frame."""
        return self._resampled([(self._read(index), self._alignment(index))])[0][1]

    def each(self) -> Iterator[Scan]:
        """Yield all aligned frames. Batches make this faster than `one`."""
        return (pair[1] if pair else self.one(at) for at, pair in enumerate(self.pairs()))

    def pairs(self) -> Iterator[tuple[Scan, Scan] | None]:
        """Yield each frame before and after it is resampled, or None if it is left out."""
        batch: list[tuple[Scan, Alignment]] = []
        for index in range(self.frames.count):
            item = None if self._is_left_out(index) else (self._read(index), self._alignment(index))
            if batch and not (item and self._joins(item, batch)):
                yield from self._resampled(batch)
                batch = []
            if item:
                batch.append(item)
            else:
                yield None
        if batch:
            yield from self._resampled(batch)

    def write(self, path: Path) -> None:
        """Write all aligned frames in the format of the input."""
        grid = self._store.moving if self._inverse else self._store.fixed
        assert grid is not None
        self.frames.write(path, (pair[1] if pair else None for pair in self.pairs()), grid)

    def _is_left_out(self, index: int) -> bool:
        # A separate file in the output would be taken as aligned. A series must keep its length.
        if self.frames.names and not self.frames.is_series:
            return self._statuses[index] != "ok"
        return self._statuses[index] == "corrupt" and self.frames.read_or_none(index) is None

    def _read(self, index: int) -> Scan:
        scan = as_scan("input", self.frames.read(index), self._labels)
        grid = self._store.fixed if self._inverse else self._store.moving
        if grid is None or grid is scan._grid:
            return scan
        return in_world_of(grid, scan, "the input", "the series that was aligned")

    def _alignment(self, index: int) -> Alignment:
        alignment = self._store.alignment(index)
        return alignment.inverse() if self._inverse else alignment

    def _joins(self, item: tuple[Scan, Alignment], batch: Sequence[tuple[Scan, Alignment]]) -> bool:
        scan, first = item[0], batch[0][0]
        if len(batch) >= min(_MAX_BATCH, _BATCH_VALUES // scan.values.numel()):
            return False
        is_alike = scan._storage == first._storage and scan.values.shape == first.values.shape
        return is_alike and same_grid(scan._grid, first._grid)

    def _resampled(self, batch: Sequence[tuple[Scan, Alignment]]) -> list[tuple[Scan, Scan]]:
        if self._fills and all(_can_be_batched(*item) for item in batch):
            return list(_resample_batch(batch, self._fills))
        fill = self._fills[0] if len(set(self._fills)) == 1 else None
        return [(scan, alignment.apply(scan, False, fill=fill)) for scan, alignment in batch]


def _can_be_batched(scan: Scan, alignment: Alignment) -> bool:
    """Return whether plain linear interpolation in float32 gives what `Alignment.apply` gives."""
    storage, values = scan._storage, scan.values
    if storage.labels or storage.alpha or storage.dtype not in _NARROW_DTYPES:
        return False
    is_finite = storage.dtype != "float32" or bool(values.float().sum().isfinite())
    return is_finite and alignment.is_linear and is_affine(alignment.matrix)


@torch.no_grad()
def _resample_batch(
    batch: Sequence[tuple[Scan, Alignment]], fills: list[float]
) -> Iterator[tuple[Scan, Scan]]:
    first, grid = batch[0][0], batch[0][1]._grid("fixed")
    dtype, storage = first.values.dtype, first._storage
    images = torch.stack([scan.values.reshape(*scan.size, -1).movedim(-1, 0) for scan, _ in batch])
    images = images.float().contiguous()
    matrices = torch.stack([alignment.matrix for _, alignment in batch])
    theta = first._grid.normalized_to_world.inverse() @ matrices @ grid.normalized_to_world
    theta = theta[:, :-1].float().to(images.device)
    # As in `Alignment.apply`, edge values extend half a voxel beyond the outermost voxel centers.
    values = SF.warp(images, theta, grid.size, padding_mode="border")
    inside = SF.warp(torch.ones_like(images[:1, :1]), theta, grid.size, mode="nearest")
    values = values if dtype.is_floating_point else values.round_()
    outside = values.new_tensor([_nearest_storable(fill, dtype, storage) for fill in fills])
    values = torch.where(inside > 0, values, outside.view(-1, *[1] * grid.ndim)).to(dtype)
    shape = (*grid.size, *first.values.shape[first.ndim :])
    for (scan, _), result in zip(batch, values, strict=True):
        yield scan, Scan._from_parts(result.movedim(0, -1).reshape(shape), grid, storage)
