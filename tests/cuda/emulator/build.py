"""Builds the unchanged CUDA sources with a host compiler, against builtins.h."""

import atexit
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from stn.backends._params import MAX_RANK
from tests.support.paths import REPOSITORY

HERE = Path(__file__).parent
KERNELS = REPOSITORY / "kernels"
FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"]
if platform.system() == "Darwin":
    FLAGS += ["-undefined", "dynamic_lookup"]


@functools.cache
def _folder():
    """Return the build folder. Set STN_EMULATOR_CACHE to keep the builds between runs."""
    if kept := os.environ.get("STN_EMULATOR_CACHE"):
        sources = [*KERNELS.glob("c[ou]*/*"), *HERE.rglob("*.h"), *HERE.glob("*.cpp")]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
        folder = Path(kept, digest.hexdigest()[:16])
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    folder = tempfile.mkdtemp(prefix="stn-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(source, mode=ctypes.RTLD_LOCAL):
    path = _folder() / f"{hashlib.sha256(repr((source, FLAGS)).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), *FLAGS, f"-I{HERE}", f"-I{KERNELS}"]
        done = subprocess.run(
            [*command, "-o", partial, "-x", "c++", "-"],
            input=source,
            text=True,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr
        partial.replace(path)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _runtime_library():
    return _build('#include "runtime.cpp"', ctypes.RTLD_GLOBAL)


def atomics():
    """Return the number of atomic operations that emulated kernels have run in this process."""
    return ctypes.c_uint64.in_dll(_runtime_library(), "emulator_atomics").value


@functools.cache
def runtime():
    launch = _runtime_library().emulator_launch
    pointer, count = ctypes.c_void_p, ctypes.c_uint
    launch.argtypes = [
        pointer,
        pointer,
        count,
        count,
        count,
        pointer,
        count,
        *[ctypes.c_uint64] * 2,
    ]
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def build_kernel(name, source):
    runtime()
    library = _build(
        f"""#include "builtins.h"
        #pragma GCC visibility push(hidden)
        {source}
        #pragma GCC visibility pop
        extern "C" void entry(void** params) {{ call_kernel(stn::{name}, params, stn::{name}); }}
        extern "C" const unsigned long* sizes() {{ return sizes_of(stn::{name}); }}
        """
    )
    library.sizes.restype = ctypes.POINTER(ctypes.c_ulong)
    return library


def as_variable(name, value):
    """Declare an option as a variable, so that one build serves all values of the option."""
    exported = f'extern "C" {{ __attribute__((visibility("default"))) int {name}_[{MAX_RANK}]; }}'
    if isinstance(value, int):
        return f"{exported} const int& {name} = {name}_[0];"
    return f"{exported} inline int {name}(int a) {{ return {name}_[a]; }}"
