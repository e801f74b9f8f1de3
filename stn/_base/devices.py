"""Support for GPUs and for distributed tensors (DTensor), which need special handling."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_APPLE_GPU = "mps"


def is_apple(device: torch.device) -> bool:
    """Return whether `device` is an Apple GPU (MPS), which needs workarounds.

    MPS has no float64. It supports adaptive pooling only in 2D, and only if the output size divides
    the input size. Also, its batch norm fails for channels_last tensors.
    """
    return device.type == _APPLE_GPU


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether torch raised `error` because the memory of the CPU or of a GPU ran out."""
    # The allocators of the CPU and of Apple's GPU raise a plain RuntimeError.
    phrases = ("can't allocate memory", "MPS backend out of memory")
    return isinstance(error, torch.OutOfMemoryError) or any(x in str(error) for x in phrases)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make cuDNN compute float32 layers in full precision inside a `with` block.

    By default, cuDNN rounds their inputs to TF32, which has only 11 significant bits. A model's
    scores on a GPU would then differ from its scores on a CPU.
    """
    cudnn: Any = torch.backends.cudnn
    layers = cudnn.conv, cudnn.rnn
    before = [layer.fp32_precision for layer in layers]
    try:
        for layer in layers:
            layer.fp32_precision = "ieee"
        yield
    finally:
        for layer, precision in zip(layers, before, strict=True):
            layer.fp32_precision = precision


def mesh_of(tensor: Tensor) -> Any:
    """Return the device mesh of a DTensor, or None for any other tensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor.device_mesh if module and isinstance(tensor, module.DTensor) else None


def replicated(tensor: Tensor, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    return tensor if mesh_of(tensor) else DTensor.from_local(tensor, mesh, run_check=False)


def on_local_parts(function: Callable[..., Any], tensors: Sequence[Tensor], by_batch: bool) -> Any:
    """Call `function` on this process's shards of DTensors, and return its outputs as DTensors.

    `by_batch` says that the function processes each sample independently. In that case, inputs
    that are evenly sharded along the batch axis stay sharded. All other inputs are replicated.
    """
    from torch.distributed.tensor import DTensor, Replicate

    mesh = next(filter(None, map(mesh_of, tensors)))
    # The same tensor may occur twice in `tensors`. Redistribute it only once, because DTensor's
    # backward pass would fail if one of two redistributed copies received no gradient.
    by_id: dict[int, Any] = {id(tensor): replicated(tensor, mesh) for tensor in tensors}
    distributed = list(by_id.values())
    batch = distributed[0].shape[:1]
    stays_sharded = (
        by_batch and all(t.shape[:1] == batch for t in distributed) and batch[0] % mesh.size() == 0
    )
    placements = [
        p if stays_sharded and p.is_shard(0) else Replicate() for p in distributed[0].placements
    ]
    local = {key: tensor.redistribute(mesh, placements).to_local() for key, tensor in by_id.items()}
    outputs = function(*(local[id(tensor)] for tensor in tensors))
    if isinstance(outputs, Tensor):
        return DTensor.from_local(outputs, mesh, placements, run_check=False)
    return tuple(
        DTensor.from_local(output, mesh, placements, run_check=False) for output in outputs
    )
