"""An alignment as the steps that a point takes, from the fixed world to the moving one.

A step is a square float64 matrix, or a `Mapping` that bends. Matrices that follow one another are
multiplied in float64 before any point meets them, so an origin far away costs no precision.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias, final

import torch
from torch import Tensor

from stn.geometry import FieldMapping, Mapping, MatrixMapping
from stn.registration._grid import Grid, identity

Step: TypeAlias = Tensor | Mapping


def as_mapping(
    steps: Sequence[Step], device: torch.device | None = None, dtype: torch.dtype = torch.float64
) -> Mapping:
    """One mapping for all of `steps`. It computes where its fields are, or else on `device`."""
    merged: list[Step] = []
    for step in steps:
        if isinstance(step, Tensor) and merged and isinstance(last := merged[-1], Tensor):
            merged[-1] = step @ last
        else:
            merged.append(step)
    fields = [step.coefficients for step in steps if isinstance(step, Mapping)]
    device = fields[0].device if fields else torch.device(device or "cpu")
    dtype = torch.float32 if fields or device.type == "mps" else dtype
    mappings = [
        step if isinstance(step, Mapping) else MatrixMapping(step[None, :-1].to(device, dtype))
        for step in merged
        if not (fields and _is_identity(step))
    ]
    # `then` goes in the order of images, which is the reverse of the order of points.
    return functools.reduce(lambda earlier, later: later.then(earlier), mappings)


def _is_identity(step: Step) -> bool:
    return isinstance(step, Tensor) and step.allclose(identity(len(step) - 1), 0, 1e-9)


def inverted(steps: Sequence[Step]) -> list[Step]:
    return [step.inverse() for step in reversed(steps)]


def linear_part(steps: Sequence[Step]) -> Tensor:
    """What remains when no field moves anything."""
    matrices = [step for step in steps if isinstance(step, Tensor)]
    return functools.reduce(lambda earlier, later: later @ earlier, matrices)


def mixed(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Vectors (..., ndim) under a matrix (ndim, ndim), as planes (ndim, ...).

    By sums, since a GPU may round a product of float32 matrices to 10 bits.
    """
    planes = vectors.new_zeros(len(matrix), *vectors.shape[:-1])
    for plane, row in zip(planes, matrix.tolist(), strict=True):
        for component, weight in zip(vectors.unbind(-1), row, strict=True):
            if weight:
                plane.add_(component, alpha=weight)
    return planes


def field_steps(shifts: Tensor, grid: Grid, bounded: bool = False) -> list[Step]:
    """x + shifts(x), for `shifts` (*size, ndim) in the world's units and axes."""
    to_world = grid.normalized_to_world
    to_normalized = to_world.inverse()
    field = FieldMapping(mixed(to_normalized[:-1, :-1], shifts)[None])
    return [to_normalized, _Bounded(field) if bounded else field, to_world]


def in_plane(steps: Sequence[Step], fixed_frame: Tensor, moving_frame: Tensor) -> list[Step]:
    """2D steps between two slices, as 3D ones. A frame takes (x, y, height) to a slice's world."""
    lifted = [_InPlane(step) if isinstance(step, Mapping) else raised(step) for step in steps]
    return [fixed_frame.inverse(), *lifted, moving_frame]


def raised(matrix: Tensor) -> Tensor:
    """A 2D matrix as the 3D one that leaves the height alone."""
    whole, kept = identity(3), torch.tensor([0, 1, 3], device="cpu")
    whole[kept[:, None], kept] = matrix
    return whole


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
    """A field as ITK reads it: beyond its grid it moves nothing."""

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
