"""Joins the planners to a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stn.backends._base import Backend, Launch
from stn.backends._cuda import _pooling, _remapping, _sampling
from stn.backends._cuda._launch import VECTOR_BYTES, Gpu, Run, Target

PLANNERS: dict[str, Callable[[Any, Target], Run]] = {
    "sample": _sampling.sample,
    "sample_image_grad": _sampling.sample_image_grad,
    "sample_source_grad": _sampling.sample_source_grad,
    "sample_grads": _sampling.sample_grads,
    "affine_grid": _sampling.affine_grid,
    "affine_grid_grad": _sampling.affine_grid_grad,
    "max_pool": _pooling.max_pool,
    "max_pool_grad": _pooling.max_pool_grad,
    "avg_pool": _pooling.avg_pool,
    "avg_pool_grad": _pooling.avg_pool_grad,
    "remap": _remapping.remap,
    "fold": _remapping.fold,
}


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, gpu_of: Callable[[torch.device], Gpu]) -> None:
        self.gpu_of = gpu_of

    def prepare(self, kernel: str, params: ctypes.Structure, tensors: Sequence[Tensor]) -> Launch:
        gpu, plan = self.gpu_of(tensors[0].device), PLANNERS[kernel]
        runs: dict[tuple[bool, bool], Run] = {}

        # Alignment and the deterministic flag may change between calls that look alike, so each
        # combination is planned and compiled when it first comes up.
        def launch(buffers: Sequence[Tensor]) -> None:
            addresses = 0
            for tensor in buffers:
                addresses |= tensor.data_ptr()
            key = (addresses % VECTOR_BYTES == 0, torch.are_deterministic_algorithms_enabled())
            if key not in runs:
                runs[key] = plan(params, Target(gpu, *key))
            runs[key](*buffers)

        return launch
