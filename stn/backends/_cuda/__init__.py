"""The CUDA backend. ``docs/cuda.md`` describes it.

``_sampling``, ``_pooling`` and ``_remapping`` choose a call's kernels and launch shapes,
``_compiler`` turns the sources into machine code, and only ``_driver`` talks to a GPU.
"""

from __future__ import annotations

import functools

import torch

from stn.backends._base import Backend, Unavailable
from stn.backends._cuda._backend import CudaBackend


@functools.cache
def load() -> Backend:
    """The backend of every NVIDIA GPU in this process."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise Unavailable("torch finds no NVIDIA GPU")
    try:
        from stn.backends._cuda import _compiler, _driver
    except ImportError as error:
        raise Unavailable(
            f"NVIDIA's Python bindings can't be imported ({error}); "
            f"run `pip install 'cuda-bindings=={torch.version.cuda.split('.')[0]}.*'`"
        ) from error
    _compiler.version()  # fails now if NVRTC is missing, so that stn.backend("cuda") is right
    return CudaBackend(functools.cache(lambda device: _driver.DriverGpu(device.index)))
