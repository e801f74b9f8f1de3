"""The options of the sampling, pooling and padding operators.

The compiled kernels and the reference implementations in PyTorch both use these definitions.

Sizes may be symbolic while a model is being compiled or exported.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from stn._base.sizes import are_constant, largest
from stn.backends._params import Padding

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
COORDS = ("normalized", "pixel", "offset", "normalized_offset")
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)

Number = int | float | complex


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype to compute in: float32 for half precision, otherwise `dtype` itself."""
    return torch.float32 if dtype in HALVES else dtype


def pixels_per_unit(size: int, align_corners: bool) -> float:
    return (size - 1) / 2 if align_corners else size / 2


class Sampling(NamedTuple):
    """The non-tensor arguments of a `grid_sample` or `warp` call."""

    # The kind of coordinates in the grid, such as "pixel" (see COORDS). It is "matrix" if a matrix
    # is given instead of a grid.
    kind: str
    size: Sequence[int]  # the output's spatial size, in tensor order: (H, W) or (D, H, W)
    mode: str
    padding_mode: str  # one mode for all axes, or comma-separated modes in (x, y, z) order
    align_corners: bool
    fill: Number

    @property
    def is_relative(self) -> bool:
        """Whether the grid holds offsets that are added to each output pixel's own position."""
        return self.kind in ("offset", "normalized_offset")

    def padding(self) -> list[Padding]:
        """Return the padding rule of each axis, in (x, y, z) order."""
        rules = {
            "zeros": Padding.CONSTANT,
            "border": Padding.REPLICATE,
            "reflection": Padding.REFLECT if self.align_corners else Padding.SYMMETRIC,
            "circular": Padding.CIRCULAR,
        }
        names = self.padding_mode.split(",")
        return [rules[name] for name in (names * len(self.size) if len(names) == 1 else names)]

    def scale_and_shift(self, image_size: Sequence[int]) -> tuple[list[float], list[float]]:
        """Return the scale and shift from grid values to pixel coordinates, in (x, y, z) order."""
        if self.kind in ("pixel", "offset"):
            return [1.0] * len(image_size), [0.0] * len(image_size)
        return (
            [pixels_per_unit(n, self.align_corners) for n in reversed(image_size)],
            [0.0 if self.is_relative else (n - 1) / 2 for n in reversed(image_size)],
        )

    def units(self) -> list[float]:
        """Return the number of output pixels per normalized unit, in (x, y, z) order.

        Normalized coordinates run from -1 to 1, so an axis is two units long. If `align_corners` is
        true, the result for an axis of size 1 would be 0. A nonzero value is returned instead, so
        that callers can divide by the result. The exact value does not matter, because the only
        coordinate on such an axis is 0.
        """
        sides = [largest(n, 2) if self.align_corners else n for n in reversed(self.size)]
        units = [pixels_per_unit(n, self.align_corners) for n in sides]
        return [unit or 1.0 if are_constant(unit) else unit for unit in units]

    def factors(self, image_size: Sequence[int]) -> list[list[float]]:
        """Return the factors that convert a transformation matrix from normalized units to pixels.

        The result has one factor for each matrix entry. Multiply the entry by its factor.
        """
        scale, _ = self.scale_and_shift(image_size)
        return [[row / column for column in (*self.units(), 1.0)] for row in (*scale, 1.0)]

    def use_double(self, image_size: Sequence[int], *dtypes: torch.dtype) -> bool:
        """Return whether to compute coordinates in float64.

        Float64 is needed if one of `dtypes` is float64. It is also needed if an axis is so long
        that float32 cannot represent positions between its pixels.
        """
        sizes = [n for n in (*self.size, *image_size) if isinstance(n, int)]
        return torch.float64 in dtypes or any(n > 2**21 for n in sizes)


class Windows(NamedTuple):
    """The size and placement of a pooling operator's windows.

    Each list has one entry per spatial axis, in the order (H, W) or (D, H, W).

    For adaptive pooling, ``output_size`` is given and the other lists are empty.
    """

    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool
    output_size: Sequence[int]

    @property
    def ndim(self) -> int:
        return len(self.output_size) or len(self.kernel_size)

    def axes(self) -> list[tuple[int, int, int, int]]:
        """Return (kernel size, stride, padding, dilation) for each axis of a non-adaptive pool."""
        return list(zip(self.kernel_size, self.stride, self.padding, self.dilation, strict=True))

    def pooled(self, size: Sequence[int]) -> list[int]:
        """Return the output's spatial size for an input of the given spatial size."""
        if self.output_size:
            return list(self.output_size)
        result = []
        for n, (kernel, stride, padding, dilation) in zip(size, self.axes(), strict=True):
            last_start = n + 2 * padding - dilation * (kernel - 1) - 1
            count = (last_start + (stride - 1 if self.ceil_mode else 0)) // stride + 1
            if self.ceil_mode and (count - 1) * stride >= n + padding:
                count -= 1  # the last window must not start in the padding after the input
            result.append(count)
        return result


class PadAxis(NamedTuple):
    """The parameters of `pad` or `flip` for one tensor axis.

    `size` is the input length, `out` is the output length, and `before` is the amount of padding at
    the start. `stride` is the input's stride. It is negated if the axis is flipped. The matching
    C++ struct is `MapAxis` in ``kernels/common/params.h``.
    """

    size: int
    out: int
    before: int
    stride: int

    @property
    def whole(self) -> bool:
        return self.size == self.out and self.before == 0


def pad_amounts(rank: int, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Convert the `pad` list of `F.pad` to a (before, after) pair for every dimension.

    `pad` starts at the last dimension, and the result starts at the first.
    """
    pairs = [(pad[i], pad[i + 1]) for i in range(len(pad) - 2, -1, -2)]
    return [(0, 0)] * (rank - len(pairs)) + pairs


def mipmap_sizes(size: Sequence[int]) -> list[list[int]]:
    """Return the sizes that result from halving `size` repeatedly, down to one pixel.

    These are the sizes of the mipmap levels. `size` itself is not included.
    """
    sizes = []
    while any(n > 1 for n in size):
        size = [(n + 1) // 2 for n in size]
        sizes.append(size)
    return sizes
