"""Small calls with seeded values that launch the same CUDA variant as a real call.

A call's own values won't do for a check: a transformer starts at the identity, and its first
gradients are zero. Nor may its size, as a twin takes many times its output's memory. So the call's
large numbers are replaced by small ones, and the planners are told that the GPU is as much smaller.

An operator needs a rule here only if a tensor's shape follows from other sizes (`_shapes`), or
normal noise doesn't suit it (`_values`). The rules go by the names in its schema.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stn.backends._cuda._backend import Launches, SmallerGpu
from stn.backends._cuda._launch import Variant
from stn.backends._program import ALIGNMENT, Program
from stn.backends._specs import Windows, mipmap_sizes
from stn.backends.reference.pool import argmax
from stn.functional._ops.interface import OperatorLike

_USUAL_ELEMENTS = 2**14  # of a stand-in's largest tensor
_MOST_ELEMENTS = 2**22
_SMALL = 8  # numbers up to this are often constants of a variant, so they stay
_CEILINGS = [factor * 2**power for power in range(2, 14) for factor in (2, 3)]


class _Number(NamedTuple):
    """Equal sizes must stay equal, but a cube's row may change without its other sides."""

    role: str  # "batch", "row" or "other"
    value: int


Sizes = dict[_Number, int]  # from the call's large numbers to what replaces them


class StandIn(NamedTuple):
    args: dict[str, Any]  # by their names in the schema; the tensors are empty, and on the CPU
    program: Program
    variants: Sequence[Variant]
    elements: int  # of its largest tensor

    def inputs(self, seed: int, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """Its tensors with values, on the CPU and on the device."""
        generator = torch.Generator().manual_seed(seed)
        here, there = [], []
        for name, like in self.args.items():
            if isinstance(like, Tensor):
                layout = like.shape, like.stride(), like.storage_offset()
                length = like.untyped_storage().nbytes() // like.itemsize
                # By way of bytes and places, which suits any dtype, and elements that overlap.
                memory = torch.zeros(length, like.itemsize, dtype=torch.uint8)
                values = _values(name, self.args, generator).to(
                    like.dtype, copy=True, memory_format=torch.contiguous_format
                )
                places = torch.arange(length).as_strided(*layout).flatten()
                memory[places] = values.view(-1).view(torch.uint8).view(-1, like.itemsize)
                here.append(memory.view(like.dtype).as_strided(*layout))
                there.append(memory.to(device, copy=True).view(like.dtype).as_strided(*layout))
        return here, there


def find(
    op: OperatorLike,
    args: Sequence[Any],
    outputs: Sequence[Tensor],
    real: Launches,
    wanted: Variant,
) -> StandIn | None:
    """A stand-in that launches `wanted`, unless none is small enough."""
    search = _Search(op, args, outputs, real, wanted)
    best = _Attempt(math.inf, {})
    for sizes in search.guesses():
        best = min(best, search.attempt(sizes), key=lambda attempt: attempt.distance)
        if best.distance == 0:
            break
    while best.distance > 0:
        attempts = map(search.attempt, search.neighbors(best.sizes or next(search.guesses())))
        nearer = next((attempt for attempt in attempts if attempt.distance < best.distance), None)
        if nearer is None:
            return None
        best = nearer
    return search.trimmed(best).stand_in


class _Attempt(NamedTuple):
    distance: float  # in how many settings it misses the wanted variant
    sizes: Sizes
    stand_in: StandIn | None = None


class _Search:
    """Planning is cheap and compiles nothing, so sizes are simply tried."""

    def __init__(
        self,
        op: OperatorLike,
        args: Sequence[Any],
        outputs: Sequence[Tensor],
        real: Launches,
        wanted: Variant,
    ) -> None:
        self.op, self.real, self.wanted = op, real, wanted
        declared = [entry.split() for entry in op.schema[1 : op.schema.index(")")].split(",")]
        self.args = {name: arg for (_, name), arg in zip(declared, args, strict=True)}
        self.lists = [name for kind, name in declared if kind == "SymInt[]"]
        self.shapes = [tensor.shape for tensor in (*args[: op.count], *outputs)]
        found = {n for shape in self.shapes[: op.count] for n in _numbers(shape, of_tensor=True)}
        found |= {n for name in self.lists for n in _numbers(self.args[name], of_tensor=False)}
        self.numbers = sorted(n for n in found if n.value > (2 if n.role == "batch" else _SMALL))

    def guesses(self) -> Iterator[Sizes]:
        """All numbers under one ceiling, which rises from the usual until none is above it."""

        def fits(ceiling: int) -> bool:
            counts = (math.prod(min(n, ceiling) for n in shape) for shape in self.shapes)
            return max(counts) <= _USUAL_ELEMENTS

        usual = max(filter(fits, _CEILINGS), default=_SMALL)
        few_samples = {number: 2 for number in self.numbers if number.role == "batch"}
        for ceiling in (*_CEILINGS[_CEILINGS.index(usual) :], _MOST_ELEMENTS):
            sizes = {number: _below(number.value, ceiling) for number in self.numbers}
            if ceiling > usual:
                yield sizes | few_samples
            yield sizes
            if windows := self.two_windows():
                yield sizes | few_samples | windows
            if all(number.value <= ceiling for number in self.numbers):
                return

    def two_windows(self) -> Sizes:
        """An adaptive pool's variant follows its windows' lengths, so those must stay."""
        sizes: Sizes = {}
        if counts := self.args.get("output_size"):
            sides = self.args.get("input_size") or self.args["input"].shape[2:]
            for count, side in zip(_numbers(counts, False), _numbers(sides, False), strict=True):
                if count.value > 2:
                    length, rest = divmod(side.value, count.value)
                    sizes |= {count: 2, side: 2 * length + (rest > 0)}
        return sizes

    def neighbors(self, sizes: Sizes) -> Iterator[Sizes]:
        """With one number changed, or two that keep their ratio; the smallest first."""
        changes: list[Sizes] = []
        for number in self.numbers:
            n = number.value
            choices = {_below(n, ceiling) for ceiling in _CEILINGS} | {*range(2, min(n, 25)), n}
            choices |= {n // part for part in range(2, 33) if n % part == 0}
            changes += [{number: m} for m in choices if m != sizes[number]]
            for other in self.numbers:
                if other.role == number.role and other.value < n and n % other.value == 0:
                    changes += [{other: m, number: m * n // other.value} for m in (2, _SMALL)]
        changes.sort(key=lambda change: max(m / sizes[number] for number, m in change.items()))
        return (sizes | change for change in changes)

    def trimmed(self, best: _Attempt) -> _Attempt:
        """If some numbers had to stay large, others may shrink to make up for it."""
        for number in self.numbers:
            if best.stand_in and best.stand_in.elements > 4 * _USUAL_ELEMENTS:
                choices = {2, *(_below(number.value, ceiling) for ceiling in _CEILINGS)}
                smaller = (m for m in sorted(choices) if m < best.sizes[number])
                attempts = (self.attempt(best.sizes | {number: m}) for m in smaller)
                best = next((attempt for attempt in attempts if attempt.distance == 0), best)
        return best

    def attempt(self, sizes: Sizes) -> _Attempt:
        """The stand-in of these sizes, on that share of the GPU which brings it nearest."""
        best = _Attempt(math.inf, sizes)
        args: dict[str, Any] = self.args | {
            name: _resized(self.args[name], sizes, False) for name in self.lists
        }
        shapes = _shapes(args, sizes)
        if any(not 0 < math.prod(shape) <= _MOST_ELEMENTS for shape in shapes.values()):
            return best
        try:
            args |= {name: _laid_out_like(args[name], shape) for name, shape in shapes.items()}
            outputs = self.op.empty_outputs(list(args.values()))
        except (ValueError, RuntimeError):  # such as a window that no longer fits
            return best
        counts = [tensor.numel() for tensor in outputs]
        if not all(0 < count <= _MOST_ELEMENTS for count in counts):
            return best

        elements = max(*counts, *map(math.prod, shapes.values()))
        scale = elements / max(map(math.prod, self.shapes))
        planned = set()
        for factor in (scale, 0, 1, *(scale * 2**power for power in (-1, 1, -2, 2, -3, 3))):
            gpu = SmallerGpu(self.real.gpu, factor, self.wanted)
            program, launches = self.op.program(list(args.values()), outputs, gpu.backend())
            assert launches is not None
            distance = min(map(self.wanted.distance_to, launches.variants))
            if distance < best.distance:
                stand_in = StandIn(args, program, launches.variants, elements)
                best = _Attempt(distance, sizes, stand_in)
            planned.add(tuple(launches.variants))
            if distance == 0 or (factor == 1 and len(planned) == 1):  # no share changes the plan
                break
        return best


def _below(n: int, ceiling: int) -> int:
    """About the ceiling, if `n` is larger, but with the remainder that decides on vectors."""
    m = ceiling - (ceiling - n) % 8
    return min(n, m if m > 4 else m + 8)


def _numbers(values: Sequence[int], of_tensor: bool) -> list[_Number]:
    is_grid = of_tensor and len(values) > 3 and values[-1] == len(values) - 2
    roles = {0: "batch" if of_tensor else "other", len(values) - 1 - is_grid: "row"}
    return [_Number(roles.get(i, "other"), abs(n)) for i, n in enumerate(values)]


def _resized(values: Sequence[int], sizes: Sizes, of_tensor: bool) -> list[int]:
    pairs = zip(values, _numbers(values, of_tensor), strict=True)
    return [sizes.get(number, abs(n)) * (-1 if n < 0 else 1) for n, number in pairs]


def _windows(args: dict[str, Any]) -> Windows:
    return Windows(*(args[name] for name in Windows._fields))


def _shapes(args: dict[str, Any], sizes: Sizes) -> dict[str, list[int]]:
    """Each tensor's shape, given options that have been resized."""
    shapes = {
        name: _resized(t.shape, sizes, True) for name, t in args.items() if isinstance(t, Tensor)
    }
    for name, shape in shapes.items():
        if "input_size" in args:  # the gradient of a pool
            shape[2:] = [max(n, 0) for n in _windows(args).pooled(args["input_size"])]
        elif "image_size" in args and (name == "levels" or len(args) == 2):  # a mipmap
            shape[2] = sum(map(math.prod, mipmap_sizes(args["image_size"])))
    return shapes


def _laid_out_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor with the same order of dimensions, gaps, repeats and alignment."""
    strides, old_span, span = list(tensor.stride()), 1, 1
    for dim in sorted(range(tensor.dim()), key=lambda d: (strides[d], tensor.shape[d])):
        stride = strides[dim]
        if stride == old_span:
            strides[dim] = span
        elif stride > old_span:
            strides[dim] = span + 1 + (stride - span - 1) % ALIGNMENT
        else:
            strides[dim] = min(stride, span + stride % ALIGNMENT)
        if tensor.shape[dim] > 1:
            old_span = max(old_span, stride * tensor.shape[dim])
            span = max(span, strides[dim] * shape[dim])
    offset = int(tensor.data_ptr() % ALIGNMENT != 0)
    length = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return torch.empty(length, dtype=tensor.dtype, device="cpu").as_strided(shape, strides, offset)


def _values(name: str, args: dict[str, Any], generator: torch.Generator) -> Tensor:
    shape, dtype = args[name].shape, args[name].dtype

    def noise(*shape: int) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32) if dtype.itemsize > 4 else torch.float32
        return torch.randn(shape, generator=generator, dtype=wide)

    if name == "indices":
        return argmax(noise(*shape[:2], *args["input_size"]), _windows(args))
    if not (dtype.is_floating_point or dtype.is_complex):
        reach = 1 if dtype == torch.bool else 2**40  # a pool's sum of these fits into 64 bits
        return torch.randint(-reach, reach, shape, generator=generator)
    values = noise(*shape)
    if name == "footprints":
        return 4 ** (values + 1)
    if name == "softness":  # it is added under a square root
        return values.abs()
    if name == "matrix":  # most displaced voxels should stay inside the image
        return torch.eye(*shape) + 0.05 * values
    if "weights" in args and name in ("a", "b"):  # a histogram's bins lie between 0 and 1
        return 0.5 + 0.3 * values
    if name not in ("source", "grid"):
        return values
    # Most points should fall on the image, and some beside it.
    if args["kind"] == "matrix":
        values[:, shape[2] - 1 :] /= 3  # keeps a projective matrix's horizon away
        return torch.eye(*shape[1:]) + 0.25 * values
    if args["kind"] == "pixel":
        size = args["image_size"] if "image_size" in args else args["input"].shape[2:]
        return (0.5 + 0.35 * values) * torch.tensor([*reversed(size)])
    return values * (2 if args["kind"] == "offset" else 0.7)
