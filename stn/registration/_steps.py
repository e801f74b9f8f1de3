"""An alignment as a list of steps, which map points of the fixed scan to the moving scan.

The points are in world coordinates. A step is either a homogeneous float64 matrix or a nonlinear
`Mapping`. Consecutive matrices are multiplied in float64 before they are applied to points, so no
precision is lost if a scan lies far from the origin.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias, final

import torch
from torch import Tensor

from stn._base.devices import is_apple
from stn.geometry import FieldMapping, Mapping, MatrixMapping
from stn.registration._grid import VoxelGrid, identity, is_affine

TransformStep: TypeAlias = Tensor | Mapping


def as_mapping(
    steps: Sequence[TransformStep],
    device: torch.device | None = None,
    dtype: torch.dtype = torch.float64,
) -> Mapping:
    """Compose `steps` into one mapping.

    The mapping is on the device of the displacement fields in `steps`, or on `device` if there
    are no fields.
    """
    merged: list[TransformStep] = []
    for step in steps:
        if isinstance(step, Tensor) and merged and isinstance(last := merged[-1], Tensor):
            merged[-1] = step @ last
        else:
            merged.append(step)
    fields = [step.coefficients for step in steps if isinstance(step, Mapping)]
    device = fields[0].device if fields else torch.device(device or "cpu")
    dtype = torch.float32 if fields or is_apple(device) else dtype
    mappings = [
        step if isinstance(step, Mapping) else _matrix_mapping(step, device, dtype)
        for step in merged
        if not (fields and _is_identity(step))
    ]
    # `Mapping.then` chains mappings in the order in which they warp an image. Points pass through
    # them in the opposite order.
    return functools.reduce(lambda earlier, later: later.then(earlier), mappings)


def _matrix_mapping(matrix: Tensor, device: torch.device, dtype: torch.dtype) -> Mapping:
    rows = matrix[:-1] if is_affine(matrix) else matrix
    return MatrixMapping(rows[None].to(dtype).to(device))


def _is_identity(step: TransformStep) -> bool:
    return isinstance(step, Tensor) and step.allclose(identity(len(step) - 1), 0, 1e-9)


def inverted(steps: Sequence[TransformStep]) -> list[TransformStep]:
    return [step.inverse() for step in reversed(steps)]


def linear_part(steps: Sequence[TransformStep]) -> Tensor:
    """Return the product of the matrices in `steps`, ignoring the displacement fields."""
    matrices = [step for step in steps if isinstance(step, Tensor)]
    return functools.reduce(lambda earlier, later: later @ earlier, matrices)


def transform_vectors(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Multiply vectors (..., ndim) by a matrix (ndim, ndim), and return shape (ndim, ...).

    This uses weighted sums because a GPU may run a float32 matmul in TF32, with a 10-bit mantissa.
    """
    planes = vectors.new_zeros(len(matrix), *vectors.shape[:-1])
    for plane, row in zip(planes, matrix.tolist(), strict=True):
        for component, weight in zip(vectors.unbind(-1), row, strict=True):
            if weight:
                plane.add_(component, alpha=weight)
    return planes


def field_steps(shifts: Tensor, grid: VoxelGrid, bounded: bool = False) -> list[TransformStep]:
    """Return the steps that map x to x + shifts(x), for `shifts` (*size, ndim) in world units.

    If `bounded` is true, points outside the grid don't move, as in ITK.
    """
    to_world = grid.normalized_to_world
    to_normalized = to_world.inverse()
    field = FieldMapping(transform_vectors(to_normalized[:-1, :-1], shifts)[None])
    return [to_normalized, _Bounded(field) if bounded else field, to_world]


def steps_in_3d(
    steps: Sequence[TransformStep], fixed_frame: Tensor, moving_frame: Tensor
) -> list[TransformStep]:
    """Convert the steps of a 2D alignment of two slices to steps in 3D world coordinates.

    `fixed_frame` and `moving_frame` are matrices that map (x, y, distance along the slice's normal)
    to the world coordinates of that slice.
    """
    lifted = [_InPlane(step) if isinstance(step, Mapping) else embed_in_3d(step) for step in steps]
    return [fixed_frame.inverse(), *lifted, moving_frame]


def embed_in_3d(matrix: Tensor) -> Tensor:
    """Embed a 2D homogeneous matrix in a 3D one that leaves z unchanged."""
    result, kept = identity(3), torch.tensor([0, 1, 3], device="cpu")
    result[kept[:, None], kept] = matrix
    return result


@final
class _InPlane(Mapping):
    def __init__(self, flat: Mapping) -> None:
        super().__init__(flat.coefficients, 3)
        self.flat = flat

    @property
    def resolution(self) -> tuple[int, ...]:
        return (1, *self.flat.resolution)

    def map_points(self, points: Tensor) -> Tensor:
        return torch.cat([self.flat.to_input(points[..., :2]), points[..., 2:]], dim=-1)

    def inverse(self) -> Mapping:
        return _InPlane(self.flat.inverse())


@final
class _Bounded(Mapping):
    """A displacement field that leaves points outside its grid unchanged, as ITK does."""

    def __init__(self, field: FieldMapping) -> None:
        super().__init__(field.coefficients, field.ndim)
        self.field = field

    @property
    def resolution(self) -> tuple[int, ...]:
        return self.field.resolution

    def map_points(self, points: Tensor) -> Tensor:
        return torch.where(_is_inside(points), self.field.map_points(points), points)

    def inverse(self) -> Mapping:
        return _BoundedInverse(self)


@final
class _BoundedInverse(Mapping):
    def __init__(self, forward: _Bounded) -> None:
        super().__init__(forward.coefficients, forward.ndim)
        self.forward, self.backward = forward, forward.field.inverse()

    def map_points(self, points: Tensor) -> Tensor:
        found = self.backward.to_input(points)
        return torch.where(_is_inside(found) | _is_inside(points), found, points)

    def inverse(self) -> Mapping:
        return self.forward


def _is_inside(points: Tensor) -> Tensor:
    return points.abs().amax(-1, keepdim=True) <= 1
