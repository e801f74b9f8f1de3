"""Mappings: batches of functions from output positions to input positions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, final

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.checks import SizeLike, as_size, check_count
from stn._base.sizes import surely_equal
from stn.functional._ops.formula import evaluate
from stn.geometry._newton import solve
from stn.geometry._numerics import channels_to_end, constant, full_precision, product, widen
from stn.geometry._rough_inverse import node_counts, rough_inverse
from stn.geometry.coordinates import homogeneous, invert, lattice, matrix_ndim


class Mapping(ABC):
    """One geometric transform per sample, from output to input, in normalized coordinates.

    A subclass passes its batch of coefficients to this constructor and writes `map_points`.
    Sampling, composition, inversion and boxes follow from that.

    Args:
        coefficients: (N, ...). It sets the batch size, dtype and device.
        ndim: 2 for images, 3 for volumes.
    """

    def __init__(self, coefficients: Tensor, ndim: int) -> None:
        self.coefficients = widen(coefficients)
        self.ndim = ndim

    @abstractmethod
    def map_points(self, points: Tensor) -> Tensor:
        """Output points (N, P, ndim) to input points. Callers use `to_input`, which checks."""

    @property
    def batch_size(self) -> int:
        return self.coefficients.shape[0]

    @property
    def resolution(self) -> tuple[int, ...]:
        """The size of a grid fine enough to show all that the mapping does."""
        return (16,) * self.ndim

    def motion(self) -> Mapping:
        """What penalties and statistics measure: the mapping less any fixed change of axes."""
        return self

    def to_input(self, points: Tensor) -> Tensor:
        """Where output points (N, ..., ndim) read from. A batch of 1 serves every sample."""
        points = self._batched("points", points, self.ndim)
        with full_precision(points):
            flat = points.unsqueeze(1).flatten(1, -2)
            return self.map_points(flat).reshape(points.shape)

    def to_output(self, points: Tensor) -> Tensor:
        """Where input points (N, ..., ndim), such as keypoints, appear in the output."""
        return self.inverse().to_input(points)

    def boxes_to_input(self, boxes: Tensor) -> Tensor:
        """The upright boxes round the input regions that output boxes read from.

        Boxes are (N, ..., 2 * ndim): the low corner, then the high one.
        """
        low, high = self._batched("boxes", boxes, 2 * self.ndim).unsqueeze(-2).chunk(2, dim=-1)
        # Edges can bend, so the corners alone won't do.
        probes = constant(lattice, (17,) * self.ndim, True, like=low).flatten(0, -2)
        points = self.to_input(torch.lerp(low, high, (probes + 1) / 2))
        return torch.cat([points.amin(-2), points.amax(-2)], dim=-1)

    def boxes_to_output(self, boxes: Tensor) -> Tensor:
        """The upright boxes round what input boxes become in the output."""
        return self.inverse().boxes_to_input(boxes)

    def grid(self, size: SizeLike, align_corners: bool = False) -> Tensor:
        """The sampling grid (N, *size, ndim) for an output of spatial size `size`."""
        with full_precision(self.coefficients):
            return self._grid(as_size("size", size, self.ndim), align_corners)

    def sample(
        self,
        input: Tensor,
        size: SizeLike | None = None,
        *,
        align_corners: bool = False,
        **options: Any,
    ) -> Tensor:
        """Warp `input` (N, C, *spatial). The options are those of `stn.functional.warp`."""
        if input.dim() != self.ndim + 2:
            raise ValueError(
                f"input must have {self.ndim + 2} dimensions for a {self.ndim}D mapping, "
                f"got shape {tuple(input.shape)}"
            )
        sides = tuple(input.shape[2:]) if size is None else as_size("size", size, self.ndim)
        return self._sample(input, sides, align_corners, options)

    def inverse(self) -> Mapping:
        """The mapping from input to output: exact where a formula exists, else by iteration."""
        return IterativeInverse(self)

    def __matmul__(self, other: Mapping) -> Mapping:
        return self.then(other) if isinstance(other, Mapping) else NotImplemented

    def then(self, other: Mapping) -> Mapping:
        """`a.then(b).sample(x)` is `b.sample(a.sample(x))`, but samples once and keeps borders.

        `a @ b` is the same, except that `torch.compile` in torch 2.11 can't trace it.
        """
        if not isinstance(other, Mapping):
            raise TypeError(f"other must be a Mapping, got {type(other).__name__}")
        if other.ndim != self.ndim:
            raise ValueError(f"cannot compose a {self.ndim}D mapping with a {other.ndim}D one")
        sizes = self.batch_size, other.batch_size
        if sizes[0] != sizes[1] and sizes[0] != 1 and sizes[1] != 1:
            raise ValueError(f"composed mappings need equal batches, or one of 1, got {sizes}")
        return self._compose(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={self.batch_size}, ndim={self.ndim})"

    def _compose(self, other: Mapping) -> Mapping:
        return Chain(self, other)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        return self.to_input(constant(lattice, size, align_corners, like=self.coefficients)[None])

    def _sample(
        self, input: Tensor, size: tuple[int, ...], align_corners: bool, options: dict[str, Any]
    ) -> Tensor:
        keeps_size = not align_corners and surely_equal(size, input.shape[2:])
        if keeps_size and self._has_shifts(size, moved=False):
            # The sampler adds each pixel's own position, so no grid is made.
            with full_precision(self.coefficients):
                offsets = channels_to_end(self._shifts(size, None))
            return SF.grid_sample(input, offsets, coords="normalized_offset", **options)
        grid = self.grid(size, align_corners)
        return SF.grid_sample(input, grid, align_corners=align_corners, **options)

    def _has_shifts(self, size: tuple[int, ...], *, moved: bool) -> bool:
        """Whether `_shifts` works at this size, with or without earlier shifts."""
        return False

    def _shifts(self, size: tuple[int, ...], earlier: Tensor | None) -> Tensor:
        """How far pixel centers (N, ndim, *size) move in all, by `earlier` and then by this."""
        raise NotImplementedError

    def _batched(self, name: str, values: Tensor, width: int) -> Tensor:
        if not isinstance(values, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(values).__name__}")
        count = self.batch_size
        fits = values.dim() >= 2 and values.shape[-1] == width
        if not fits or not (values.shape[0] == count or values.shape[0] == 1 or count == 1):
            raise ValueError(
                f"{name} must have shape ({count} or 1, ..., {width}), got {tuple(values.shape)}"
            )
        values = values.to(self.coefficients)
        return values.expand(count, *values.shape[1:]) if values.shape[0] == 1 else values


@final
class MatrixMapping(Mapping):
    """Affine or projective matrices. They sample through the fused warp, with no grid.

    Args:
        theta: (N, 2, 3) or (N, 3, 4) if affine, (N, 3, 3) or (N, 4, 4) if projective.
    """

    def __init__(self, theta: Tensor) -> None:
        super().__init__(theta, matrix_ndim("theta", theta))

    @property
    def theta(self) -> Tensor:
        return self.coefficients

    @property
    def matrix(self) -> Tensor:
        """`theta` as square matrices (N, ndim + 1, ndim + 1)."""
        return homogeneous(self.theta)

    @property
    def is_affine(self) -> bool:
        return self.theta.shape[1] == self.ndim

    @property
    def resolution(self) -> tuple[int, ...]:
        return (3 if self.is_affine else 8,) * self.ndim

    def map_points(self, points: Tensor) -> Tensor:
        mapped = product(points, self.theta[:, :, :-1].transpose(1, 2)) + self.theta[:, None, :, -1]
        if self.is_affine:
            return mapped
        # A point on the horizon goes far outside the image rather than to NaN.
        depth = mapped[..., -1:]
        return mapped[..., :-1] / depth.masked_fill(depth == 0, 1e-12)

    def inverse(self) -> MatrixMapping:
        return MatrixMapping(invert("theta", self.theta))

    def _compose(self, other: Mapping) -> Mapping:
        if not isinstance(other, MatrixMapping):
            return Chain(self, other)
        if self.is_affine and other.is_affine and self.theta.dtype == other.theta.dtype:
            return MatrixMapping(evaluate("compose", self.ndim, self.theta, other.theta))
        left = self.theta if other.is_affine else self.matrix
        dtype = torch.promote_types(left.dtype, other.theta.dtype)
        with full_precision(left):
            return MatrixMapping(product(left.to(dtype), other.matrix.to(dtype)))

    def _sample(
        self, input: Tensor, size: tuple[int, ...], align_corners: bool, options: dict[str, Any]
    ) -> Tensor:
        return SF.warp(input, self.theta, size, align_corners=align_corners, **options)


@final
class Chain(Mapping):
    """`first @ second`: an image is warped by `first`, then by `second`.

    Points travel from output to input, so they meet `second` first.
    """

    def __init__(self, first: Mapping, second: Mapping) -> None:
        super().__init__((second if first.batch_size == 1 else first).coefficients, first.ndim)
        self.first = first
        self.second = second

    @property
    def resolution(self) -> tuple[int, ...]:
        pairs = zip(self.first.resolution, self.second.resolution, strict=True)
        return tuple(max(pair) for pair in pairs)

    def map_points(self, points: Tensor) -> Tensor:
        return self.first.to_input(self.second.to_input(points))

    def motion(self) -> Mapping:
        return self.first.motion().then(self.second.motion())

    def inverse(self) -> Mapping:
        return self.second.inverse().then(self.first.inverse())

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        return self.first.to_input(self.second.grid(size, align_corners))

    def _has_shifts(self, size: tuple[int, ...], *, moved: bool) -> bool:
        return self.second._has_shifts(size, moved=moved) and self.first._has_shifts(
            size, moved=True
        )

    def _shifts(self, size: tuple[int, ...], earlier: Tensor | None) -> Tensor:
        return self.first._shifts(size, self.second._shifts(size, earlier))


@final
class IterativeInverse(Mapping):
    """The inverse of any mapping, by Newton's method at each point. It is differentiable.

    Where the mapping folds, a point has several answers and gets one of them, or a near miss.
    Where it has none, it gets the nearest miss. Map the result forward to check.

    Args:
        iterations: the steps that every point takes where values can't steer the work: in a
            compiled, exported or captured graph, under `vmap`, and for few points on a GPU.
            Elsewhere a point stops when it is solved, and may take ten times as many.
    """

    def __init__(self, mapping: Mapping, iterations: int = 20) -> None:
        super().__init__(mapping.coefficients, mapping.ndim)
        self.mapping = mapping
        self.iterations = check_count("iterations", iterations)

    @property
    def resolution(self) -> tuple[int, ...]:
        return self.mapping.resolution

    def map_points(self, points: Tensor) -> Tensor:
        count, length = points.shape[:2]
        shared = surely_equal([self.batch_size], [1])  # then the samples' points are one set
        targets = points.flatten(0, 1)[None] if shared else points
        with torch.no_grad():
            nodes = self.mapping.grid(node_counts(self.resolution, targets.shape[1]))
            start = rough_inverse(nodes.detach())
        found = solve(self.mapping.map_points, targets, start, self.iterations)
        return found.reshape(count, length, self.ndim)

    def inverse(self) -> Mapping:
        return self.mapping
