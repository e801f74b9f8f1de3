"""The backends that run the operators: CPU kernels, CUDA kernels, or plain PyTorch."""

from stn._base.errors import FallbackWarning
from stn.backends._select import backend, call_path

__all__ = ["FallbackWarning", "backend", "call_path"]
