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
from stn.geometry._numerics import (
    as_factor,
    at_least_float32,
    channels_to_end,
    constant,
    precise_matmul,
    unflatten,
)
from stn.geometry.coordinates import pixel_centers, vector
from stn.geometry.mapping import Mapping
from stn.geometry.transforms.base import Transform

Points: TypeAlias = Tensor | Sequence[Sequence[float]]

# `_features` needs several times as much memory as its result, so it gets points in chunks.
_CHUNK_POINTS = 1 << 16


@final
class ThinPlateSpline(Transform):
    """A thin-plate spline: the smoothest deformation that gives each control point its shift.

    For K control points the parameters have shape (N, K * ndim). They are the shift (x, y[, z]) of
    the first control point, then the shift of the second, and so on, in normalized units. In
    1D the spline is the natural cubic spline.

    Args:
        ndim: 1 for signals, 2 for images, 3 for volumes. The default is 2, or the number of
            coordinates if `control` holds points.
        control: With `layout="grid"`, the number of control points along each axis, as one number
            or one per axis in tensor order (default 4). With `layout="edges"`, the number of points
            on each edge (default 10). Or your own control points, as a tensor, array or nested list
            (K, ndim) of normalized positions in the output. They are constants, and do not learn.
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
        # The spline needs real values, even while a model is being built on the meta device.
        with torch.device("cpu"):
            if _holds_points(control):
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
                approach the least-squares affine mapping. The meaning is that of SciPy's
                `RBFInterpolator`, where the output's longest side has a length of 2.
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
        centers = _as_points("output_points", output_points, (2, 3))
        targets = _as_points("input_points", input_points, (2, 3))
        shapes = tuple(centers.shape), tuple(targets.shape)
        centers, targets = (t if t.dim() == 3 else t[None] for t in (centers, targets))
        counts = centers.shape[0], targets.shape[0]
        if shapes[0][-2:] != shapes[1][-2:] or not (counts[0] == counts[1] or 1 in counts):
            raise ValueError(
                "output_points and input_points must have the same shape, apart from a batch size "
                f"of 1, got {shapes[0]} and {shapes[1]}"
            )
        ndim = centers.shape[2]
        aspect = (1.0,) * ndim if aspect is None else tuple(aspect)
        if len(aspect) != ndim or not all(length > 0 for length in aspect):
            raise ValueError(f"aspect must be {ndim} positive lengths, got {aspect}")
        scale = tuple(float(length / max(aspect)) for length in aspect)
        is_exact = check_number("smoothing", smoothing) == 0
        _check_determines_spline("output_points", centers, must_differ=is_exact)

        # The system is ill-conditioned where landmarks are close, so it is solved in float64.
        device = centers.device if targets.is_cpu else targets.device
        dtype = torch.promote_types(centers.dtype, targets.dtype)
        solver = "cpu" if devices.is_apple(device) else device
        centers, targets = centers.to(solver).double(), targets.to(solver).double()
        shifts = targets - centers
        centers = centers * constant(vector, *scale, like=centers)
        weights = _solve(centers, smoothing) @ shifts
        coefficients = torch.cat([centers.expand_as(shifts), weights], dim=1)
        return _FittedMapping(coefficients.to(dtype).to(device), scale)


def _holds_points(control: Any) -> bool:
    """Return whether `control` is an array or a nested list, instead of numbers of points."""
    if isinstance(control, Sequence) and not isinstance(control, str):
        return any(_holds_points(item) or isinstance(item, Sequence) for item in control)
    return getattr(control, "ndim", 0) > 0


def _as_points(name: str, values: Any, ranks: tuple[int, ...]) -> Tensor:
    """Convert `values` to a tensor of finite points, whose rank must be one of `ranks`."""
    expected = f"{name} must be points of shape (P, ndim){' or (N, P, ndim)' * (3 in ranks)}"
    try:
        points = values if isinstance(values, Tensor) else torch.tensor(_as_lists(values))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}, got {values!r}") from error
    if points.dim() not in ranks or points.shape[-1] not in (1, 2, 3):
        raise ValueError(f"{expected} with ndim 1, 2 or 3, got shape {tuple(points.shape)}")
    if is_plain_eager(points) and not points.isfinite().all():
        index = (~points.isfinite()).nonzero()[0, :-1].tolist()
        raise ValueError(f"{name} must be finite, but {name}{index} is not; leave that point out")
    return at_least_float32(points)


def _as_lists(values: Any) -> Any:
    """Convert arrays to lists, since torch refuses arrays such as `points[:, ::-1]`."""
    if isinstance(values, Sequence) and not isinstance(values, str):
        return [_as_lists(item) for item in values]
    return values.tolist() if hasattr(values, "tolist") else values


def _check_determines_spline(name: str, points: Tensor, must_differ: bool = True) -> None:
    """Raise an error if the spline's system is singular for one of the sets (N, P, ndim)."""
    count, ndim = points.shape[1:]
    needed = {1: "2 different points", 2: "3 points that are not on one line"}.get(
        ndim, "4 points that are not in one plane"
    )
    if count <= ndim:
        raise ValueError(f"{name} must include {needed}, got only {count}")
    if not is_plain_eager(points):
        return
    points = points.detach().cpu().double()
    # The tolerance is a little above the rounding error of float32 coordinates.
    flat = torch.linalg.matrix_rank(points - points.mean(1, keepdim=True), atol=1e-6) < ndim
    if flat.any():
        raise ValueError(f"{name} must include {needed}, got {points[flat][0].tolist()}")
    repeated = (torch.cdist(points, points, p=math.inf) < 1e-6).triu(1)
    if must_differ and repeated.any():
        sample, first, second = repeated.nonzero()[0].tolist()
        raise ValueError(
            f"{name} must all be different, but points {first} and {second} are both at "
            f"{points[sample, first].tolist()}; remove one of them"
        )


def _spline_from_points(control: Any, ndim: int | None, layout: str) -> _Spline:
    if layout != "grid":
        raise ValueError(f"layout={layout!r} can't be combined with control points of your own")
    points = _as_points("control", control, (2,)).detach().cpu().double().clone()
    count, width = points.shape
    if ndim not in (None, width):
        raise ValueError(f"control must have shape (P, {ndim}), got {(count, width)}")
    _check_determines_spline("control", points[None])
    return _Spline(points, (math.ceil(count ** (1 / width)),) * width, str(points.tolist()))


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


def _solve(points: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return the matrices that convert values at `points` (..., K, ndim) to a spline's weights.

    Their shape is (..., K + ndim + 1, K), with one row for each term that `_features` returns.
    """
    count, ndim = points.shape[-2:]
    rows = _features(points, points)
    if smoothing:
        # Our radial functions are these multiples of the usual ones: r^3, r^2 log(r) and -r.
        factor = {1: 1, 2: 2, 3: -1}[ndim]
        rows = rows + factor * smoothing * constant(torch.eye, count, count + ndim + 1, like=rows)
    side_conditions = torch.nn.functional.pad(rows[..., count:].mT, (0, ndim + 1))
    return torch.cat([rows, side_conditions], dim=-2).inverse()[..., :count].contiguous()


class _Spline:
    """The thin-plate linear system for one set of control points, solved once in float64.

    Args:
        points: The control points, of shape (K, ndim).
        counts: The approximate number of points along each axis.
        key: A text that differs between any two sets of points.
    """

    def __init__(self, points: Tensor, counts: tuple[int, ...], key: str) -> None:
        self.points, self.counts, self.key = points, counts, key
        self.solution = _solve(points)

    def __eq__(self, other: object) -> bool:
        """Compare by key, so that layers with the same points share their cached constants.

        Sharing matters because some cached constants are never freed.
        """
        return isinstance(other, _Spline) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def control_points(self) -> Tensor:
        return self.points

    def weights(self) -> Tensor:
        return self.solution

    def basis(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        """Return the weight (K, pixels) of each control point in each pixel's sampling position."""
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


class _FittedMapping(Mapping):
    """A spline whose control points may differ between the samples.

    The rows of `coefficients` are the P control points, multiplied by `scale`, and then the
    P + ndim + 1 weights of the spline of the shifts.
    """

    _shared = ("_scale",)

    def __init__(self, coefficients: Tensor, scale: tuple[float, ...]) -> None:
        super().__init__(coefficients, len(scale))
        self._count, self._scale = (coefficients.shape[1] - self.ndim - 1) // 2, scale

    @property
    def resolution(self) -> tuple[int, ...]:
        return (4 * math.ceil(self._count ** (1 / self.ndim)),) * self.ndim

    def map_points(self, points: Tensor) -> Tensor:
        centers, weights = self.coefficients[:, : self._count], self.coefficients[:, self._count :]
        scaled = points * constant(vector, *self._scale, like=points)
        parts = scaled.split(_CHUNK_POINTS, 1) if are_constant(scaled.shape[1]) else (scaled,)
        shifts = [precise_matmul(_features(part, centers), weights) for part in parts]
        return points + torch.cat(shifts, dim=1)
