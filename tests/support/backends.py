"""The names that pytest's --backends takes, and how each backend is activated for a test.

A CPU build or `cuda` takes the native call path, and with `-python` after its name the Python one.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stn
from stn.backends import _calls, _cpu, _select
from tests.cuda.emulator import EMULATORS
from tests.cuda.machine_code import VariantLoggingBackend
from tests.support.remote import RemoteBackend

GPUS = ["cuda", "cuda-python"] if torch.version.cuda and torch.cuda.is_available() else []


def on_both_paths():
    """Return the default backends on both call paths. This raises if no kernels were compiled."""
    best = _cpu.runnable()[0]
    return [best, f"{best}-python", *GPUS]


def every_backend():
    return [*on_both_paths(), *_cpu.runnable()[1:], "reference", "emulator"]


@functools.cache
def extension():
    """Return the C++ extension, building it if needed. The tests require it."""
    from stn.backends._calls import _build

    return _calls.extension or _build.load_or_build(lambda: None)


@contextlib.contextmanager
def using_backend(name):
    """Activate the named backend, and yield the device to put tensors on."""
    python = name.endswith("-python") or name in ("reference", "emulator") or "/" in name
    name = name.removesuffix("-python")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_calls.using(None if python else extension()))
        if name == "cuda":
            assert stn.backend("cuda") == "cuda"
            yield torch.device("cuda")
            torch.cuda.synchronize()
            assert stn.backend("cuda") == "cuda", "stn fell back to the reference during this test"
            return
        if "/" in name:
            backend = stack.enter_context(RemoteBackend(name))
        elif name == "noting":  # for `scripts/check_gpu --prepare`
            backend = VariantLoggingBackend()
        elif name in EMULATORS:
            backend = EMULATORS[name]()
        else:
            backend = None if name == "reference" else _cpu.load(name)
        stack.enter_context(_select.using(backend))
        yield torch.device("cpu")


class Counter(TorchDispatchMode):
    """Counts the calls that reach torch's dispatcher, ours among them."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))
