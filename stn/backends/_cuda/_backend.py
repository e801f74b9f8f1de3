"""Joins the planners to a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stn.backends._base import Backend
from stn.backends._cuda import (
    _elementwise,
    _fields,
    _filtering,
    _histogram,
    _pooling,
    _remapping,
    _sampling,
)
from stn.backends._cuda._launch import Gpu, Run, Target, Variant
from stn.backends._params import SourceParams
from stn.backends._program import Buffer, Program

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
    "formula": _elementwise.formula,
    "formula_grad": _elementwise.formula_grad,
    "mipmap": _elementwise.mipmap,
    "mipmap_grad": _elementwise.mipmap_grad,
    "footprint": _elementwise.footprint,
    "footprint_grad": _elementwise.footprint_grad,
    "mip_blend": _elementwise.mip_blend,
    "mip_blend_grads": _elementwise.mip_blend_grads,
    "mip_scatter": _elementwise.mip_scatter,
    "blur": _filtering.blur,
    "lncc": _filtering.lncc,
    "lncc_grad": _filtering.lncc_grad,
    "joint_histogram": _histogram.joint_histogram,
    "joint_histogram_grad": _histogram.joint_histogram_grad,
    "displace": _fields.displace,
    "force": _fields.force,
    "advect": _fields.advect,
    "least_jacobian": _fields.least_jacobian,
}


class Launches(NamedTuple):
    """What a planned call will run, and where."""

    gpu: Gpu
    variants: Sequence[Variant]


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, gpu_of: Callable[[torch.device], Gpu]) -> None:
        self.gpu_of = gpu_of

    def has(self, kernel: str) -> bool:
        return kernel in PLANNERS

    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> Launches:
        aligned = all(buffer.aligned for buffer in buffers)
        deterministic = torch.are_deterministic_algorithms_enabled()
        target = Target(self.gpu_of(program.device), program, aligned, deterministic, [])
        PLANNERS[kernel](params, target)(*buffers)
        return Launches(target.gpu, target.variants)


class SmallerGpu(Gpu):
    """A GPU that poses as a smaller one, so that a small call is planned as a large one was.

    Args:
        share: How much of the real one the planners are to fill.
        like: A variant of the large call. If its size made it take wider numbers, so does this.
    """

    def __init__(self, gpu: Gpu, share: float, like: Variant) -> None:
        self._gpu, self.architecture = gpu, gpu.architecture
        self._settings = settings = dict((*like.types, *like.options))
        self.limits = gpu.limits._replace(
            busy=max(round(gpu.limits.busy * share), 1),
            narrow=0 if settings["I"] == "i64" else 2**30,
            terms=0 if settings.get("kWords") == 2 else 2**23,
        )

    def backend(self) -> CudaBackend:
        kind = _InDoubles if self._settings.get("R") == "double" else CudaBackend
        return kind(lambda device: self)

    def load(self, variant: Variant) -> Variant:
        return variant  # most plans are never run, so nothing is compiled until one is

    def launch(
        self,
        function: Variant,
        grid: tuple[int, int],
        threads: int,
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> None:
        self._gpu.launch(self._gpu.load(function), grid, threads, constants, tensors)


class _InDoubles(CudaBackend):
    """Works out coordinates in float64, as for an image of gigabytes."""

    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> Launches:
        if isinstance(source := getattr(params, "source", params), SourceParams):
            source.use_double = True
        return super().plan(program, kernel, params, buffers)
