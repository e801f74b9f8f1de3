"""Validation of the `index` argument of `warp` and `grid_sample`.

`index` says which input image each output image is sampled from. Its values can be checked only at
run time, not while a graph is being traced.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stn._base import torch_private
from stn.functional import _arguments as arguments


class ValidIndex(NamedTuple):
    """An int64 tensor of image indices that this package computed, so it needs no range check.

    Checking the values would make the CPU wait for the GPU. A training step that waits cannot be
    captured as a CUDA graph.
    """

    values: Tensor


def _check_index(index: Tensor, images: int) -> Tensor:
    """Return an int64 copy of the index if all its entries are valid.

    This function is registered as a torch operator, so that it also runs in a compiled graph.
    """
    if index.is_cuda and torch.cuda.is_current_stream_capturing():
        # A CUDA graph can't send a value to the CPU. So add a check that the GPU itself runs each
        # time the graph is replayed.
        torch_private.assert_on_device(((index >= 0) & (index < images)).all())
    elif index.numel() > 0:
        low, high = torch.stack(index.aminmax()).tolist()
        if low < 0 or high >= images:
            raise IndexError(
                f"index must be at least 0 and less than the number of images, {images}, "
                f"got {low if low < 0 else high}"
            )
    return index.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def _fake(index: Tensor, images: int) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


def _batched(info: Any, dims: tuple[int, None], index: Tensor, images: int) -> tuple[Tensor, int]:
    return torch.ops.stn.check_index(index, images), dims[0]


# Register the operator with `Library`. `torch.library.custom_op` would need less code, but the
# first call of such an operator imports torch's compiler, which takes seconds.
_LIBRARY = torch.library.Library("stn", "FRAGMENT")
_LIBRARY.define("check_index(Tensor index, SymInt images) -> Tensor")
_LIBRARY.impl("check_index", _check_index, "CompositeExplicitAutograd")
torch.library.register_fake("stn::check_index", _fake, lib=_LIBRARY)
torch.library.register_vmap("stn::check_index", _batched, lib=_LIBRARY)


def checked_index(index: Tensor | ValidIndex, input: Tensor) -> Tensor:
    """Return the index as int64 on the input's device. Raise if an entry is out of range."""
    if isinstance(index, ValidIndex):
        return index.values
    arguments.require_tensor("index", index)
    arguments.require_dtype("index", index, (torch.int64, torch.int32))
    if input.dim() == 0 or torch_private.is_exporting() or torch_private.get_tracing_state():
        # An exported graph may hold only torch's own operators, so skip stn's check. The graph uses
        # index_select, which checks the entries itself.
        return index.to(input.device, torch.int64)
    return torch.ops.stn.check_index(index, input.shape[0]).to(input.device)  # type: ignore[no-any-return]
