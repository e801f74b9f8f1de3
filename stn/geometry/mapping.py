"""Mappings: batches of functions from output positions to input positions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, final

import torch
from torch import Tensor

from stn._base.checks import SizeLike, as_size, check_count
from stn._base.sizes import surely_equal
from stn.functional._ops.formula import evaluate
from stn.functional._ops.operator import is_plain_eager
from stn.geometry import _sampler
from stn.geometry._batching import Index, Rows, as_rows
from stn.geometry._newton import solve
from stn.geometry._numerics import (
    at_least_float32,
    channels_to_end,
    constant,
    full_precision,
    precise_matmul,
)
from stn.geometry._rough_inverse import node_counts, rough_inverse
from stn.geometry.coordinates import homogeneous, invert, matrix_ndim, pixel_centers


class Mapping(ABC):
    """A batch of geometric transformations, one per sample, from output to input positions.

    All positions are in normalized coordinates, in which each axis of an image runs from -1 to 1.

    Like a tensor, a mapping supports `len`, iteration, indexing, `detach` and `to`.

    To define your own mapping, subclass this class, pass a batch of coefficients to this
    constructor, and implement `map_points`. The base class derives image sampling, composition,
    inversion, indexing and the mapping of boxes from that method.

    Args:
        coefficients: The numbers that define the transformations, of shape (N, ...). This tensor
            sets the batch size, dtype and device. Half precision is converted to float32.
        ndim: 1 for signals, 2 for images, 3 for volumes.

    Examples:
        >>> import torch
        >>> from stn.geometry import Mapping
        >>> class Shift(Mapping):
        ...     def map_points(self, points):
        ...         return points + self.coefficients[:, None]
        >>> mapping = Shift(torch.tensor([[0.5, 0.0]]), ndim=2)
        >>> mapping.to_input(torch.zeros(1, 1, 2)).tolist()
        [[[0.5, 0.0]]]
        >>> mapping.sample(torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]])).flatten().tolist()
        [2.0, 3.0, 4.0, 0.0]
    """

    # The names of the attributes that are the same for all samples. Indexing the mapping leaves
    # these attributes unchanged. An attribute that holds a number or a string need not be listed.
    _shared: ClassVar[tuple[str, ...]] = ()

    def __init__(self, coefficients: Tensor, ndim: int) -> None:
        self.coefficients = at_least_float32(coefficients)
        self.ndim = ndim

    @abstractmethod
    def map_points(self, points: Tensor) -> Tensor:
        """Map output points to input points. Subclasses implement this method.

        To use a mapping, call `to_input` instead, which also checks and broadcasts its argument.

        Args:
            points: Normalized output positions of shape (N, P, ndim).

        Returns:
            Normalized input positions of shape (N, P, ndim).
        """

    @property
    def batch_size(self) -> int:
        """The number of transformations, N."""
        return self.coefficients.shape[0]

    @property
    def resolution(self) -> tuple[int, ...]:
        """The size, (H, W) or (D, H, W), of a grid that is fine enough to represent the mapping."""
        return (16,) * self.ndim

    def __len__(self) -> int:
        """Return the number of transformations, N."""
        return self.batch_size

    def __bool__(self) -> bool:
        """Return True, so that `if mapping:` does not depend on the batch size."""
        return True

    def __iter__(self) -> Iterator[Mapping]:
        """Yield each sample's transformation, as a mapping with a batch size of 1."""
        for sample in range(self.batch_size):
            yield self[sample]

    def __getitem__(self, index: Index) -> Mapping:
        """Select samples from the batch. Gradients flow back to the selected samples.

        Args:
            index: An integer, a slice, a list or tensor of integers, or a boolean mask (N,).

        Returns:
            A mapping of the selected samples. An integer gives a batch size of 1. The result
            normally has the same class as this mapping. The exception is a subclass of your own
            that stores anything besides `coefficients`, mappings, numbers and strings. For such a
            class, the result is a wrapper that evaluates the whole batch and picks the selected
            samples.

        Raises:
            IndexError: If an index is out of range, or a mask does not have N entries.
            TypeError: If `index` has another type or more than one dimension.

        Examples:
            >>> import torch
            >>> from stn.geometry import Translation
            >>> shifts = Translation()(torch.tensor([[0.5, 0.0], [0.25, 0.0], [0.0, 0.0]]))
            >>> shifts[[1, 0]].theta[:, 0, 2].tolist()
            [0.25, 0.5]
        """
        return self._select(as_rows(index, self.batch_size))

    def detach(self) -> Self:
        """Return the same mapping, with all its tensors detached from the autograd graph."""
        return self._convert(lambda tensor: tensor.detach())

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return the same mapping on another device or with another dtype.

        This method converts the tensors and mappings in the mapping's attributes, including those
        in lists, tuples and dicts. It does not convert `nn.Module` attributes.

        Args:
            *args: A device, a dtype, both, or a tensor to match, as in `torch.Tensor.to`. Any dtype
                other than float64 gives float32, because coordinates need at least that precision.
            **kwargs: `device`, `dtype` and `non_blocking`, as in `torch.Tensor.to`.

        Returns:
            The converted mapping. This mapping is unchanged.
        """
        like = at_least_float32(self.coefficients.new_empty(0).to(*args, **kwargs))
        non_blocking = kwargs.get("non_blocking", False)
        return self._convert(
            lambda tensor: tensor.to(
                like.device, like.dtype if tensor.is_floating_point() else None, non_blocking
            )
        )

    def motion(self) -> Mapping:
        """Return the mapping without any fixed change of coordinate system.

        Regularization penalties and statistics are computed from the result.

        Returns:
            For most mappings, the mapping itself. For a polar mapping, only the shift of its
            origin, without the conversion between polar and Cartesian coordinates.
        """
        return self

    def to_input(self, points: Tensor) -> Tensor:
        """Map points in the output image to the input positions that they are sampled from.

        Args:
            points: Normalized points of shape (N, ..., ndim), ordered (x, y[, z]). If the points or
                the mapping have a batch size of 1, that batch is broadcast.

        Returns:
            Normalized input positions of shape (N, ..., ndim).

        Raises:
            ValueError: If the batch size or the last dimension of `points` does not match.
        """
        points = self._batched("points", points, self.ndim)
        with full_precision(points):
            flat = points.unsqueeze(1).flatten(1, -2)
            return self.map_points(flat).reshape(points.shape)

    def to_output(self, points: Tensor) -> Tensor:
        """Map points in the input image, such as keypoints, to their positions in the output.

        Args:
            points: Normalized points of shape (N, ..., ndim), ordered (x, y[, z]). If the points or
                the mapping have a batch size of 1, that batch is broadcast.

        Returns:
            Normalized output positions of shape (N, ..., ndim).

        Raises:
            ValueError: If the shape of `points` does not match, or a matrix is singular.
        """
        return self.inverse().to_input(points)

    def boxes_to_input(self, boxes: Tensor) -> Tensor:
        """Map boxes from the output image to the input image, and return their bounding boxes.

        Args:
            boxes: Normalized boxes in the output, of shape (N, ..., 2 * ndim). Each box is its
                minimum corner followed by its maximum corner: (x0, y0, x1, y1) in 2D.

        Returns:
            Axis-aligned boxes in the input, in the same format.
        """
        low, high = self._batched("boxes", boxes, 2 * self.ndim).unsqueeze(-2).chunk(2, dim=-1)
        # A mapping can curve the edges of a box, so map a grid of points and not only the corners.
        probes = constant(pixel_centers, (17,) * self.ndim, True, like=low).flatten(0, -2)
        points = self.to_input(torch.lerp(low, high, (probes + 1) / 2))
        return torch.cat([points.amin(-2), points.amax(-2)], dim=-1)

    def boxes_to_output(self, boxes: Tensor) -> Tensor:
        """Map boxes from the input image to the output image, and return their bounding boxes.

        Args:
            boxes: Normalized boxes in the input, of shape (N, ..., 2 * ndim). Each box is its
                minimum corner followed by its maximum corner: (x0, y0, x1, y1) in 2D.

        Returns:
            Axis-aligned boxes in the output, in the same format.
        """
        return self.inverse().boxes_to_input(boxes)

    def grid(self, size: SizeLike, align_corners: bool = False) -> Tensor:
        """Return the sampling grid of the mapping, for use with `grid_sample`.

        Args:
            size: The output size in pixels, (H, W) or (D, H, W). One number means equal sides.
            align_corners: Whether -1 and 1 are the centers of the outermost pixels instead of their
                outer edges.

        Returns:
            The normalized input position of each output pixel, of shape (N, *size, ndim).
        """
        with full_precision(self.coefficients):
            return self._grid(as_size("size", size, self.ndim), align_corners)

    def sample(
        self,
        input: Tensor,
        size: SizeLike | None = None,
        *,
        align_corners: bool = False,
        index: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Warp a batch of images or volumes with the mapping.

        Args:
            input: A tensor of shape (N, C, L), (N, C, H, W) or (N, C, D, H, W).
            size: The output size in pixels. The default is the spatial size of `input`.
            align_corners: Whether -1 and 1 are the centers of the outermost pixels instead of their
                outer edges.
            index: For each transformation in the mapping, the batch index of the image to sample,
                as in `stn.functional.warp`. The result then has the mapping's batch size.
            **options: `mode`, `padding_mode`, `fill` and `antialias`, as in `stn.functional.warp`.

        Returns:
            The warped tensor, of shape (N, C, *size).

        Raises:
            ValueError: If `input` does not have `ndim + 2` dimensions.
        """
        if input.dim() != self.ndim + 2:
            raise ValueError(
                f"input must have {self.ndim + 2} dimensions for a {self.ndim}D mapping, "
                f"got shape {tuple(input.shape)}"
            )
        sides = tuple(input.shape[2:]) if size is None else as_size("size", size, self.ndim)
        return self._sample(input, sides, align_corners, options | {"index": index})

    def inverse(self) -> Mapping:
        """Return the inverse mapping, which takes input positions to output positions.

        Returns:
            The exact inverse where a formula exists, as for matrices. Otherwise, a mapping that
            inverts each point numerically with Newton's method.
        """
        return IterativeInverse(self)

    def __matmul__(self, other: Mapping) -> Mapping:
        return self.then(other) if isinstance(other, Mapping) else NotImplemented

    def then(self, other: Mapping) -> Mapping:
        """Compose two mappings: warp an image with this mapping first, and then with `other`.

        `a.then(b).sample(x)` corresponds to `b.sample(a.sample(x))`. However, the composed mapping
        interpolates only once, and keeps the content that `a` would move outside the image.

        `a @ b` is the same as `a.then(b)`, except that `torch.compile` in torch 2.11 cannot trace
        the operator.

        Args:
            other: The mapping to apply second.

        Returns:
            The composed mapping.

        Raises:
            ValueError: If the mappings differ in `ndim`, or their batch sizes differ and neither is
                1.
        """
        if not isinstance(other, Mapping):
            raise TypeError(f"other must be a Mapping, got {type(other).__name__}")
        if other.ndim != self.ndim:
            raise ValueError(f"cannot compose a {self.ndim}D mapping with a {other.ndim}D one")
        sizes = self.batch_size, other.batch_size
        if sizes[0] != sizes[1] and sizes[0] != 1 and sizes[1] != 1:
            raise ValueError(
                "mappings can be composed only if they have equal batch sizes or one has a batch "
                f"size of 1, got {sizes}"
            )
        return self._compose(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={self.batch_size}, ndim={self.ndim})"

    def _with_attributes(self, attributes: dict[str, Any]) -> Self:
        """Return a mapping of the same class with the given attributes.

        `__init__` is not called, because a subclass may have any constructor arguments.
        """
        result = object.__new__(type(self))
        for name, value in attributes.items():
            object.__setattr__(result, name, value)
        return result

    def _convert(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._with_attributes(_convert_tensors(self.__dict__, function))

    def _select(self, rows: Rows) -> Mapping:
        coefficients, attributes = self.coefficients[rows], {}
        for name, value in self.__dict__.items():
            if value is self.coefficients:
                value = coefficients
            elif isinstance(value, Mapping) and value.batch_size == self.batch_size:
                value = value._select(rows)
            elif not (name in self._shared or _is_same_for_all_samples(value)):
                # A subclass added this attribute, and we can't know whether it has one row per
                # sample. Return a wrapper that evaluates the whole batch and then picks `rows`.
                samples = torch.arange(self.batch_size, device=coefficients.device)
                return _Selection(self, samples[rows])
            attributes[name] = value
        return self._with_attributes(attributes)

    def _compose(self, other: Mapping) -> Mapping:
        return Chain(self, other)

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        return self.to_input(
            constant(pixel_centers, size, align_corners, like=self.coefficients)[None]
        )

    def _sample(
        self, input: Tensor, size: tuple[int, ...], align_corners: bool, options: dict[str, Any]
    ) -> Tensor:
        keeps_size = not align_corners and surely_equal(size, input.shape[2:])
        if keeps_size and self._has_shifts(size, after_shifts=False):
            # With `coords="normalized_offset"`, the sampler adds each pixel's own position to its
            # shift, so no grid has to be built.
            with full_precision(self.coefficients):
                offsets = channels_to_end(self._shifts(size, None))
            return _sampler.grid_sample(input, offsets, coords="normalized_offset", **options)
        grid = self.grid(size, align_corners)
        return _sampler.grid_sample(input, grid, align_corners=align_corners, **options)

    def _has_shifts(self, size: tuple[int, ...], *, after_shifts: bool) -> bool:
        """Return whether this mapping supports `_shifts` for an output of the given size.

        The method `_shifts` returns the displacement of each output pixel.
        `after_shifts` is true if the caller will pass an `earlier` displacement to `_shifts`, and
        false if it will pass None.
        """
        return False

    def _shifts(self, size: tuple[int, ...], earlier: Tensor | None) -> Tensor:
        """Return the total displacement (N, ndim, *size) of each output pixel, in normalized units.

        Each pixel center is moved first by the displacement `earlier`, if there is one, and then by
        this mapping.
        """
        raise NotImplementedError

    def _batched(self, name: str, values: Tensor, width: int) -> Tensor:
        """Check that `values` has shape (N or 1, ..., width), and broadcast it to the batch."""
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


def _is_same_for_all_samples(value: object) -> bool:
    if isinstance(value, Mapping):
        return value.batch_size == 1
    return value is None or isinstance(value, (int, float, str))


def _convert_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return `value` with each tensor replaced by `function(tensor)`.

    This includes the tensors inside lists, tuples, dicts and geometric `Mapping` objects.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return value._convert(function)
    if isinstance(value, dict):
        return {key: _convert_tensors(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_convert_tensors(item, function) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_convert_tensors(item, function) for item in value])
    return value


@final
class _Selection(Mapping):
    """A mapping that evaluates the whole batch of `whole`, and keeps the results for `samples`.

    `whole[samples]` returns this wrapper if the attributes of `whole` can't be split by sample.
    """

    def __init__(self, whole: Mapping, samples: Tensor) -> None:
        super().__init__(whole.coefficients[samples], whole.ndim)
        self.whole, self.samples = whole, samples

    @property
    def resolution(self) -> tuple[int, ...]:
        return self.whole.resolution

    def map_points(self, points: Tensor) -> Tensor:
        if self.batch_size == 0:
            return points
        # `self.whole` needs points for every sample of its batch, so arrange the points as
        # (whole.batch_size, depth, P, ndim). If a sample occurs several times in `self.samples`,
        # each occurrence has its own points, which get their own slot along the second dimension.
        slots = (self.samples[:, None] == self.samples).tril(-1).sum(1)
        depth = int(slots.max()) + 1 if is_plain_eager(slots) else self.batch_size
        # Fill the unused slots with copies of `points[0]`, because the mapping may be undefined at
        # arbitrary positions.
        filler = points[0].detach().expand(self.whole.batch_size, depth, -1, -1)
        mapped = self.whole.to_input(filler.index_put((self.samples, slots), points))
        return mapped[self.samples, slots]

    def motion(self) -> Mapping:
        return self.whole.motion()[self.samples]

    def inverse(self) -> Mapping:
        return self.whole.inverse()[self.samples]

    def _select(self, rows: Rows) -> Mapping:
        return _Selection(self.whole, self.samples[rows])

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        return self.whole.grid(size, align_corners)[self.samples]


@final
class MatrixMapping(Mapping):
    """A mapping defined by affine or projective matrices.

    Its `sample` method calls the fused `stn.functional.warp`, so no sampling grid is stored.

    Args:
        theta: Matrices that map output to input positions in normalized coordinates. The shape is
            (N, 2, 3) or (N, 3, 4) if affine, and (N, 3, 3) or (N, 4, 4) if projective. For
            signals it is (N, 1, 2).

    Raises:
        ValueError: If `theta` has another shape.

    Examples:
        >>> import torch
        >>> from stn.geometry import MatrixMapping
        >>> zoom_in = MatrixMapping(torch.tensor([[[0.5, 0.0, 0.0], [0.0, 0.5, 0.0]]]))
        >>> zoom_in.to_input(torch.tensor([[1.0, 1.0]])).tolist()
        [[0.5, 0.5]]
        >>> zoom_in.sample(torch.rand(1, 3, 32, 32), size=16).shape
        torch.Size([1, 3, 16, 16])
    """

    def __init__(self, theta: Tensor) -> None:
        super().__init__(theta, matrix_ndim("theta", theta))

    @property
    def theta(self) -> Tensor:
        """The matrices, in the shape that was passed to the constructor."""
        return self.coefficients

    @property
    def matrix(self) -> Tensor:
        """The matrices in square (homogeneous) form, of shape (N, ndim + 1, ndim + 1)."""
        return homogeneous(self.theta)

    @property
    def is_affine(self) -> bool:
        """Whether `theta` has the shape of an affine matrix, (N, ndim, ndim + 1)."""
        return self.theta.shape[1] == self.ndim

    @property
    def resolution(self) -> tuple[int, ...]:
        """The size of a grid that can represent the mapping. A matrix needs only a small grid."""
        return (3 if self.is_affine else 8,) * self.ndim

    def map_points(self, points: Tensor) -> Tensor:
        """Apply the matrices to normalized output points (N, P, ndim)."""
        mapped = (
            precise_matmul(points, self.theta[:, :, :-1].transpose(1, 2))
            + self.theta[:, None, :, -1]
        )
        if self.is_affine:
            return mapped
        # Avoid dividing by a homogeneous coordinate of 0. Such a point then lands far outside the
        # image instead of becoming NaN.
        depth = mapped[..., -1:]
        return mapped[..., :-1] / depth.masked_fill(depth == 0, 1e-12)

    def inverse(self) -> MatrixMapping:
        """Return the mapping of the inverse matrices.

        Raises:
            ValueError: If one of the matrices is singular.
        """
        return MatrixMapping(invert("theta", self.theta))

    def _compose(self, other: Mapping) -> Mapping:
        if not isinstance(other, MatrixMapping):
            return Chain(self, other)
        has_kernel = self.ndim > 1 and self.is_affine and other.is_affine
        if has_kernel and self.theta.dtype == other.theta.dtype:
            return MatrixMapping(evaluate("compose", self.ndim, self.theta, other.theta))
        left = self.theta if other.is_affine else self.matrix
        dtype = torch.promote_types(left.dtype, other.theta.dtype)
        with full_precision(left):
            return MatrixMapping(precise_matmul(left.to(dtype), other.matrix.to(dtype)))

    def _sample(
        self, input: Tensor, size: tuple[int, ...], align_corners: bool, options: dict[str, Any]
    ) -> Tensor:
        return _sampler.warp(input, self.theta, size, align_corners=align_corners, **options)


@final
class Chain(Mapping):
    """The composition `first @ second`: an image is warped by `first`, and then by `second`.

    Points are mapped from output to input, so `second` is applied to a point before `first` is.
    """

    def __init__(self, first: Mapping, second: Mapping) -> None:
        super().__init__((second if first.batch_size == 1 else first).coefficients, first.ndim)
        self.first = first
        self.second = second

    @property
    def resolution(self) -> tuple[int, ...]:
        """The finer of the two mappings' resolutions, along each axis."""
        pairs = zip(self.first.resolution, self.second.resolution, strict=True)
        return tuple(max(pair) for pair in pairs)

    def map_points(self, points: Tensor) -> Tensor:
        """Apply `second` and then `first` to normalized output points (N, P, ndim)."""
        return self.first.to_input(self.second.to_input(points))

    def motion(self) -> Mapping:
        """Return this composition without the fixed coordinate changes of its two mappings.

        An example of such a change is the conversion between polar and Cartesian coordinates.
        """
        return self.first.motion().then(self.second.motion())

    def inverse(self) -> Mapping:
        """Return the composition of the two inverses, in reverse order."""
        return self.second.inverse().then(self.first.inverse())

    def _grid(self, size: tuple[int, ...], align_corners: bool) -> Tensor:
        return self.first.to_input(self.second.grid(size, align_corners))

    def _has_shifts(self, size: tuple[int, ...], *, after_shifts: bool) -> bool:
        return self.second._has_shifts(size, after_shifts=after_shifts) and self.first._has_shifts(
            size, after_shifts=True
        )

    def _shifts(self, size: tuple[int, ...], earlier: Tensor | None) -> Tensor:
        return self.first._shifts(size, self.second._shifts(size, earlier))


@final
class IterativeInverse(Mapping):
    """The differentiable inverse of any mapping, computed with Newton's method at each point.

    Where the mapping folds over itself, a point has several solutions. The result is then one of
    them, or an approximation to one. Where a point has no solution, the result is the best
    approximation that was found. To check a result, apply the original mapping to it.

    Args:
        mapping: The mapping to invert.
        iterations: Controls the number of Newton steps. Normally, each point stops as soon as it is
            solved, and may take up to `10 * iterations` steps. In three cases, every point takes
            exactly `iterations` steps: (1) in a compiled graph, an exported graph or a CUDA graph,
            (2) under `vmap`, and (3) on a GPU if there are few points.

    Examples:
        >>> import torch
        >>> from stn.geometry import FieldMapping, IterativeInverse
        >>> inverse = IterativeInverse(FieldMapping(torch.full((1, 2, 8, 8), 0.25)), iterations=5)
        >>> inverse.to_input(torch.tensor([[0.5, 0.75]]))
        tensor([[0.2500, 0.5000]])
    """

    def __init__(self, mapping: Mapping, iterations: int = 20) -> None:
        super().__init__(mapping.coefficients, mapping.ndim)
        self.mapping = mapping
        self.iterations = check_count("iterations", iterations)

    @property
    def resolution(self) -> tuple[int, ...]:
        """The resolution of the original mapping."""
        return self.mapping.resolution

    def map_points(self, points: Tensor) -> Tensor:
        """Find the points that the original mapping takes to `points` (N, P, ndim)."""
        count, length = points.shape[:2]
        # If the mapping has a batch size of 1, merge the points of all samples into one sample.
        single_mapping = surely_equal([self.batch_size], [1])
        targets = points.flatten(0, 1)[None] if single_mapping else points
        with torch.no_grad():
            nodes = self.mapping.grid(node_counts(self.resolution, targets.shape[1]))
            start = rough_inverse(nodes.detach())
        found = solve(self.mapping.map_points, targets, start, self.iterations)
        return found.reshape(count, length, self.ndim)

    def inverse(self) -> Mapping:
        """Return the original mapping."""
        return self.mapping
