"""grid_sample, affine_grid and warp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stn.backends._specs import COORDS, HALVES, Sampling
from stn.functional import _arguments as arguments
from stn.functional._antialias import sample_antialiased
from stn.functional._ops.affine_grid import affine_grid_op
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
) -> Tensor:
    """Read ``input`` at the points of ``grid``: ``output[n, c, p] = input[n, c](grid[n, p])``.

    It is torch's function, with more options. Unlike torch's, a NaN coordinate gives NaN at that
    point alone, a huge one gives the padding, and half precision is computed in float32.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W). Floating, or uint8; in nearest mode, any integer
            or bool.
        grid: (N, H', W', 2) or (N, D', H', W', 3), holding (x, y[, z]). Either N may be 1.
        mode: On volumes, ``"bilinear"`` is trilinear and ``"bicubic"`` is tricubic.
        padding_mode: What lies outside the image. A sequence gives one per axis, x first.
        align_corners: Whether -1 and 1 are the outer pixels' centers, not their outer edges.
        fill: Replaces the zeros of ``"zeros"`` padding.
        coords: ``"pixel"`` puts (0, 0) at the first pixel's center. ``"offset"`` is in pixels too,
            and is added to each output point's own position. ``"normalized_offset"`` is the same
            in the input's normalized units.
        antialias: Where the grid shrinks the image, read a mipmap. Linear mode only.

    Returns:
        (N, C, H', W') or (N, C, D', H', W'), in the input's dtype and memory format.

    Examples:
        >>> row = torch.tensor([[[[0.0, 10.0]]]])
        >>> grid_sample(row, torch.tensor([[[[0.25, 0.0]]]]), coords="pixel").item()
        2.5
    """
    arguments.require_tensor("input", input)
    arguments.require_tensor("grid", grid)
    arguments.require_choice("coords", coords, COORDS)
    size = list(grid.shape)[1:-1]
    return _sample(input, grid, coords, size, mode, padding_mode, align_corners, fill, antialias)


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
) -> Tensor:
    """``grid_sample(input, affine_grid(theta, ...))`` in one pass, with no grid in memory.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W).
        theta: Maps output to input in normalized coordinates: (N, 2, 3) or (N, 3, 4) if affine,
            (N, 3, 3) or (N, 4, 4) if projective. Either N may be 1.
        size: The output's spatial size, by default the input's.

    ``mode``, ``padding_mode``, ``align_corners``, ``fill`` and ``antialias`` are as in
    `grid_sample`. Unlike torch's two calls, it returns the input exactly under the identity.

    Returns:
        (N, C, *size), in the input's dtype and memory format.

    Examples:
        >>> mirror = torch.tensor([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])
        >>> warp(torch.tensor([[[[1.0, 2.0, 3.0]]]]), mirror).flatten().tolist()
        [3.0, 2.0, 1.0]
    """
    arguments.require_tensor("input", input)
    arguments.require_tensor("theta", theta)
    if size is None or input.dim() not in (4, 5):
        size = list(input.shape)[2:]
    else:
        size = arguments.per_axis("size", size, input.dim() - 2)
    return _sample(input, theta, "matrix", size, mode, padding_mode, align_corners, fill, antialias)


@replayed
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid ``theta @ (x, y[, z], 1)`` over the output's normalized coordinates, as torch's.

    Args:
        theta: (N, 2, 3) or (N, 3, 4).
        size: The output image's shape, (N, C, H, W) or (N, C, D, H, W).
        align_corners: As in `grid_sample`.

    Returns:
        (N, H, W, 2) or (N, D, H, W, 3), in theta's dtype. Under autocast, float32 at least.

    Examples:
        >>> affine_grid(torch.eye(2, 3)[None], (1, 1, 1, 2)).tolist()
        [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    arguments.require_tensor("theta", theta)
    shape = arguments.integers("size", size)
    if len(shape) not in (4, 5) or shape[1] < 1:
        arguments.refuse("size", "be (N, C, H, W) or (N, C, D, H, W), with C above 0", size)
    if theta.dim() == 3 and shape[0] != theta.shape[0]:
        arguments.refuse("size", f"start with theta's batch, {theta.shape[0]}", size)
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
        input = arguments.single_under_cpu_autocast(input)
        if input.dtype in HALVES and source.dtype == torch.float32:
            input = input.float()  # as torch promotes on other devices
        if source.dtype in HALVES:
            source = source.float()
    value = arguments.number("fill", fill)
    options = (kind, size, mode, padding_mode, _flag(align_corners), value)
    if antialias:
        return sample_antialiased(input, source, Sampling(*options))  # type: ignore[arg-type]
    return sample_op(input, source, *options)
