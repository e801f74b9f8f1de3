"""Python implementations of the CUDA driver functions that the C++ extension calls."""

import ctypes
import functools
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

from stn.backends._base import address_of

UNKNOWN_ERROR = 999
ERROR_NAMES = {2: b"CUDA_ERROR_OUT_OF_MEMORY", UNKNOWN_ERROR: b"CUDA_ERROR_UNKNOWN"}
SIGNATURES = {
    "current_stream": (c_int, POINTER(c_void_p)),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
}

_alive = []  # keeps callbacks alive, because a graph may outlive the test that created them


def c_function(function, *types):
    """Wrap `function` for C and return its address. An exception prints and returns an error."""

    def call(*arguments):
        try:
            return function(*arguments) or 0
        except BaseException:
            traceback.print_exc()
            return UNKNOWN_ERROR

    _alive.append(ctypes.CFUNCTYPE(c_int, *types)(call))
    return address_of(_alive[-1])


class NativeDriver:
    """A fake driver that tracks each thread's context stack. Subclasses add cuLaunchKernel."""

    def __init__(self):
        self.stacks, self.stream = {}, 0

    @property
    def stack(self):
        return self.stacks.setdefault(threading.get_ident(), [])

    @functools.cached_property
    def entry_points(self):
        return {name: c_function(getattr(self, name), *t) for name, t in SIGNATURES.items()}

    def current_stream(self, device, stream):
        stream[0] = self.stream

    def cuCtxGetCurrent(self, context):
        context[0] = self.stack[-1] if self.stack else None

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = self.stack.pop()

    def cuGetErrorName(self, status, name):
        name[0] = ERROR_NAMES[status]
