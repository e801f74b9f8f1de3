"""The CUDA backend, which ``docs/cuda.md`` describes.

A planner is a function that chooses the kernels and launch shapes for one operator call. The
planners are in ``_sampling``, ``_pooling`` and the other modules named after operators. A variant
is one kernel compiled with particular types and options. ``_compiler`` compiles the variants, and
only ``_driver`` talks to a GPU.
"""

from __future__ import annotations

import functools

import torch

from stn.backends._base import Backend, Unavailable
from stn.backends._cuda._backend import CudaBackend


@functools.cache
def load() -> Backend:
    """Return the backend that serves all NVIDIA GPUs in this process."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise Unavailable("torch finds no NVIDIA GPU")
    try:
        from stn.backends._cuda import _compiler, _driver
    except ImportError as error:
        raise Unavailable(
            f"NVIDIA's Python bindings can't be imported ({error}); "
            f"run `pip install 'cuda-bindings=={torch.version.cuda.split('.')[0]}.*'`"
        ) from error
    # This call raises an error if NVRTC is missing. Without the check, stn.backend("cuda") would
    # return "cuda" although no kernel can be compiled.
    _compiler.version()
    return CudaBackend(functools.cache(lambda device: _driver.DriverGpu(device.index)))
