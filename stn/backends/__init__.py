"""Where the operators run: native CPU builds, CUDA kernels, or their twins in plain torch."""

from stn.backends._report import Check, report
from stn.backends._select import FallbackWarning, backend

__all__ = ["Check", "FallbackWarning", "backend", "report"]
