"""Thin-plate splines: the smoothest mapping that moves a few control points as asked."""

from __future__ import annotations

from typing import Literal, final

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size, check_count, check_name, check_ndim
from stn._base.sizes import are_fixed
from stn.geometry._numerics import as_factor, channels_to_end, constant, product, unflatten
from stn.geometry.coordinates import lattice
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform


@final
class ThinPlateSpline(Transform):
    """Parameters: each control point's shift, (x, y[, z]) after one another.

    Args:
        control: control points per axis. With `layout="edges"`, points per edge.
        layout: "grid" spreads the points evenly from corner to corner, row by row. "edges" puts
            them on the top and bottom edges only, as text rectifiers do.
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
            along = check_count("control", 10 if control is None else control, minimum=2)
            counts = (*[2] * (ndim - 1), along)
        else:
            raise ValueError(f"control must be one integer with layout='edges', got {control!r}")
        with torch.device("cpu"):  # also while a model is built on the meta device
            spline = _Spline(counts)
        super().__init__(ndim, (spline.points.numel(),))
        self._spline = spline

    @property
    def control_points(self) -> Tensor:
        """(K, ndim): the control points' positions in the output."""
        return self._spline.points.float()

    def mapping(self, parameters: Tensor, aspect: tuple[float, ...]) -> Mapping:
        rest = constant(_Spline.control_points, self._spline, like=parameters)
        return _ThinPlateMapping(rest + unflatten(parameters, 1, (-1, self.ndim)), self._spline)


class _Spline:
    """The linear system of one layout of control points, solved once and in float64."""

    def __init__(self, counts: tuple[int, ...]) -> None:
        self.counts = counts
        self.points = lattice(counts, True).flatten(0, -2)
        count, ndim = self.points.shape
        rows = _features(self.points, self.points)
        side_conditions = torch.cat([rows[:, count:].T, rows.new_zeros(ndim + 1, ndim + 1)], dim=1)
        self.solution = torch.cat([rows, side_conditions]).inverse()[:, :count].contiguous()

    def __eq__(self, other: object) -> bool:
        """Layers of one layout share their constants, some of which are never freed."""
        return isinstance(other, _Spline) and other.counts == self.counts

    def __hash__(self) -> int:
        return hash(self.counts)

    def control_points(self) -> Tensor:
        return self.points

    def weights(self) -> Tensor:
        """(K + ndim + 1, K): from the control points' targets to the features' weights."""
        return self.solution

    def basis(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        """(K, pixels): each control point's share in each pixel's position."""
        pixels = lattice(size, align_corners).flatten(0, -2)
        # In pieces, as the features take several times the memory of the result.
        pieces = [
            self.solution.T @ _features(part, self.points).T for part in pixels.split(1 << 16)
        ]
        return torch.cat(pieces, dim=1)


def _features(points: Tensor, centers: Tensor) -> Tensor:
    """(..., K + ndim + 1): the radial function about each center, then the affine terms."""
    offsets = [points[..., axis, None] - centers[:, axis] for axis in range(centers.shape[1])]
    squared = sum((offset.square() for offset in offsets[1:]), offsets[0].square())
    squared = squared.clamp(min=1e-30)
    # The functions of least bending energy in each dimension.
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
        # Splining only the shifts keeps rounding errors in proportion to them.
        shifts = self.coefficients - centers
        weights = product(constant(_Spline.weights, self._spline, like=points), shifts)
        return points + product(_features(points, centers), weights)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        if not are_fixed(*size):
            return super()._grid(size, align_corners)
        # One product for the whole batch, which reads the basis once. The spline reproduces
        # the identity, so there is no base grid to add. The planes are returned as a view.
        targets = as_factor(self.coefficients)
        basis = constant(_Spline.basis, self._spline, size, align_corners, like=targets)
        planes = (targets.transpose(1, 2).flatten(0, 1) @ basis).to(self.coefficients.dtype)
        return channels_to_end(planes.view(self.batch_size, self.ndim, *size))
