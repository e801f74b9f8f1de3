"""Dense transforms, with a shift at every point of a map."""

from __future__ import annotations

from typing import final

from torch import Tensor

import stn.functional as SF
from stn._base.checks import SizeLike, as_size, check_count, check_ndim
from stn._base.sizes import largest, surely_equal
from stn.geometry._numerics import channels_to_end, constant, widen
from stn.geometry.coordinates import identity_theta, lattice, vector
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform


def resize(field: Tensor, size: tuple[int, ...], align_corners: bool = False) -> Tensor:
    """A field (N, C, *spatial) interpolated linearly at the pixel centers of another size."""
    ndim = len(size)
    if align_corners:
        # The field's own values stay at pixel centers, so only the output's positions change.
        grid = constant(lattice, size, True, like=field).expand(field.shape[0], *size, ndim)
        return SF.grid_sample(field, grid, padding_mode="border", align_corners=False)
    if surely_equal(field.shape[2:], size):
        return field
    theta = constant(identity_theta, ndim, like=widen(field[:0])).expand(field.shape[0], -1, -1)
    return SF.warp(field, theta, size, padding_mode="border")


def _pixels_per_unit(size: tuple[int, ...], like: Tensor) -> Tensor:
    """(ndim, 1, 1[, 1]): multiplies a field of normalized shifts into pixels."""
    return constant(vector, *[side / 2 for side in size[::-1]], like=like).view(
        -1, *[1] * len(size)
    )


def compose(field: Tensor, earlier: Tensor) -> Tensor:
    """The shifts of moving by `earlier`, and then by `field` from there. Both have one size."""
    offsets = channels_to_end(earlier)
    found = SF.grid_sample(field, offsets, padding_mode="border", coords="normalized_offset")
    return found.add_(earlier)


@final
class FieldMapping(Mapping):
    """A displacement field, interpolated linearly and held constant beyond its edges.

    Args:
        displacement: (N, ndim, *spatial), the shift along x, y[, z] at each pixel's center, in
            normalized units. Its size need not be the image's.
    """

    def __init__(self, displacement: Tensor) -> None:
        ndim = displacement.dim() - 2
        if ndim not in (2, 3) or displacement.shape[1] != ndim:
            raise ValueError(
                "displacement must have shape (N, 2, H, W) or (N, 3, D, H, W), "
                f"got {tuple(displacement.shape)}"
            )
        super().__init__(displacement, ndim)

    @property
    def displacement(self) -> Tensor:
        return self.coefficients

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(self.displacement.shape[2:])

    def map_points(self, points: Tensor) -> Tensor:
        grid = points[:, None] if self.ndim == 2 else points[:, None, None]
        shifts = SF.grid_sample(self.displacement, grid, padding_mode="border", align_corners=False)
        return points + shifts.flatten(2).transpose(1, 2)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        shifts = resize(self.displacement, size, align_corners)
        return constant(lattice, size, align_corners, like=shifts) + channels_to_end(shifts)

    def _has_shifts(self, size: tuple[int, ...], *, moved: bool) -> bool:
        return not moved or surely_equal(size, self.resolution)

    def _shifts(self, size: tuple[int, ...], earlier: Tensor | None) -> Tensor:
        if earlier is None:
            return resize(self.displacement, size)
        return compose(self.displacement, earlier.to(self.displacement))


@final
class Displacement(Transform):
    """Parameters: a map (ndim, *spatial) of shifts. Nothing keeps it smooth or invertible."""

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, channels=ndim)

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> FieldMapping:
        return FieldMapping(parameters)


@final
class Diffeomorphic(Transform):
    """Parameters: a map (ndim, *spatial) of velocities, followed for unit time.

    The flow of a smooth field never folds. It is integrated by scaling and squaring.

    Args:
        control: the size of the velocity map when it is predicted from a feature vector.
        steps: squarings; the flow is made of 2 ** steps small moves.
        resolution: the size at which to integrate. By default the map's own, but at least 32
            a side in 2D and 16 in 3D, since a coarser field can't hold its own flow.
    """

    def __init__(
        self,
        ndim: int = 2,
        *,
        control: SizeLike = 6,
        steps: int = 6,
        resolution: SizeLike | None = None,
    ) -> None:
        counts = as_size("control", control, check_ndim(ndim))
        super().__init__(ndim, (ndim, *counts), channels=ndim)
        self.steps = check_count("steps", steps)
        self.resolution = None if resolution is None else as_size("resolution", resolution, ndim)

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> FieldMapping:
        least = 32 if self.ndim == 2 else 16
        size = self.resolution or tuple(largest(side, least) for side in parameters.shape[2:])
        flow = resize(parameters / 2**self.steps, size)
        for _ in range(self.steps):
            flow = compose(flow, flow)
        return FieldMapping(flow)
