"""Following every voxel of a grid through an alignment's steps, a slab at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.memory import require_memory
from stn.registration._files import Storage
from stn.registration._grid import Grid
from stn.registration._scan import Scan, channels_first
from stn.registration._steps import Step, as_mapping

_SLAB_VOXELS = 2**19  # coordinates take many times the room of values, and stay in the cache so


def _slabs(grid: Grid) -> Iterator[tuple[int, int]]:
    rows = max(_SLAB_VOXELS // math.prod(grid.size[1:]), 1)
    return ((start, min(start + rows, grid.size[0])) for start in range(0, grid.size[0], rows))


def _followed(grid: Grid, steps: Sequence[Step], device: torch.device | None = None) -> Tensor:
    """Where `steps` take each voxel of `grid`: (*size, ndim)."""
    mapping = as_mapping([grid.normalized_to_world, *steps], device)
    corner = mapping.coefficients.new_empty(0)
    axes = [(2 * torch.arange(side).to(corner) + (1 - side)) / side for side in grid.size]
    points = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], dim=-1)
    return mapping.to_input(points[None])[0]


def _room_for(grid: Grid, *more: int, like: Tensor) -> Tensor:
    needed = math.prod((*grid.size, *more)) * like.element_size()
    require_memory(needed, f"a result of {grid}", "use a coarser fixed scan")
    return like.new_empty(*grid.size, *more)


@torch.no_grad()
def resampled(scan: Scan, steps: Sequence[Step], grid: Grid, fill: float = 0.0) -> Scan:
    """`scan` on `grid`. As in ITK, its edge holds for half a voxel, and then `fill` follows."""
    source, labels = channels_first(scan), scan._storage.labels
    result = _room_for(grid, source.shape[1], like=source)
    is_rounded = not (labels or source.is_floating_point())
    if is_rounded:
        narrow = source.element_size() <= 2 or source.device.type == "mps"
        source = source.to(torch.float32 if narrow else torch.float64)
    elif source.element_size() == 2 and source.is_floating_point():
        source = source.float()
    outside = result.new_tensor(_storable(fill, result.dtype, scan._storage))
    to_pixels = Grid.of_pixels(scan.size).affine @ scan._grid.affine.inverse()
    ends = torch.tensor(scan.size[::-1], device=source.device) - 0.5
    for start, stop in _slabs(grid):
        points = _followed(grid.rows(start, stop), [*steps, to_pixels], source.device)
        points = points.to(source.device)
        inside = ((points >= -0.5) & (points < ends)).all(-1, keepdim=True)
        if labels:
            points = (points + 0.5).floor_()  # ITK rounds halves up
        points = points.to(torch.float64 if source.dtype == torch.float64 else torch.float32)
        mode = "nearest" if labels else "bilinear"
        values = SF.grid_sample(source, points[None], mode, "border", coords="pixel")
        values = (values.round_() if is_rounded else values)[0].movedim(0, -1)
        torch.where(inside, values.to(result.dtype), outside, out=result[start:stop])
    return Scan._of(
        result[..., 0] if scan.values.dim() == scan.ndim else result, grid, scan._storage
    )


def _storable(fill: float, dtype: torch.dtype, storage: Storage) -> float:
    """The value nearest to `fill` that the scan's type and scaling can hold."""
    if storage.dtype.startswith("float"):
        return fill
    limits = torch.iinfo(getattr(torch, storage.dtype))
    stored = min(max(round((fill - storage.offset) / storage.slope), limits.min), limits.max)
    return stored * storage.slope + storage.offset if dtype.is_floating_point else stored


@torch.no_grad()
def shifts_of(steps: Sequence[Step], grid: Grid) -> Tensor:
    """How far `steps` move each voxel of `grid`, in the world: (*size, ndim), on the CPU."""
    shifts = _room_for(grid, grid.ndim, like=torch.empty(0, dtype=torch.float32, device="cpu"))
    for start, stop in _slabs(grid):
        slab = grid.rows(start, stop)
        # Both are measured from the slab's center, which keeps the numbers small.
        centered = torch.eye(grid.ndim + 1, dtype=torch.float64, device="cpu")
        centered[:-1, -1] = -slab.normalized_to_world[:-1, -1]
        shifts[start:stop] = _followed(slab, [*steps, centered]).cpu() - _followed(slab, [centered])
    return shifts


@torch.no_grad()
def determinants(steps: Sequence[Step], grid: Grid) -> Tensor:
    """Of the Jacobian at each voxel, by central differences, and one-sided ones at the edges."""
    result = _room_for(grid, like=torch.empty(0, dtype=torch.float32, device="cpu"))
    # A second voxel along any axis of one gives that axis a slope too.
    thick = Grid(tuple(max(side, 2) for side in grid.size), grid.affine)
    to_index = grid.affine.inverse()
    for start, stop in _slabs(grid):
        low, high = max(start - 1, 0), min(stop + 1, thick.size[0])
        points = _followed(thick.rows(low, high), [*steps, to_index]).movedim(-1, 0).contiguous()
        a, b, *rest = torch.gradient(points, dim=list(range(1, grid.ndim + 1)))
        if rest:
            volume = (torch.linalg.cross(a, b, dim=0) * rest[0]).sum(0)
        else:
            volume = a[0] * b[1] - a[1] * b[0]
        result[start:stop] = volume[start - low : stop - low, *map(slice, grid.size[1:])]
    return result
