"""Thin-plate splines: the smoothest mappings that move control points to given positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, final

import torch
from torch import Tensor

from stn._base import devices
from stn._base.checks import SizeLike, as_size, check_count, check_name, check_ndim, check_number
from stn._base.sizes import are_constant
from stn.functional._ops.operator import is_plain_eager
from stn.geometry._landmarks import as_points, check_determines_spline, holds_points
from stn.geometry._numerics import (
    as_factor,
    channels_to_end,
    constant,
    precise_matmul,
    unflatten,
)
from stn.geometry.coordinates import pixel_centers, vector
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform

Points: TypeAlias = Tensor | Sequence[Sequence[float]]

# `_features` needs several times as much memory as its result. So it is called on chunks of points,
# and each chunk has at most about this many points.
_CHUNK_POINTS = 1 << 16
# Control points that are close together get large spline weights that nearly cancel. If a weight
# exceeds this value, float32 would give position errors above about 1e-5, so float64 is used.
_MAX_FLOAT32_WEIGHT = 1e3


@final
class ThinPlateSpline(Transform):
    """A thin-plate spline: the smoothest deformation that gives each control point its shift.

    For K control points, the parameters have shape (N, K * ndim). They are the shift (x, y[, z]) of
    the first control point, then the shift of the second, and so on, in normalized units. A shift
    leads from the point's position in the output to its position in the input. In 1D, the spline is
    the natural cubic spline.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes. The default is 2, or the number of
            coordinates if `control` holds points.
        control: With `layout="grid"`, the number of control points along each axis (default 4).
            Give one number, or one per axis in the order (H, W) or (D, H, W). With
            `layout="edges"`, the number of points on each edge (default 10). You can instead pass
            your own control points, as a tensor, array or nested list (K, ndim) of normalized
            output positions. These positions are not trained.
        layout: "grid" spaces the points evenly from corner to corner, and orders them row by row.
            "edges" puts points on the top and bottom edges only, as is usual for rectifying text.

    Raises:
        ValueError: If `layout` is unknown, or `control` is below 2 or does not suit the layout.
            Also if your own points repeat, or all lie on one line (one plane in 3D).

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
        ndim: int | None = None,
        *,
        control: SizeLike | Points | None = None,
        layout: Literal["grid", "edges"] = "grid",
    ) -> None:
        check_name("layout", layout, ("grid", "edges"))
        # Build the spline on the CPU. It needs actual tensor data, even if the model is being built
        # on the meta device.
        with torch.device("cpu"):
            if holds_points(control):
                spline = _spline_from_points(control, ndim, layout)
            else:
                spline = _spline_from_counts(control, 2 if ndim is None else ndim, layout)
        super().__init__(spline.points.shape[1], (spline.points.numel(),))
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

    @staticmethod
    def fit(
        output_points: Points,
        input_points: Points,
        *,
        smoothing: float = 0.0,
        aspect: Sequence[float] | None = None,
    ) -> Mapping:
        """Return the smoothest mapping that moves landmarks of the input to given output positions.

        The result is differentiable with respect to both sets of points.

        Args:
            output_points: Where the landmarks should appear in the output, in normalized
                coordinates. The shape is (P, ndim), or (N, P, ndim) for one spline per sample.
            input_points: Where the same landmarks are in the input, of shape (P, ndim) or
                (N, P, ndim). A batch size of 1 is broadcast.
            smoothing: 0 matches the landmarks exactly. Larger values tolerate noisy landmarks, and
                approach the least-squares affine mapping. The value has the same meaning as in
                SciPy's `RBFInterpolator`, with coordinates scaled so that the output's longest side
                has a length of 2.
            aspect: The lengths of the output along x, y[, z], in any unit, such as (width, height)
                in pixels. Give it for a non-square output, so that bending costs the same in every
                direction.

        Returns:
            A mapping whose `to_input` takes `output_points` to `input_points`.

        Raises:
            ValueError: If the shapes do not match, or a point is not finite. Also if the output
                points lie on one line (one plane in 3D), or repeat while `smoothing` is 0.

        Examples:
            >>> import torch
            >>> from stn.geometry import ThinPlateSpline
            >>> template = torch.tensor([[-0.5, -0.5], [0.5, -0.5], [0.0, 0.0], [0.0, 0.5]])
            >>> found = template + 0.1 * torch.randn(8, 4, 2)
            >>> mapping = ThinPlateSpline.fit(template, found)
            >>> torch.allclose(mapping.to_input(template[None]), found, atol=1e-5)
            True
        """
        centers = as_points("output_points", output_points, (2, 3))
        targets = as_points("input_points", input_points, (2, 3))
        shapes = tuple(centers.shape), tuple(targets.shape)
        centers, targets = (t if t.dim() == 3 else t[None] for t in (centers, targets))
        counts = centers.shape[0], targets.shape[0]
        if shapes[0][-2:] != shapes[1][-2:] or not (counts[0] == counts[1] or 1 in counts):
            raise ValueError(
                "output_points and input_points must have the same shape, except that either may "
                f"have a batch size of 1, got {shapes[0]} and {shapes[1]}"
            )
        ndim = centers.shape[2]
        aspect = (1.0,) * ndim if aspect is None else tuple(aspect)
        if len(aspect) != ndim or not all(length > 0 for length in aspect):
            raise ValueError(f"aspect must be {ndim} positive lengths, got {aspect}")
        scale = tuple(float(length / max(aspect)) for length in aspect)
        is_exact = check_number("smoothing", smoothing) == 0
        check_determines_spline("output_points", centers, must_differ=is_exact)
        device = centers.device if targets.is_cpu else targets.device
        pairs = torch.broadcast_tensors(centers.to(device), targets.to(device))
        return _FittedMapping(torch.stack(pairs, dim=1), scale, float(smoothing))


def _spline_from_points(control: Any, ndim: int | None, layout: str) -> _Spline:
    if layout != "grid":
        raise ValueError(f"layout={layout!r} can't be combined with control points of your own")
    points = as_points("control", control, (2,)).detach().cpu().double().clone()
    count, width = points.shape
    if ndim not in (None, width):
        raise ValueError(f"control must have shape (P, {ndim}), got {(count, width)}")
    check_determines_spline("control", points[None])
    return _Spline(points, _counts_like(count, width), str(points.tolist()))


def _spline_from_counts(control: Any, ndim: int, layout: str) -> _Spline:
    check_ndim(ndim)
    if layout == "grid":
        counts = as_size("control", 4 if control is None else control, ndim, minimum=2)
    elif control is None or isinstance(control, int):
        per_edge = check_count("control", 10 if control is None else control, minimum=2)
        counts = (*[2] * (ndim - 1), per_edge)
    else:
        raise ValueError(f"control must be one integer with layout='edges', got {control!r}")
    return _Spline(pixel_centers(counts, True).flatten(0, -2), counts, str(counts))


def _counts_like(count: int, ndim: int) -> tuple[int, ...]:
    """Return the number of points per axis of a regular grid with about `count` points in total."""
    return (math.ceil(count ** (1 / ndim)),) * ndim


def _system(points: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the matrix of the spline's linear system for the control points (..., K, ndim).

    The matrix has shape (..., K + ndim + 1, K + ndim + 1). Multiplying it by a spline's weights
    gives the spline's values at the K points, followed by ndim + 1 zeros.
    """
    count, ndim = points.shape[-2:]
    rows = _features(points, points)
    if smoothing:
        # `smoothing` is defined for the usual radial functions: r^3 in 1D, r^2 log(r) in 2D and -r
        # in 3D. The radial functions in `_features` are `factor` times the usual ones, so multiply
        # `smoothing` by `factor` too.
        factor = {1: 1, 2: 2, 3: -1}[ndim]
        rows = rows + factor * smoothing * constant(torch.eye, count, count + ndim + 1, like=rows)
    side_conditions = torch.nn.functional.pad(rows[..., count:].mT, (0, ndim + 1))
    return torch.cat([rows, side_conditions], dim=-2)


class _Spline:
    """The thin-plate linear system for one set of control points, solved once in float64.

    Args:
        points: The control points, of shape (K, ndim).
        counts: The approximate number of points along each axis.
        key: A string that identifies this set of points, for equality and hashing.
    """

    def __init__(self, points: Tensor, counts: tuple[int, ...], key: str) -> None:
        self.points, self.counts, self.key = points, counts, key
        self.solution = _system(points).inverse()[:, : len(points)].contiguous()
        largest = self.solution.abs().max()
        self.needs_float64 = is_plain_eager(largest) and bool(largest > _MAX_FLOAT32_WEIGHT)

    def __eq__(self, other: object) -> bool:
        """Compare by `key`, so that splines with the same control points share cached tensors.

        The function `constant` uses the spline in its cache key. It never frees some of its cached
        tensors, so sharing them saves memory.
        """
        return isinstance(other, _Spline) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def control_points(self) -> Tensor:
        return self.points

    def weights(self) -> Tensor:
        """Return the matrix that converts the K control points' target positions to spline weights.

        Its shape is (K + ndim + 1, K), with one row for each term that `_features` returns.
        """
        return self.solution

    def basis(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        """Return the weight of each of the K control points at each pixel, with shape (K, pixels).

        A pixel's sampling position is the weighted sum of the control points' target positions.
        """
        pixels = pixel_centers(size, align_corners).flatten(0, -2)
        chunks = [
            self.solution.T @ _features(part, self.points).T for part in pixels.split(_CHUNK_POINTS)
        ]
        return torch.cat(chunks, dim=1)


def _features(points: Tensor, centers: Tensor) -> Tensor:
    """Return the spline's basis functions at `points`, with shape (..., K + ndim + 1).

    The first K values are the radial functions about the K `centers`. The affine terms follow.
    """
    ndim = int(centers.shape[-1])
    offsets = [points[..., axis, None] - centers[..., None, :, axis] for axis in range(ndim)]
    squared = sum((offset.square() for offset in offsets[1:]), offsets[0].square())
    squared = squared.clamp(min=1e-30)
    # The radial function that minimizes the bending energy is r^3 in 1D, r^2 log(r^2) in 2D and r
    # in 3D.
    radial = squared * squared.log() if ndim == 2 else squared ** (1.5 if ndim == 1 else 0.5)
    return torch.cat([radial, points, torch.ones_like(points[..., :1])], dim=-1)


class _ThinPlateMapping(Mapping):
    _shared = ("_spline",)

    def __init__(self, targets: Tensor, spline: _Spline) -> None:
        super().__init__(targets, int(targets.shape[2]))
        self._spline = spline

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(4 * count for count in self._spline.counts)

    def map_points(self, points: Tensor) -> Tensor:
        if not self._spline.needs_float64:
            return self._map(points, self.coefficients)
        mapped = self._map(_in_float64(points), _in_float64(self.coefficients))
        return mapped.to(points.dtype).to(points.device)

    def _map(self, points: Tensor, targets: Tensor) -> Tensor:
        centers = constant(_Spline.control_points, self._spline, like=points)
        # Interpolate the shifts instead of the absolute positions, so that rounding errors are
        # small when the shifts are small.
        shifts = targets - centers
        weights = precise_matmul(constant(_Spline.weights, self._spline, like=points), shifts)
        return points + precise_matmul(_features(points, centers), weights)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        if not are_constant(*size):
            return super()._grid(size, align_corners)
        # Each pixel's position is a weighted sum of the control points' target positions, and
        # `basis` holds the weights. Compute the whole batch in one matrix product, so that `basis`
        # is read only once. Multiplying by positions instead of shifts saves adding an identity
        # grid. To avoid a copy, return a permuted view of the product.
        targets = as_factor(self.coefficients)
        basis = constant(_Spline.basis, self._spline, size, align_corners, like=targets)
        planes = (targets.transpose(1, 2).flatten(0, 1) @ basis).to(self.coefficients.dtype)
        return channels_to_end(planes.view(self.batch_size, self.ndim, *size))


class _FittedMapping(Mapping):
    """A spline through the pairs of output and input points in `coefficients` (N, 2, P, ndim).

    Landmarks that are close together give huge spline weights that nearly cancel, and float32 is
    too imprecise for that. The mapping therefore stores the landmarks. At every call, it computes
    and applies the weights in float64.
    """

    _shared = ("_scale",)

    def __init__(self, pairs: Tensor, scale: tuple[float, ...], smoothing: float) -> None:
        super().__init__(pairs, len(scale))
        self._scale, self._smoothing = scale, smoothing

    @property
    def resolution(self) -> tuple[int, ...]:
        return tuple(4 * count for count in _counts_like(*self.coefficients.shape[2:]))

    def map_points(self, points: Tensor) -> Tensor:
        centers, targets = _in_float64(self.coefficients).unbind(1)
        scale = constant(vector, *self._scale, like=centers)
        values = torch.nn.functional.pad(targets - centers, (0, 0, 0, self.ndim + 1))
        weights = torch.linalg.solve(_system(centers * scale, self._smoothing), values)
        parts = [_in_float64(points) * scale]
        if are_constant(*points.shape):
            parts = list(parts[0].split(_CHUNK_POINTS // max(len(points), 1) + 1, dim=1))
        shifts = torch.cat([_features(part, centers * scale) @ weights for part in parts], dim=1)
        return points + shifts.to(points.dtype).to(points.device)


def _in_float64(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float64. An Apple GPU has no float64, so its tensors move to the CPU."""
    return (tensor.cpu() if devices.is_apple(tensor.device) else tensor).double()
