"""The CUDA backend. For each operator, it calls a function that chooses the kernels to launch."""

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
    "sample_regions": _sampling.with_index(_sampling.sample),
    "sample_regions_image_grad": _sampling.with_index(_sampling.sample_image_grad),
    "sample_regions_source_grad": _sampling.with_index(_sampling.sample_source_grad),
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
    "edge_directions": _fields.edge_directions,
}


class Launches(NamedTuple):
    """The GPU that an operator call will run on, and the compiled kernels that it will launch."""

    gpu: Gpu
    variants: Sequence[Variant]


class CudaBackend(Backend):
    """The backend that runs stn's own CUDA kernels."""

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
    """A wrapper that makes a GPU look smaller than it is.

    Small inputs then run with the kernels that are normally chosen for large inputs.

    Args:
        gpu: The real GPU, which runs the kernels.
        fraction: The number of threads that the GPU appears to have, relative to the real GPU.
        like: A kernel, with its types and options, that was chosen for a large input. It may use
            data types with more bits than usual for indices, floats or sums. If so, the kernels for
            small inputs use those data types too.
    """

    def __init__(self, gpu: Gpu, fraction: float, like: Variant) -> None:
        self._gpu, self.architecture = gpu, gpu.architecture
        self._settings = settings = dict((*like.types, *like.options))
        self.limits = gpu.limits._replace(
            busy=max(round(gpu.limits.busy * fraction), 1),
            narrow=0 if settings["I"] == "i64" else 2**30,
            terms=0 if settings.get("kWords") == 2 else 2**23,
        )

    def backend(self) -> CudaBackend:
        kind = _Float64Backend if self._settings.get("R") == "double" else CudaBackend
        return kind(lambda device: self)

    def load(self, variant: Variant) -> Variant:
        # Return `variant` without compiling it, because most kernels that are passed to this method
        # are never launched. `launch` compiles a kernel when it is needed.
        return variant

    def launch(
        self,
        function: Variant,
        grid: tuple[int, int],
        threads: int,
        constants: Sequence[Any],
        tensors: Sequence[Tensor],
    ) -> None:
        self._gpu.launch(self._gpu.load(function), grid, threads, constants, tensors)


class _Float64Backend(CudaBackend):
    """A backend that computes all coordinates in float64, which only huge images normally need."""

    def plan(
        self, program: Program, kernel: str, params: ctypes.Structure, buffers: Sequence[Buffer]
    ) -> Launches:
        if isinstance(source := getattr(params, "source", params), SourceParams):
            source.use_double = True
        return super().plan(program, kernel, params, buffers)
