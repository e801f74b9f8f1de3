"""Resampling of images with grids and matrices: `grid_sample`, `warp` and `affine_grid`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stn.backends._specs import COORDS, HALVES, Sampling
from stn.functional import _arguments as arguments
from stn.functional._antialias import sample_antialiased
from stn.functional._ops.affine_grid import affine_grid_op
from stn.functional._ops.index import checked_index
from stn.functional._ops.regions import sample_regions_op
from stn.functional._ops.replay import replayed
from stn.functional._ops.sample import PADDING_MODES, sample_op

Mode = Literal["nearest", "bilinear", "bicubic"]
PaddingMode = Literal["zeros", "border", "reflection", "circular"]
Coords = Literal["normalized", "pixel", "offset", "normalized_offset"]


@replayed
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: Mode | str = "bilinear",
    padding_mode: PaddingMode | str | Sequence[str] = "zeros",
    align_corners: bool | None = None,
    *,
    fill: float = 0.0,
    coords: Coords | str = "normalized",
    antialias: bool = False,
    index: Tensor | None = None,
) -> Tensor:
    """Sample ``input`` at the points of ``grid``: ``output[n, c, p] = input[n, c](grid[n, p])``.

    This is `torch.nn.functional.grid_sample` with more options. It differs from torch in three
    ways: a NaN coordinate gives NaN at that point only, a huge coordinate gives the padding value,
    and half precision is computed in float32.

    Args:
        input: Images of shape (N, C, H, W) or (N, C, D, H, W), floating-point or uint8. Nearest
            mode also accepts bool and every integer dtype.
        grid: The points to sample, of shape (N, H', W', 2) or (N, D', H', W', 3). The last
            dimension holds (x, y[, z]) in the units of `coords`. If the input or the grid has a
            batch size of 1, it is broadcast.
        mode: The interpolation: ``"nearest"``, ``"bilinear"`` or ``"bicubic"``. On volumes,
            ``"bilinear"`` is trilinear and ``"bicubic"`` is tricubic.
        padding_mode: How to extend the image beyond its edges: ``"zeros"``, ``"border"``,
            ``"reflection"`` or ``"circular"``. A sequence gives one mode per axis, in (x, y, z)
            order.
        align_corners: If true, -1 and 1 are the centers of the edge pixels. If false or None, they
            are the outer edges of those pixels.
        fill: The value outside the image with ``"zeros"`` padding.
        coords: The units of the grid. ``"normalized"`` coordinates run from -1 to 1 across the
            input. ``"pixel"`` coordinates have (0, 0) at the center of the first pixel.
            ``"offset"`` values are displacements in pixels, which are added to each output point's
            own position. ``"normalized_offset"`` values are such displacements in the input's
            normalized units.
        antialias: Whether to avoid aliasing where the grid shrinks the image, by sampling
            downscaled versions of the image (a mipmap). This requires ``mode="bilinear"``.
        index: An integer tensor of shape (R,), where R is the number of grids. Grid r then samples
            `input[index[r]]`, as in `warp`, and the output has a batch size of R.

    Returns:
        A tensor of shape (N, C, H', W') or (N, C, D', H', W'), with the input's dtype and memory
        format.

    Raises:
        ValueError: If the shapes, dtypes or devices of the tensors do not match, or an option is
            invalid.
        IndexError: If an entry of `index` is negative, or not less than the number of images.

    Examples:
        >>> import torch
        >>> from stn.functional import grid_sample
        >>> row = torch.tensor([[[[0.0, 10.0]]]])
        >>> grid_sample(row, torch.tensor([[[[0.25, 0.0]]]]), coords="pixel").item()
        2.5
    """
    arguments.require_tensor("input", input)
    arguments.require_tensor("grid", grid)
    arguments.require_choice("coords", coords, COORDS)
    size = list(grid.shape)[1:-1]
    options = mode, padding_mode, align_corners, fill, antialias
    return _sample(input, grid, index, coords, size, *options)


@replayed
def warp(
    input: Tensor,
    theta: Tensor,
    size: int | Sequence[int] | None = None,
    *,
    mode: Mode | str = "bilinear",
    padding_mode: PaddingMode | str | Sequence[str] = "zeros",
    align_corners: bool = False,
    fill: float = 0.0,
    antialias: bool = False,
    index: Tensor | None = None,
) -> Tensor:
    """Resample images with affine or projective matrices.

    This computes ``grid_sample(input, affine_grid(theta, ...))`` in one pass, without storing the
    grid. If theta is the identity, the input's values are reproduced exactly, whereas torch's
    versions of those two functions add rounding errors.

    Args:
        input: Images of shape (N, C, H, W) or (N, C, D, H, W), with a dtype that `grid_sample`
            accepts.
        theta: Matrices that map output positions to input positions, in normalized coordinates from
            -1 to 1. Affine matrices have shape (N, 2, 3) or (N, 3, 4). Projective matrices have
            shape (N, 3, 3) or (N, 4, 4). If the input or theta has a batch size of 1, it is
            broadcast.
        size: The output's spatial size in pixels: one number, (H, W) or (D, H, W). The default is
            the input's size.
        mode: The interpolation: ``"nearest"``, ``"bilinear"`` or ``"bicubic"``.
        padding_mode: How to extend the image beyond its edges, as in `grid_sample`.
        align_corners: If true, -1 and 1 are the centers of the edge pixels. If false, they are the
            outer edges of those pixels.
        fill: The value outside the image with ``"zeros"`` padding.
        antialias: Whether to avoid aliasing where the image is shrunk, as in `grid_sample`.
        index: An integer tensor of shape (R,), where R is the number of matrices. Matrix r then
            samples `input[index[r]]`, and the output has a batch size of R. This lets many matrices
            read one image without copying it. With `antialias`, however, the downscaled versions of
            the image are copied for each matrix. On a GPU, checking the range of the indices
            synchronizes with the CPU.

    Returns:
        A tensor of shape (N, C, *size), with the input's dtype and memory format.

    Raises:
        ValueError: If the shapes, dtypes or devices of the tensors do not match, or an option is
            invalid.
        IndexError: If an entry of `index` is negative, or not less than the number of images.

    Examples:
        >>> import torch
        >>> from stn.functional import warp
        >>> mirror = torch.tensor([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])
        >>> warp(torch.tensor([[[[1.0, 2.0, 3.0]]]]), mirror).flatten().tolist()
        [3.0, 2.0, 1.0]

        Five regions of 7x7 pixels from two feature maps:

        >>> maps, theta = torch.rand(2, 64, 40, 40), 0.3 * torch.eye(2, 3).repeat(5, 1, 1)
        >>> warp(maps, theta, 7, index=torch.tensor([0, 0, 1, 0, 1])).shape
        torch.Size([5, 64, 7, 7])
    """
    arguments.require_tensor("input", input)
    arguments.require_tensor("theta", theta)
    if size is None or input.dim() not in (4, 5):
        size = list(input.shape)[2:]
    else:
        size = arguments.per_axis("size", size, input.dim() - 2)
    options = mode, padding_mode, align_corners, fill, antialias
    return _sample(input, theta, index, "matrix", size, *options)


@replayed
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Return the sampling grid of affine matrices, as `torch.nn.functional.affine_grid` does.

    Each grid point is ``theta @ (x, y[, z], 1)``, where (x, y[, z]) is the normalized position of
    an output pixel.

    Args:
        theta: Affine matrices of shape (N, 2, 3) or (N, 3, 4), which map output positions to input
            positions in normalized coordinates from -1 to 1.
        size: The shape of the output images, (N, C, H, W) or (N, C, D, H, W).
        align_corners: If true, -1 and 1 are the centers of the edge pixels. If false or None, they
            are the outer edges of those pixels.

    Returns:
        A grid of shape (N, H, W, 2) or (N, D, H, W, 3), with theta's dtype. Under autocast, a
        half-precision theta gives a float32 grid.

    Raises:
        ValueError: If theta is not floating-point, or its shape does not match `size`.

    Examples:
        >>> import torch
        >>> from stn.functional import affine_grid
        >>> affine_grid(torch.eye(2, 3)[None], (1, 1, 1, 2)).tolist()
        [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    arguments.require_tensor("theta", theta)
    shape = arguments.integers("size", size)
    if len(shape) not in (4, 5) or shape[1] < 1:
        arguments.refuse("size", "be (N, C, H, W) or (N, C, D, H, W), with C above 0", size)
    if theta.dim() == 3 and shape[0] != theta.shape[0]:
        arguments.refuse("size", f"start with theta's batch size, {theta.shape[0]}", size)
    if theta.dtype in HALVES and arguments.autocasting(theta):
        theta = theta.float()
    return affine_grid_op(theta, list(shape[2:]), _flag(align_corners))


def _flag(align_corners: bool | None) -> bool:
    if align_corners not in (None, False, True):
        arguments.refuse("align_corners", "be True, False or None", repr(align_corners))
    return bool(align_corners)


def _sample(
    input: Tensor,
    source: Tensor,
    index: Tensor | None,
    kind: str,
    size: list[int],
    mode: str,
    padding_mode: str | Sequence[str],
    align_corners: bool | None,
    fill: float,
    antialias: bool,
) -> Tensor:
    if isinstance(padding_mode, (tuple, list)):
        if len(padding_mode) != input.dim() - 2:
            arguments.refuse("padding_mode", "be one name, or one per spatial axis", padding_mode)
        for name in padding_mode:
            arguments.require_choice("padding_mode", name, PADDING_MODES)
        padding_mode = ",".join(padding_mode)
    if arguments.autocasting(input):
        input = arguments.float32_under_cpu_autocast(input)
        if input.dtype in HALVES and source.dtype == torch.float32:
            input = input.float()  # torch's autocast does the same on devices other than the CPU
        if source.dtype in HALVES:
            source = source.float()
    value = arguments.number("fill", fill)
    options = (kind, size, mode, padding_mode, _flag(align_corners), value)
    if index is not None:
        index = checked_index(index, input)
    if antialias:
        return sample_antialiased(input, source, Sampling(*options), index)  # type: ignore[arg-type]
    if index is not None:
        return sample_regions_op(input, source, index, *options)
    return sample_op(input, source, *options)
