"""The operators of `warp` and `grid_sample` with an `index` argument.

The index says which image each grid or matrix reads. Many output regions can then read the same
image without a copy of it. The kernels are the same as in `sample.py`. Before the kernels run, the
module `index.py` raises an error if an entry of the index is out of range. The kernels also clamp
each entry to the valid range.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from stn.backends._params import SampleParams
from stn.backends._specs import FLOATS, Sampling, accumulator
from stn.backends.reference import sample as reference
from stn.functional import _arguments as arguments
from stn.functional._arguments import refuse
from stn.functional._ops import derivatives
from stn.functional._ops.layout import contiguous_copies, empty, is_channels_last
from stn.functional._ops.operator import Copies, Operator
from stn.functional._ops.sample import (
    OPTIONS,
    check_sampling,
    describe_sampling,
    required_copies,
    sample_op,
    sample_source_grad_op,
)


def _check(
    shape: Sequence[int], dtype: torch.dtype, source: Tensor, index: Tensor, spec: Sampling
) -> None:
    """Validate the arguments of a sampling call. `shape` and `dtype` describe the input images.

    Only the shape and dtype of `index` are checked, not its values.
    """
    check_sampling([1, *shape[1:]] if shape else shape, dtype, source, spec)
    arguments.require_dtype("index", index, (torch.int64,))
    if index.dim() != 1 or index.shape[0] != source.shape[0]:
        name = "matrix" if spec.kind == "matrix" else "grid"
        expected = f"have one entry for each {name}, which is shape ({source.shape[0]},)"
        refuse("index", expected, f"shape {tuple(index.shape)}")


def _check_grad(
    grad: Tensor, shape: Sequence[int], source: Tensor, index: Tensor, spec: Sampling
) -> None:
    arguments.require_dtype("grad", grad, FLOATS)
    _check(shape, grad.dtype, source, index, spec)
    arguments.require_shape("grad", grad, [source.shape[0], shape[1], *spec.size])


def _gathered(input: Tensor, index: Tensor) -> Tensor:
    """Return `input[index]`: a copy of the image that each entry of `index` selects."""
    # torch has no index_select for uint16, uint32 or uint64, so view them as signed integers.
    signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    if input.dtype in signed:
        return input.view(signed[input.dtype]).index_select(0, index).view(input.dtype)
    return input.index_select(0, index)


def _merge_mapped(size: int, dims: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Merge vmap's dimension into the first dimension of each tensor."""
    return [
        derivatives.merge_batches(size, [dim], [tensor])[0][0]
        for dim, tensor in zip(dims, tensors, strict=True)
    ]


def _count_regions(source: Tensor, dim: int | None) -> int:
    """Return the number of grids or matrices in `source`, ignoring vmap's dimension `dim`."""
    return source.shape[1 if dim == 0 else 0]


def _into_merged(index: Tensor, size: int, images: int) -> Tensor:
    """Adjust an image index for vmap, which joins `size` batches of images into one batch.

    `images` is the number of images in each batch. The index entries that belong to batch k are
    increased by `k * images`.
    """
    starts = images * torch.arange(size, device=index.device)
    return (index.unflatten(0, (size, index.shape[0] // max(size, 1))) + starts[:, None]).flatten()


def _merge_images(size: int, dim: int | None, input: Tensor, index: Tensor) -> list[Tensor]:
    """Merge vmap's dimension `dim` into the images' batch, and adjust `index` to match.

    `size` is the length of that dimension. If `dim` is None, vmap does not map over the images, and
    `input` and `index` are returned unchanged.
    """
    if dim is None:
        return [input, index]
    input = input.movedim(dim, 0)
    return [input.flatten(0, 1), _into_merged(index, size, input.shape[1])]


@final
class SampleRegions(Operator):
    name = kernel = "sample_regions"
    schema = f"(Tensor input, Tensor source, Tensor index, {OPTIONS}) -> Tensor"
    tensors = ("input", "grid or theta", "index")
    by_batch = False

    def check(self, input: Tensor, source: Tensor, index: Tensor, *options: Any) -> None:
        _check(input.shape, input.dtype, source, index, Sampling(*options))

    def allocate(self, input: Tensor, source: Tensor, _: Tensor, *options: Any) -> Tensor:
        shape = [source.shape[0], input.shape[1], *Sampling(*options).size]
        return empty(input, shape, is_channels_last(input))

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        _, source, index, *options = args
        return required_copies(source, Sampling(*options)) | contiguous_copies(index=index)

    def describe(self, output: Tensor, *args: Any) -> SampleParams:
        input, source, _, *options = args
        return describe_sampling(input, source, output, Sampling(*options))

    def reference(self, input: Tensor, source: Tensor, index: Tensor, *options: Any) -> Tensor:
        return sample_op.reference(_gathered(input, index), source, *options)

    def exported(self, input: Tensor, source: Tensor, index: Tensor, *options: Any) -> Tensor:
        return sample_op.exported(_gathered(input, index), source, *options)

    def backward(
        self, grad: Tensor, needed: Sequence[bool], kept: Sequence[Tensor], saved_options: Any
    ) -> Sequence[Tensor | None]:
        (input, source, index), grads = kept, [None, None, None]
        if needed[0]:
            layout = input.shape[0], list(input.shape[2:]), is_channels_last(input)
            grads[0] = regions_image_grad_op(grad, source, index, *layout, *saved_options)
        if needed[1]:
            grads[1] = regions_source_grad_op(grad, input, source, index, *saved_options)
        return grads

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Tensor:
        input, source, index, *options = args
        regions = _count_regions(source, dims[1])
        source, index = _merge_mapped(size, dims[1:], (source, index))
        input, index = _merge_images(size, dims[0], input, index)
        return self(input, source, index, *options).unflatten(0, (size, regions))


@final
class RegionsImageGrad(Operator):
    name = kernel = "sample_regions_image_grad"
    schema = (
        "(Tensor grad, Tensor source, Tensor index, SymInt images, SymInt[] image_size, "
        f"bool channels_last, {OPTIONS}) -> Tensor"
    )
    tensors = ("grad", "source", "index")
    by_batch = False

    def check(self, *args: Any) -> None:
        grad, source, index, images, image_size, _, *options = args
        shape = [images, *grad.shape[1:2], *image_size]
        _check_grad(grad, shape, source, index, Sampling(*options))
        if images < 0:
            refuse("images", "not be negative", images)
        arguments.require_output_size("image_size", shape)

    def allocate(self, *args: Any) -> Tensor:
        grad, _, _, images, image_size, channels_last, *_ = args
        return empty(grad, [images, grad.shape[1], *image_size], channels_last)

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        grad, source, index, _, _, _, *options = args
        return required_copies(source, Sampling(*options), grad) | contiguous_copies(index=index)

    def describe(self, output: Tensor, *args: Any) -> SampleParams:
        grad, source, _, _, _, _, *options = args
        return describe_sampling(output, source, grad, Sampling(*options))

    def reference(self, *args: Any) -> Tensor:
        grad, source, index, images, image_size, _, *options = args
        wide = grad.to(accumulator(grad.dtype))
        per_region = reference.image_grad(wide, source, image_size, False, Sampling(*options))
        total = per_region.new_zeros(images, *per_region.shape[1:])
        return total.index_add(0, index, per_region).to(grad.dtype)

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Tensor:
        (grad, source, index), images = _merge_mapped(size, dims, args[:3]), args[3]
        grads = self(grad, source, _into_merged(index, size, images), size * images, *args[4:])
        return grads.unflatten(0, (size, images))


@final
class RegionsSourceGrad(Operator):
    name = kernel = "sample_regions_source_grad"
    schema = f"(Tensor grad, Tensor input, Tensor source, Tensor index, {OPTIONS}) -> Tensor"
    tensors = ("grad", "input", "source", "index")
    by_batch = False

    def check(self, *args: Any) -> None:
        grad, input, source, index, *options = args
        arguments.require_dtype("input", input, (grad.dtype,))
        _check_grad(grad, input.shape, source, index, Sampling(*options))

    def allocate(self, *args: Any) -> Tensor:
        return sample_source_grad_op.allocate(*args[:3], *args[4:])

    def rearrange(self, output: Tensor, *args: Any) -> Copies:
        copies = sample_source_grad_op.rearrange(output, *args[:3], *args[4:])
        return copies | contiguous_copies(index=args[3])

    def describe(self, output: Tensor, *args: Any) -> SampleParams:
        return sample_source_grad_op.describe(output, *args[:3], *args[4:])

    def reference(self, *args: Any) -> Tensor:
        grad, input, source, index, *options = args
        return reference.source_grad(grad, _gathered(input, index), source, Sampling(*options))

    def batched(self, size: int, dims: Sequence[int | None], *args: Any) -> Tensor:
        grad, input, source, index, *options = args
        mapped_dims, regions = (dims[0], dims[2], dims[3]), _count_regions(source, dims[2])
        grad, source, index = _merge_mapped(size, mapped_dims, (grad, source, index))
        input, index = _merge_images(size, dims[1], input, index)
        return self(grad, input, source, index, *options).unflatten(0, (size, regions))


sample_regions_op = SampleRegions()
regions_image_grad_op = RegionsImageGrad()
regions_source_grad_op = RegionsSourceGrad()
