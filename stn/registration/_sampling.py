"""Evaluating an alignment at every voxel of a grid, one slab at a time to limit memory use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.devices import is_apple
from stn._base.errors import InputError
from stn._base.memory import require_memory
from stn.functional._ops.fields import displace_op
from stn.geometry import FieldMapping
from stn.geometry._numerics import determinant
from stn.registration._grid import VoxelGrid, identity, is_affine
from stn.registration._scan import Scan
from stn.registration._steps import TransformStep, as_mapping, linear_part
from stn.registration._storage import Storage
from stn.registration._values import background

# The coordinates used for resampling need many times as much memory as the voxel values. A grid is
# therefore processed in slabs (ranges along its first axis) of about this many voxels. The
# coordinates of one slab fit in the CPU cache.
_SLAB_VOXELS = 2**19


def _slabs(grid: VoxelGrid) -> Iterator[tuple[int, int]]:
    rows = max(_SLAB_VOXELS // math.prod(grid.size[1:]), 1)
    return ((start, min(start + rows, grid.size[0])) for start in range(0, grid.size[0], rows))


def _map_voxels(
    grid: VoxelGrid, steps: Sequence[TransformStep], device: torch.device | None = None
) -> Tensor:
    """Return each voxel's world position after applying the transforms in `steps`.

    The result has the shape (*grid.size, ndim).
    """
    mapping = as_mapping([grid.normalized_to_world, *steps], device)
    like = mapping.coefficients.new_empty(0)
    axes = [(2 * torch.arange(side).to(like) + (1 - side)) / side for side in grid.size]
    points = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], dim=-1)
    return mapping.to_input(points[None])[0]


def _allocate(grid: VoxelGrid, *trailing_shape: int, like: Tensor) -> Tensor:
    needed = math.prod((*grid.size, *trailing_shape)) * like.element_size()
    require_memory(needed, f"a result of size {grid}", "use a fixed scan of lower resolution")
    return like.new_empty(*grid.size, *trailing_shape)


def check_fill(fill: float | None, scan: Scan) -> None:
    if not (fill is None or math.isfinite(fill) or scan._storage.dtype.startswith("float")):
        raise InputError(f"fill must be finite for a scan of {scan._storage.dtype}, got {fill}")


@torch.no_grad()
def resample(
    scan: Scan, steps: Sequence[TransformStep], grid: VoxelGrid, fill: float | None = None
) -> Scan:
    """Resample `scan` onto `grid`.

    `steps` is a sequence of transforms from the grid's world coordinates to those of the scan.

    As in ITK, edge values extend half a voxel beyond the outermost voxel centers. Positions further
    out get the value `fill`, which by default is the scan's background value.
    """
    storage, labels = scan._storage, scan._storage.labels
    source = scan.values.reshape(*scan.size, -1).movedim(-1, 0)[None]
    result = _allocate(grid, source.shape[1], like=source)
    is_rounded = not (labels or source.is_floating_point())
    if is_rounded:
        narrow = source.element_size() <= 2 or is_apple(source.device)
        source = source.to(torch.float32 if narrow else torch.float64)
    elif source.element_size() == 2 and source.is_floating_point():
        source = source.float()
    fills = background(scan.values, scan.ndim, storage) if fill is None else [fill]
    if storage.alpha and fill is not None:
        fills = [fill] * (source.shape[1] - 1) + [storage.white]
    outside = result.new_tensor([_nearest_storable(each, result.dtype, storage) for each in fills])
    to_pixels = VoxelGrid.of_pixels(scan.size).affine @ scan._grid.affine.inverse()
    steps = [*steps, to_pixels]
    is_plain = not (labels or storage.alpha) and _suits_displace(source, steps, grid)
    slabs = _displaced(source, steps, grid) if is_plain else _sampled(source, steps, grid, storage)
    for (start, stop), (values, inside) in zip(_slabs(grid), slabs, strict=True):
        values = (values.round_() if is_rounded else values)[0].movedim(0, -1)
        torch.where(inside, values.to(result.dtype), outside, out=result[start:stop])
    return Scan._from_parts(
        result[..., 0] if scan.values.dim() == scan.ndim else result, grid, scan._storage
    )


def _sampled(
    source: Tensor, steps: Sequence[TransformStep], grid: VoxelGrid, storage: Storage
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each slab's values (1, C, *size), and whether they are inside `source` (*size, 1).

    `steps` maps the grid's world coordinates to the pixels of `source`.
    """
    sample = _sampler(source, storage)
    ends = torch.tensor(source.shape[:1:-1], device=source.device) - 0.5
    for start, stop in _slabs(grid):
        points = _map_voxels(grid.rows(start, stop), steps, source.device).to(source.device)
        inside = ((points >= -0.5) & (points < ends)).all(-1, keepdim=True)
        if storage.labels:
            points = (points + 0.5).floor_()  # Round halves up, as ITK does.
        points = points.to(torch.float64 if source.dtype == torch.float64 else torch.float32)
        yield sample(points[None]), inside


def _suits_displace(source: Tensor, steps: Sequence[TransformStep], grid: VoxelGrid) -> bool:
    """Return whether `steps` is a field on `grid` and an affine matrix, as `register` finds them.

    `source` must also be one finite channel that the `displace` kernel accepts.
    """
    first, field, *rest = steps
    return (
        isinstance(field, FieldMapping)
        and field.resolution == grid.size
        and all(isinstance(step, Tensor) and is_affine(step) for step in (first, *rest))
        and linear_part([grid.normalized_to_world, first]).allclose(identity(grid.ndim), 0, 1e-9)
        and source.dtype == field.displacement.dtype == torch.float32
        and source.device == field.displacement.device
        and source.shape[1] == 1 < min(source.shape[2:])
        and source.numel() < 2**31
        and max(source.shape) <= 2**24
        and bool((source.sum() + field.displacement.sum()).isfinite())
    )


def _displaced(
    source: Tensor, steps: Sequence[TransformStep], grid: VoxelGrid
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the same as `_sampled`, several times as fast, if `_suits_displace` is true."""
    source, ndim = source.contiguous(), grid.ndim
    field = next(step for step in steps if isinstance(step, FieldMapping)).displacement
    to_voxels = field.new_tensor(grid.size[::-1]).view(ndim, *[1] * ndim) / 2
    # To find the points inside `source`, sample a tiny image of ones with the same field of view.
    ones, pixels = source.new_ones(1, 1, *[2] * ndim), VoxelGrid.of_pixels(source.shape[2:])
    to_ones = (
        VoxelGrid.of_pixels(ones.shape[2:]).affine @ pixels.resized([2] * ndim).affine.inverse()
    )
    for start, stop in _slabs(grid):
        slab = grid.rows(start, stop)
        to_source = linear_part([VoxelGrid.of_pixels(slab.size).affine.T, slab.affine, *steps])
        shifts = field[:, :, start:stop] * to_voxels
        values, inside = (
            displace_op(image, shifts, matrix[:-1].float().to(source.device), image is ones)
            for image, matrix in ((source, to_source), (ones, to_ones @ to_source))
        )
        yield values, inside[0, 0, ..., None] > 0


def _sampler(source: Tensor, storage: Storage) -> Callable[[Tensor], Tensor]:
    """Return a function that reads `source` (1, C, *size) at positions in pixels.

    Transparent and non-finite voxels are left out of the interpolation, so that they don't spread
    to their neighbors. A result is non-finite only if the nearest voxel is non-finite.
    """
    read = functools.partial(SF.grid_sample, padding_mode="border", coords="pixel")
    if storage.labels:
        return lambda points: read(source, points, "nearest")
    if not storage.alpha and source.sum().isfinite():
        return lambda points: read(source, points, "bilinear")
    weights = source.isfinite().to(source.dtype)
    weighted = source.nan_to_num(0, 0, 0)
    if storage.alpha:
        # Weight each color by its alpha. Keep the weights above 0, so that fully transparent
        # regions keep their color.
        weights[:, :-1] *= (weighted[:, -1:] / storage.white).clamp(min=1e-9)
    weighted *= weights

    def sample(points: Tensor) -> Tensor:
        nearest = read(source, points, "nearest")
        blended = read(weighted, points, "bilinear") / read(weights, points, "bilinear")
        return blended.where(nearest.isfinite(), nearest)

    return sample


def _nearest_storable(fill: float, dtype: torch.dtype, storage: Storage) -> float:
    """Return the value nearest to `fill` that a file with the given `storage` can represent.

    An integer file represents the values `integer * storage.slope + storage.offset`.
    """
    if storage.dtype.startswith("float"):
        return fill
    limits = torch.iinfo(getattr(torch, storage.dtype))
    stored = min(max(round((fill - storage.offset) / storage.slope), limits.min), limits.max)
    return stored * storage.slope + storage.offset if dtype.is_floating_point else stored


@torch.no_grad()
def displacements_of(steps: Sequence[TransformStep], grid: VoxelGrid) -> Tensor:
    """Return the vector by which the transforms in `steps` move each voxel of `grid`.

    The result has shape (*size, ndim), is in world units, and is on the CPU.
    """
    shifts = _allocate(grid, grid.ndim, like=torch.empty(0, dtype=torch.float32, device="cpu"))
    for start, stop in _slabs(grid):
        slab = grid.rows(start, stop)
        # Subtract the slab's center from both the mapped and the original positions, because small
        # numbers have smaller rounding errors.
        centered = torch.eye(grid.ndim + 1, dtype=torch.float64, device="cpu")
        centered[:-1, -1] = -slab.normalized_to_world[:-1, -1]
        shifts[start:stop] = _map_voxels(slab, [*steps, centered]).cpu() - _map_voxels(
            slab, [centered]
        )
    return shifts


@torch.no_grad()
def determinants(steps: Sequence[TransformStep], grid: VoxelGrid) -> Tensor:
    """Return the Jacobian determinant of the composed transforms `steps` at each voxel of `grid`.

    Derivatives are central differences inside the grid, and one-sided differences at its edges.
    """
    result = _allocate(grid, like=torch.empty(0, dtype=torch.float32, device="cpu"))
    # A finite difference needs two voxels, so an axis of length 1 is extended to length 2.
    padded = VoxelGrid(tuple(max(side, 2) for side in grid.size), grid.affine)
    to_index = grid.affine.inverse()
    for start, stop in _slabs(grid):
        low, high = max(start - 1, 0), min(stop + 1, padded.size[0])
        points = _map_voxels(padded.rows(low, high), [*steps, to_index]).movedim(-1, 0).contiguous()
        columns = torch.gradient(points, dim=list(range(1, grid.ndim + 1)))
        volume = determinant(torch.stack(columns).movedim((0, 1), (-2, -1)))
        result[start:stop] = volume[start - low : stop - low, *map(slice, grid.size[1:])]
    return result
