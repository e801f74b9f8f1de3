"""Thin-plate splines: the smoothest mappings that move control points to given positions."""

from __future__ import annotations

from typing import Literal, final

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size, check_count, check_name, check_ndim
from stn._base.sizes import are_constant
from stn.geometry._numerics import as_factor, channels_to_end, constant, precise_matmul, unflatten
from stn.geometry.coordinates import pixel_centers
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform


@final
class ThinPlateSpline(Transform):
    """A thin-plate spline: the smoothest deformation that gives each control point its shift.

    For K control points the parameters have shape (N, K * ndim). They are the shift (x, y[, z]) of
    the first control point, then the shift of the second, and so on, in normalized units.

    Args:
        ndim: 2 for images, 3 for volumes.
        control: With `layout="grid"`, the number of control points along each axis, as one number
            or one per axis in tensor order (default 4). With `layout="edges"`, the number of points
            on each edge (default 10).
        layout: "grid" spaces the points evenly from corner to corner, and orders them row by row.
            "edges" puts points on the top and bottom edges only, as is usual for rectifying text.

    Raises:
        ValueError: If `layout` is unknown, or `control` is below 2 or does not suit the layout.

    Examples:
        >>> import torch
        >>> from stn.geometry import ThinPlateSpline
        >>> spline = ThinPlateSpline(control=3)
        >>> spline.control_points.shape
        torch.Size([9, 2])
        >>> spline(torch.zeros(1, 18)).sample(torch.rand(1, 3, 32, 32)).shape
        torch.Size([1, 3, 32, 32])
    """

    def __init__(
        self,
        ndim: int = 2,
        *,
        control: SizeLike | None = None,
        layout: Literal["grid", "edges"] = "grid",
    ) -> None:
        check_name("layout", layout, ("grid", "edges"))
        check_ndim(ndim)
        if layout == "grid":
            counts = as_size("control", 4 if control is None else control, ndim, minimum=2)
        elif control is None or isinstance(control, int):
            per_edge = check_count("control", 10 if control is None else control, minimum=2)
            counts = (*[2] * (ndim - 1), per_edge)
        else:
            raise ValueError(f"control must be one integer with layout='edges', got {control!r}")
        # The spline needs real values, even while a model is being built on the meta device.
        with torch.device("cpu"):
            spline = _Spline(counts)
        super().__init__(ndim, (spline.points.numel(),))
        self._spline = spline

    @property
    def control_points(self) -> Tensor:
        """The normalized positions (K, ndim) of the K control points in the output image."""
        return self._spline.points.float()

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> Mapping:
        """Return the spline mapping for a batch of control point shifts."""
        positions = constant(_Spline.control_points, self._spline, like=parameters)
        return _ThinPlateMapping(
            positions + unflatten(parameters, 1, (-1, self.ndim)), self._spline
        )


class _Spline:
    """The thin-plate linear system for one layout of control points, solved once in float64."""

    def __init__(self, counts: tuple[int, ...]) -> None:
        self.counts = counts
        self.points = pixel_centers(counts, True).flatten(0, -2)
        count, ndim = self.points.shape
        rows = _features(self.points, self.points)
        side_conditions = torch.cat([rows[:, count:].T, rows.new_zeros(ndim + 1, ndim + 1)], dim=1)
        self.solution = torch.cat([rows, side_conditions]).inverse()[:, :count].contiguous()

    def __eq__(self, other: object) -> bool:
        """Compare by layout, so that layers with the same layout share their cached constants.

        Sharing matters because some cached constants are never freed.
        """
        return isinstance(other, _Spline) and other.counts == self.counts

    def __hash__(self) -> int:
        return hash(self.counts)

    def control_points(self) -> Tensor:
        return self.points

    def weights(self) -> Tensor:
        """Return the matrix that converts K control point targets to the spline's coefficients.

        Its shape is (K + ndim + 1, K), with one row for each term that `_features` returns.
        """
        return self.solution

    def basis(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        """Return the weight (K, pixels) of each control point in each pixel's sampling position."""
        pixels = pixel_centers(size, align_corners).flatten(0, -2)
        # Process the pixels in chunks, because `_features` needs several times as much memory as
        # the result.
        chunks = [
            self.solution.T @ _features(part, self.points).T for part in pixels.split(1 << 16)
        ]
        return torch.cat(chunks, dim=1)


def _features(points: Tensor, centers: Tensor) -> Tensor:
    """Return the spline's basis functions at `points`, with shape (..., K + ndim + 1).

    The first K values are the radial functions about the K `centers`. The affine terms follow.
    """
    offsets = [points[..., axis, None] - centers[:, axis] for axis in range(centers.shape[1])]
    squared = sum((offset.square() for offset in offsets[1:]), offsets[0].square())
    squared = squared.clamp(min=1e-30)
    # The radial function that minimizes the bending energy is r^2 log(r^2) in 2D and r in 3D.
    radial = squared * squared.log() if len(offsets) == 2 else squared.sqrt()
    return torch.cat([radial, points, torch.ones_like(points[..., :1])], dim=-1)


class _ThinPlateMapping(Mapping):
    def __init__(self, targets: Tensor, spline: _Spline) -> None:
        super().__init__(targets, int(targets.shape[2]))
        self._spline = spline

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(4 * count for count in self._spline.counts)

    def map_points(self, points: Tensor) -> Tensor:
        centers = constant(_Spline.control_points, self._spline, like=points)
        # Interpolate the shifts instead of the absolute positions, so that rounding errors are
        # small when the shifts are small.
        shifts = self.coefficients - centers
        weights = precise_matmul(constant(_Spline.weights, self._spline, like=points), shifts)
        return points + precise_matmul(_features(points, centers), weights)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        if not are_constant(*size):
            return super()._grid(size, align_corners)
        # A single matrix product handles the whole batch, so the basis is read only once. A spline
        # reproduces the identity exactly, so no identity grid has to be added. The result is a
        # permuted view of the product, which avoids a copy.
        targets = as_factor(self.coefficients)
        basis = constant(_Spline.basis, self._spline, size, align_corners, like=targets)
        planes = (targets.transpose(1, 2).flatten(0, 1) @ basis).to(self.coefficients.dtype)
        return channels_to_end(planes.view(self.batch_size, self.ndim, *size))
