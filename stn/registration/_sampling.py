"""Evaluating an alignment at every voxel of a grid, one slab at a time to limit memory use."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.memory import require_memory
from stn.registration._files import Storage
from stn.registration._grid import VoxelGrid
from stn.registration._scan import Scan, channels_first
from stn.registration._steps import TransformStep, as_mapping

# Coordinates take many times the memory of the values. For slabs of this size, they fit in the
# CPU cache.
_SLAB_VOXELS = 2**19


def _slabs(grid: VoxelGrid) -> Iterator[tuple[int, int]]:
    rows = max(_SLAB_VOXELS // math.prod(grid.size[1:]), 1)
    return ((start, min(start + rows, grid.size[0])) for start in range(0, grid.size[0], rows))


def _map_voxels(
    grid: VoxelGrid, steps: Sequence[TransformStep], device: torch.device | None = None
) -> Tensor:
    """Apply `steps` to the world position of each voxel, and return points of (*size, ndim)."""
    mapping = as_mapping([grid.normalized_to_world, *steps], device)
    like = mapping.coefficients.new_empty(0)
    axes = [(2 * torch.arange(side).to(like) + (1 - side)) / side for side in grid.size]
    points = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], dim=-1)
    return mapping.to_input(points[None])[0]


def _allocate(grid: VoxelGrid, *trailing_shape: int, like: Tensor) -> Tensor:
    needed = math.prod((*grid.size, *trailing_shape)) * like.element_size()
    require_memory(needed, f"a result of size {grid}", "use a fixed scan of lower resolution")
    return like.new_empty(*grid.size, *trailing_shape)


@torch.no_grad()
def resample(
    scan: Scan, steps: Sequence[TransformStep], grid: VoxelGrid, fill: float = 0.0
) -> Scan:
    """Resample `scan` onto `grid`, where `steps` maps the grid's world to the scan's world.

    As in ITK, edge values extend half a voxel beyond the outermost voxel centers, and positions
    further out get `fill`.
    """
    source, labels = channels_first(scan), scan._storage.labels
    result = _allocate(grid, source.shape[1], like=source)
    is_rounded = not (labels or source.is_floating_point())
    if is_rounded:
        narrow = source.element_size() <= 2 or source.device.type == "mps"
        source = source.to(torch.float32 if narrow else torch.float64)
    elif source.element_size() == 2 and source.is_floating_point():
        source = source.float()
    outside = result.new_tensor(_nearest_storable(fill, result.dtype, scan._storage))
    to_pixels = VoxelGrid.of_pixels(scan.size).affine @ scan._grid.affine.inverse()
    ends = torch.tensor(scan.size[::-1], device=source.device) - 0.5
    for start, stop in _slabs(grid):
        points = _map_voxels(grid.rows(start, stop), [*steps, to_pixels], source.device)
        points = points.to(source.device)
        inside = ((points >= -0.5) & (points < ends)).all(-1, keepdim=True)
        if labels:
            points = (points + 0.5).floor_()  # Round halves up, as ITK does.
        points = points.to(torch.float64 if source.dtype == torch.float64 else torch.float32)
        mode = "nearest" if labels else "bilinear"
        values = SF.grid_sample(source, points[None], mode, "border", coords="pixel")
        values = (values.round_() if is_rounded else values)[0].movedim(0, -1)
        torch.where(inside, values.to(result.dtype), outside, out=result[start:stop])
    return Scan._from_parts(
        result[..., 0] if scan.values.dim() == scan.ndim else result, grid, scan._storage
    )


def _nearest_storable(fill: float, dtype: torch.dtype, storage: Storage) -> float:
    """Return the value nearest to `fill` that the scan's dtype and scaling can represent."""
    if storage.dtype.startswith("float"):
        return fill
    limits = torch.iinfo(getattr(torch, storage.dtype))
    stored = min(max(round((fill - storage.offset) / storage.slope), limits.min), limits.max)
    return stored * storage.slope + storage.offset if dtype.is_floating_point else stored


@torch.no_grad()
def displacements_of(steps: Sequence[TransformStep], grid: VoxelGrid) -> Tensor:
    """Return each voxel's displacement under `steps`: (*size, ndim) in world units, on the CPU."""
    shifts = _allocate(grid, grid.ndim, like=torch.empty(0, dtype=torch.float32, device="cpu"))
    for start, stop in _slabs(grid):
        slab = grid.rows(start, stop)
        # Subtract the slab's center from both positions, since small numbers keep more precision.
        centered = torch.eye(grid.ndim + 1, dtype=torch.float64, device="cpu")
        centered[:-1, -1] = -slab.normalized_to_world[:-1, -1]
        shifts[start:stop] = _map_voxels(slab, [*steps, centered]).cpu() - _map_voxels(
            slab, [centered]
        )
    return shifts


@torch.no_grad()
def determinants(steps: Sequence[TransformStep], grid: VoxelGrid) -> Tensor:
    """Return the Jacobian determinant of `steps` at each voxel of `grid`.

    Derivatives are central differences inside the grid, and one-sided differences at its edges.
    """
    result = _allocate(grid, like=torch.empty(0, dtype=torch.float32, device="cpu"))
    # A finite difference needs two voxels, so an axis of length 1 is extended to length 2.
    padded = VoxelGrid(tuple(max(side, 2) for side in grid.size), grid.affine)
    to_index = grid.affine.inverse()
    for start, stop in _slabs(grid):
        low, high = max(start - 1, 0), min(stop + 1, padded.size[0])
        points = _map_voxels(padded.rows(low, high), [*steps, to_index]).movedim(-1, 0).contiguous()
        a, b, *rest = torch.gradient(points, dim=list(range(1, grid.ndim + 1)))
        if rest:
            volume = (torch.linalg.cross(a, b, dim=0) * rest[0]).sum(0)
        else:
            volume = a[0] * b[1] - a[1] * b[0]
        result[start:stop] = volume[start - low : stop - low, *map(slice, grid.size[1:])]
    return result
