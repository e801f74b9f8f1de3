"""Where the operators run: native CPU builds, CUDA kernels, or their twins in plain torch."""

from stn._base.errors import FallbackWarning
from stn.backends._select import backend, call_path

__all__ = ["FallbackWarning", "backend", "call_path"]
