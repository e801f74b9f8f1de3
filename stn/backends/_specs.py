"""The options of each family of operators, in the form that kernels and twins both work from.

Sizes may be symbolic while a model is being compiled or exported.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from stn._base.sizes import are_fixed, largest
from stn.backends._params import Padding

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
COORDS = ("normalized", "pixel", "offset", "normalized_offset")
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALVES)

Number = int | float | complex


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def pixels_per_unit(size: int, align_corners: bool) -> float:
    return (size - 1) / 2 if align_corners else size / 2


class Sampling(NamedTuple):
    """Everything about a call of the sampler but its tensors. Sizes are in tensor order."""

    kind: str  # one of COORDS, or "matrix"
    size: Sequence[int]  # of the output
    mode: str
    padding_mode: str  # one name, or one per axis in (x, y, z) order, with commas between
    align_corners: bool
    fill: Number

    @property
    def is_relative(self) -> bool:
        """Whether a grid's entry is added to its point's own position."""
        return self.kind in ("offset", "normalized_offset")

    def padding(self) -> list[Padding]:
        """Each axis's rule, x first."""
        rules = {
            "zeros": Padding.CONSTANT,
            "border": Padding.REPLICATE,
            "reflection": Padding.REFLECT if self.align_corners else Padding.SYMMETRIC,
            "circular": Padding.CIRCULAR,
        }
        names = self.padding_mode.split(",")
        return [rules[name] for name in (names * len(self.size) if len(names) == 1 else names)]

    def scale_and_shift(self, image_size: Sequence[int]) -> tuple[list[float], list[float]]:
        """From the source's coordinates to pixels, x first."""
        if self.kind in ("pixel", "offset"):
            return [1.0] * len(image_size), [0.0] * len(image_size)
        return (
            [pixels_per_unit(n, self.align_corners) for n in reversed(image_size)],
            [0.0 if self.is_relative else (n - 1) / 2 for n in reversed(image_size)],
        )

    def units(self) -> list[float]:
        """Output pixels per normalized unit, x first. An axis of size 1 has only position 0."""
        sides = [largest(n, 2) if self.align_corners else n for n in reversed(self.size)]
        units = [pixels_per_unit(n, self.align_corners) for n in sides]
        return [unit or 1.0 if are_fixed(unit) else unit for unit in units]

    def factors(self, image_size: Sequence[int]) -> list[list[float]]:
        """What theta's entries are multiplied by to work in pixels."""
        scale, _ = self.scale_and_shift(image_size)
        return [[row / column for column in (*self.units(), 1.0)] for row in (*scale, 1.0)]

    def use_double(self, image_size: Sequence[int], *dtypes: torch.dtype) -> bool:
        """Whether float32 is too coarse: for the tensors, or to tell pixels apart."""
        sizes = [n for n in (*self.size, *image_size) if isinstance(n, int)]
        return torch.float64 in dtypes or any(n > 2**21 for n in sizes)


class Windows(NamedTuple):
    """Pooling windows, with one entry per spatial axis in tensor order.

    They are adaptive if ``output_size`` is given, and the other lists are then empty.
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
        """(kernel size, stride, padding, dilation) of each axis of regular windows."""
        return list(zip(self.kernel_size, self.stride, self.padding, self.dilation, strict=True))

    def pooled(self, size: Sequence[int]) -> list[int]:
        """The output's spatial size."""
        if self.output_size:
            return list(self.output_size)
        result = []
        for n, (kernel, stride, padding, dilation) in zip(size, self.axes(), strict=True):
            room = n + 2 * padding - dilation * (kernel - 1) - 1
            count = (room + (stride - 1 if self.ceil_mode else 0)) // stride + 1
            if self.ceil_mode and (count - 1) * stride >= n + padding:
                count -= 1  # no window starts in the far padding
            result.append(count)
        return result


class PadAxis(NamedTuple):
    """A `MapAxis`."""

    size: int
    out: int
    before: int
    stride: int

    @property
    def whole(self) -> bool:
        return self.size == self.out and self.before == 0


def pad_amounts(rank: int, pad: Sequence[int]) -> list[tuple[int, int]]:
    """(before, after) for every dimension, from torch's list that starts at the last."""
    pairs = [(pad[i], pad[i + 1]) for i in range(len(pad) - 2, -1, -2)]
    return [(0, 0)] * (rank - len(pairs)) + pairs


def mipmap_sizes(size: Sequence[int]) -> list[list[int]]:
    """Each halving of an image, down to one pixel."""
    sizes = []
    while any(n > 1 for n in size):
        size = [(n + 1) // 2 for n in size]
        sizes.append(size)
    return sizes
