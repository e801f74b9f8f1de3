"""Small test calls ("stand-ins") that launch the same CUDA kernel variant as a real call.

A variant is a kernel compiled for specific dtypes and options. A real call is unsuitable for
testing a variant, for two reasons. First, the call's values may hide errors: a spatial transformer
starts at the identity, and its first gradients are zero. Second, the call may be too large, because
the reference implementation needs many times the memory of the output. So a stand-in has seeded
random values and smaller sizes.

The choice of variant also depends on how much of the GPU a call fills. A stand-in's kernel is
therefore chosen as if the GPU were smaller in the same proportion as the tensors.

An operator needs special code in this module in only two cases. If the shape of one of its tensors
depends on other sizes, see `_shapes`. If normally distributed inputs do not suit it, see `_values`.
Both functions identify arguments by their names in the operator's schema.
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

_PREFERRED_ELEMENTS = 2**14  # the preferred size of the largest tensor in a small test call
_MAX_ELEMENTS = 2**22
# A test call keeps every dimension of up to this size unchanged, except for the batch size. The
# reason is that a kernel is often compiled for the exact value of a small size, such as 3 channels.
_SMALL = 8
_CEILINGS = [factor * 2**power for power in range(2, 14) for factor in (2, 3)]


class _Extent(NamedTuple):
    """A size that occurs in a call, together with the role of its dimension.

    A test call uses smaller sizes than the real call. Sizes with the same value and role are shrunk
    together, so that they stay equal. The batch size and the row length (the last spatial axis)
    have their own roles, so they can change even if another dimension has the same size.
    """

    role: str  # "batch", "row" or "other"
    value: int


# A dict from each large dimension size of a real call to the size that a small test call uses.
Sizes = dict[_Extent, int]


class StandIn(NamedTuple):
    """A small test call that launches the same compiled CUDA kernel as a real call."""

    # The call's arguments, by their names in the operator's schema. The tensors among them are
    # uninitialized and on the CPU.
    args: dict[str, Any]
    program: Program
    variants: Sequence[Variant]
    elements: int  # the number of elements in the call's largest tensor

    def inputs(self, seed: int, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """Return the input tensors filled with seeded random values, on the CPU and on `device`."""
        generator = torch.Generator().manual_seed(seed)
        on_cpu, on_device = [], []
        for name, like in self.args.items():
            if isinstance(like, Tensor):
                layout = like.shape, like.stride(), like.storage_offset()
                length = like.untyped_storage().nbytes() // like.itemsize
                # Write the values as raw bytes at their storage offsets. This works for every
                # dtype, and for tensors whose elements overlap in memory.
                memory = torch.zeros(length, like.itemsize, dtype=torch.uint8)
                values = _values(name, self.args, generator).to(
                    like.dtype, copy=True, memory_format=torch.contiguous_format
                )
                offsets = torch.arange(length).as_strided(*layout).flatten()
                memory[offsets] = values.view(-1).view(torch.uint8).view(-1, like.itemsize)
                on_cpu.append(memory.view(like.dtype).as_strided(*layout))
                on_device.append(memory.to(device, copy=True).view(like.dtype).as_strided(*layout))
        return on_cpu, on_device


def find(
    op: OperatorLike,
    args: Sequence[Any],
    outputs: Sequence[Tensor],
    real: Launches,
    wanted: Variant,
) -> StandIn | None:
    """Search for a small test call that launches the compiled kernel `wanted`.

    `op`, `args`, `outputs` and `real` describe the real call. The search tries smaller sizes for
    that call's tensors. It returns None if it finds no suitable sizes, although some may exist.
    """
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
    # The number of compile-time settings that differ between the kernel that a test call with these
    # sizes launches and the kernel that must be tested. It is infinite if the sizes are unusable.
    distance: float
    sizes: Sizes
    stand_in: StandIn | None = None


class _Search:
    """A search for small tensor sizes at which an operator launches the compiled kernel `wanted`.

    Finding out which kernel a call would launch is cheap and compiles nothing, so the search works
    by trial and error.
    """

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
        """Yield candidate sizes for a small test call, by limiting the real call's dimensions.

        Each dimension is reduced to about `ceiling`. The first `ceiling` gives tensors of up to
        about `_PREFERRED_ELEMENTS` elements. It is then raised step by step, until no dimension of
        the real call exceeds it.
        """

        def fits(ceiling: int) -> bool:
            counts = (math.prod(min(n, ceiling) for n in shape) for shape in self.shapes)
            return max(counts) <= _PREFERRED_ELEMENTS

        preferred = max(filter(fits, _CEILINGS), default=_SMALL)
        few_samples = {number: 2 for number in self.numbers if number.role == "batch"}
        for ceiling in (*_CEILINGS[_CEILINGS.index(preferred) :], _MAX_ELEMENTS):
            sizes = {number: _below(number.value, ceiling) for number in self.numbers}
            if ceiling > preferred:
                yield sizes | few_samples
            yield sizes
            if windows := self.two_windows():
                yield sizes | few_samples | windows
            if all(number.value <= ceiling for number in self.numbers):
                return

    def two_windows(self) -> Sizes:
        """For adaptive pooling, return smaller sizes that give two pooling windows per axis.

        The pooling windows keep their lengths, because the lengths determine which compiled kernel
        is launched.
        """
        sizes: Sizes = {}
        if counts := self.args.get("output_size"):
            sides = self.args.get("input_size") or self.args["input"].shape[2:]
            for count, side in zip(_numbers(counts, False), _numbers(sides, False), strict=True):
                if count.value > 2:
                    length, rest = divmod(side.value, count.value)
                    sizes |= {count: 2, side: 2 * length + (rest > 0)}
        return sizes

    def neighbors(self, sizes: Sizes) -> Iterator[Sizes]:
        """Return variations of `sizes`, for the search to try next.

        Each candidate changes either one size or two sizes. Two sizes are changed so that they have
        the same ratio as in the real call. The candidates are sorted by (new size / current size),
        so those that shrink a size the most come first.
        """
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
        """Shrink a test call that is too large, without changing which kernel it launches.

        Each of its sizes is reduced in turn, until the call is small enough.
        """
        for number in self.numbers:
            if best.stand_in and best.stand_in.elements > 4 * _PREFERRED_ELEMENTS:
                choices = {2, *(_below(number.value, ceiling) for ceiling in _CEILINGS)}
                smaller = (m for m in sorted(choices) if m < best.sizes[number])
                attempts = (self.attempt(best.sizes | {number: m}) for m in smaller)
                best = next((attempt for attempt in attempts if attempt.distance == 0), best)
        return best

    def attempt(self, sizes: Sizes) -> _Attempt:
        """Build a test call with these sizes, and compare its CUDA kernel with `self.wanted`.

        The choice of kernel can depend on how many threads the GPU can run at once, so GPUs of
        several sizes are simulated. The result is the attempt whose kernel is most similar to
        `self.wanted`.
        """
        best = _Attempt(math.inf, sizes)
        args: dict[str, Any] = self.args | {
            name: _resized(self.args[name], sizes, False) for name in self.lists
        }
        shapes = _shapes(args, sizes)
        if any(not 0 < math.prod(shape) <= _MAX_ELEMENTS for shape in shapes.values()):
            return best
        try:
            args |= {name: _laid_out_like(args[name], shape) for name, shape in shapes.items()}
            outputs = self.op.empty_outputs(list(args.values()))
        except (ValueError, RuntimeError):
            # Reject invalid sizes, such as an input that is smaller than a pooling window.
            return best
        counts = [tensor.numel() for tensor in outputs]
        if not all(0 < count <= _MAX_ELEMENTS for count in counts):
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
            # Stop at an exact match, or if the simulated GPU size has no effect on the kernel.
            if distance == 0 or (factor == 1 and len(planned) == 1):
                break
        return best


def _below(n: int, ceiling: int) -> int:
    """If `n` is larger than `ceiling`, reduce it to about `ceiling`, keeping `n % 8` unchanged.

    That remainder determines whether a kernel can use vector loads.
    """
    m = ceiling - (ceiling - n) % 8
    return min(n, m if m > 4 else m + 8)


def _numbers(values: Sequence[int], of_tensor: bool) -> list[_Extent]:
    is_grid = of_tensor and len(values) > 3 and values[-1] == len(values) - 2
    roles = {0: "batch" if of_tensor else "other", len(values) - 1 - is_grid: "row"}
    return [_Extent(roles.get(i, "other"), abs(n)) for i, n in enumerate(values)]


def _resized(values: Sequence[int], sizes: Sizes, of_tensor: bool) -> list[int]:
    pairs = zip(values, _numbers(values, of_tensor), strict=True)
    return [sizes.get(number, abs(n)) * (-1 if n < 0 else 1) for n, number in pairs]


def _windows(args: dict[str, Any]) -> Windows:
    return Windows(*(args[name] for name in Windows._fields))


def _shapes(args: dict[str, Any], sizes: Sizes) -> dict[str, list[int]]:
    """Return the shape of each tensor in `args`, after replacing the sizes that `sizes` lists.

    The non-tensor arguments in `args`, such as `image_size`, must already have the new sizes.
    """
    shapes = {
        name: _resized(t.shape, sizes, True) for name, t in args.items() if isinstance(t, Tensor)
    }
    # `index` has one entry for each grid or matrix in `source`.
    if "index" in shapes:
        shapes["index"] = shapes["source"][:1]
    for name, shape in shapes.items():
        if "input_size" in args:  # the operator is the backward pass of a pooling operator
            shape[2:] = [max(n, 0) for n in _windows(args).pooled(args["input_size"])]
        elif "image_size" in args and (name == "levels" or len(args) == 2):
            # This tensor holds all levels of a mipmap, flattened into one dimension.
            shape[2] = sum(map(math.prod, mipmap_sizes(args["image_size"])))
    return shapes


def _laid_out_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return an uninitialized tensor of the given shape whose memory layout imitates `tensor`.

    Both tensors have the same dimension order in memory, gaps in the same places, the same
    broadcast dimensions and the same memory alignment.
    """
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
    """Return random values that are valid for the tensor argument called `name`."""
    shape, dtype = args[name].shape, args[name].dtype

    def noise(*shape: int) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32) if dtype.itemsize > 4 else torch.float32
        return torch.randn(shape, generator=generator, dtype=wide)

    if name == "indices":
        return argmax(noise(*shape[:2], *args["input_size"]), _windows(args))
    if name == "index":
        images = args["images"] if "images" in args else args["input"].shape[0]
        return torch.randint(images, shape, generator=generator)
    if not (dtype.is_floating_point or dtype.is_complex):
        # Keep the values small enough for the sum of a pooling window to fit in 64 bits.
        limit = 1 if dtype == torch.bool else 2**40
        return torch.randint(-limit, limit, shape, generator=generator)
    values = noise(*shape)
    if name == "footprints":
        return 4 ** (values + 1)
    # `softness` must not be negative, because the kernel adds it to a term under a square root.
    if name == "softness":
        return values.abs()
    # With negative weights, the denominator of the edge directions could come close to zero.
    if name == "weights" and "image" in args:
        return values.abs()
    # Keep the matrix near the identity, so that it maps most voxels to points inside the image.
    if name == "matrix":
        return torch.eye(*shape) + 0.05 * values
    # For a joint histogram, put most values between 0 and 1, which is the range of its bins.
    if "weights" in args and name in ("a", "b"):
        return 0.5 + 0.3 * values
    if name not in ("source", "grid"):
        return values
    # Choose coordinates so that most points fall inside the image and some fall outside.
    if args["kind"] == "matrix":
        values[:, shape[2] - 1 :] /= 3  # keeps a projective matrix's denominator away from zero
        return torch.eye(*shape[1:]) + 0.25 * values
    if args["kind"] == "pixel":
        size = args["image_size"] if "image_size" in args else args["input"].shape[2:]
        return (0.5 + 0.35 * values) * torch.tensor([*reversed(size)])
    return values * (2 if args["kind"] == "offset" else 0.7)
