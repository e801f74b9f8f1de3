"""Dense transforms, which have a separate displacement at every pixel of a field."""

from __future__ import annotations

from typing import final

from torch import Tensor

from stn._base.checks import SizeLike, as_size, check_count, check_ndim
from stn._base.sizes import largest, surely_equal
from stn.geometry._numerics import at_least_float32, channels_to_end, constant
from stn.geometry._sampler import grid_sample, interpolate_at, warp
from stn.geometry.coordinates import identity_theta, pixel_centers, vector
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform


def resize(field: Tensor, size: tuple[int, ...], align_corners: bool = False) -> Tensor:
    """Resize a field (N, C, *spatial) to the spatial size `size` by linear interpolation."""
    ndim = len(size)
    if align_corners:
        # `align_corners` applies only to the output positions. The values of the field always lie
        # at its pixel centers, so the field is sampled with `align_corners=False`.
        grid = constant(pixel_centers, size, True, like=field).expand(field.shape[0], *size, ndim)
        return grid_sample(field, grid, padding_mode="border", align_corners=False)
    if surely_equal(field.shape[2:], size):
        return field
    theta = constant(identity_theta, ndim, like=at_least_float32(field[:0])).expand(
        field.shape[0], -1, -1
    )
    return warp(field, theta, size, padding_mode="border")


def _pixels_per_unit(size: tuple[int, ...], like: Tensor) -> Tensor:
    """Return the factors (ndim, 1, 1[, 1]) that convert normalized displacements to pixels."""
    return constant(vector, *[side / 2 for side in size[::-1]], like=like).view(
        -1, *[1] * len(size)
    )


def compose(field: Tensor, earlier: Tensor) -> Tensor:
    """Compose two displacement fields of the same size, in normalized units.

    The result at position x is `earlier(x) + field(x + earlier(x))`.
    """
    offsets = channels_to_end(earlier)
    found = grid_sample(field, offsets, padding_mode="border", coords="normalized_offset")
    return found.add_(earlier)


@final
class FieldMapping(Mapping):
    """A mapping defined by a dense displacement field.

    The output at position x is read from the input at position `x + displacement(x)`. The field is
    interpolated linearly. Beyond the field's edges, its edge values are repeated.

    Args:
        displacement: The shift along x, y[, z] at the center of each pixel of the field, in
            normalized units. The shape is (N, 1, L), (N, 2, H, W) or (N, 3, D, H, W). The field
            does not need to have the size of the image.

    Raises:
        ValueError: If `displacement` has another shape.

    Examples:
        >>> import torch
        >>> from stn.geometry import FieldMapping
        >>> mapping = FieldMapping(torch.full((1, 2, 8, 8), 0.25))
        >>> mapping.to_input(torch.tensor([[0.0, 0.5]])).tolist()
        [[0.25, 0.75]]
    """

    def __init__(self, displacement: Tensor) -> None:
        ndim = displacement.dim() - 2
        if ndim not in (1, 2, 3) or displacement.shape[1] != ndim:
            raise ValueError(
                "displacement must have shape (N, 1, L), (N, 2, H, W) or (N, 3, D, H, W), "
                f"got {tuple(displacement.shape)}"
            )
        super().__init__(displacement, ndim)

    @property
    def displacement(self) -> Tensor:
        """The displacement field (N, ndim, *spatial), in normalized units."""
        return self.coefficients

    @property
    def resolution(self) -> tuple[int, ...]:
        """The spatial size of the displacement field."""
        return tuple(self.displacement.shape[2:])

    def map_points(self, points: Tensor) -> Tensor:
        """Add the interpolated displacement to normalized output points (N, P, ndim)."""
        return points + interpolate_at(self.displacement, points)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        shifts = resize(self.displacement, size, align_corners)
        return constant(pixel_centers, size, align_corners, like=shifts) + channels_to_end(shifts)

    def _has_shifts(self, size: tuple[int, ...], *, after_shifts: bool) -> bool:
        return not after_shifts or surely_equal(size, self.resolution)

    def _shifts(self, size: tuple[int, ...], earlier: Tensor | None) -> Tensor:
        if earlier is None:
            return resize(self.displacement, size)
        return compose(self.displacement, earlier.to(self.displacement))


@final
class Displacement(Transform):
    """A dense transform whose parameters are the displacement field itself.

    The parameters, of shape (N, ndim, *spatial), are the shifts along x, y[, z] in normalized
    units. The field may have any size, and is not constrained to be smooth or invertible.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.geometry import Displacement
        >>> Displacement()(torch.zeros(4, 2, 16, 16))
        FieldMapping(batch_size=4, ndim=2)
    """

    def __init__(self, ndim: int = 2) -> None:
        super().__init__(ndim, channels=ndim)

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> FieldMapping:
        """Return the mapping whose displacement field is `parameters`."""
        return FieldMapping(parameters)


@final
class Diffeomorphic(Transform):
    """A dense transform that integrates a stationary velocity field over one unit of time.

    The parameters, of shape (N, ndim, *spatial), are the velocities along x, y[, z] in normalized
    units. They are integrated by scaling and squaring. If the velocity field is smooth, the
    resulting mapping does not fold over itself.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes.
        control: The spatial size of the velocity field, used only if a layer predicts the field
            from a feature vector. Give one number, or one per axis in the order (D, H, W).
        steps: The number of squaring steps. The result is composed of `2 ** steps` small moves.
        resolution: The spatial size at which to integrate. The default is the size of the velocity
            field, raised to at least 128 in 1D, 32 per side in 2D and 16 per side in 3D. A grid
            below these minimums is too coarse to represent the integrated displacement.

    Examples:
        >>> import torch
        >>> from stn.geometry import Diffeomorphic
        >>> velocity = torch.full((1, 2, 6, 6), 0.1)
        >>> Diffeomorphic()(velocity).displacement.shape
        torch.Size([1, 2, 32, 32])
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
        """Integrate the velocity field `parameters`, and return the resulting mapping."""
        min_side = {1: 128, 2: 32, 3: 16}[self.ndim]
        size = self.resolution or tuple(largest(side, min_side) for side in parameters.shape[2:])
        flow = resize(parameters / 2**self.steps, size)
        for _ in range(self.steps):
            flow = compose(flow, flow)
        return FieldMapping(flow)
