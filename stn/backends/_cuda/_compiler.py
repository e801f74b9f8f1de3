"""Compiles the CUDA sources with NVRTC.

Compiling does not need a GPU, and the sources include only this project's own headers.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from stn.backends import _folders
from stn.backends._base import Unavailable
from stn.backends._cuda import _cache

FLAGS = (
    "--std=c++17",
    # As on the CPU, don't fuse multiplications and additions: the forward and backward passes must
    # round a coordinate in the same way.
    "--fmad=false",
    # Silence the warnings about unused code. A kernel's compile-time options disable some of its
    # code on purpose.
    "--diag-suppress=111,128,177",
)


class Compiled(NamedTuple):
    image: bytes  # the compiled code, as a cubin or as PTX
    log: str


def cached_image(source: str, architecture: int) -> bytes:
    """Return the compiled code for this GPU architecture, from the disk cache if it is there."""
    key = key_of(source, architecture)
    image = _cache.read(key)
    if image is None:
        image = compile_source(source, _flags(architecture)).image
        _cache.write(key, image)
    return image


def key_of(source: str, architecture: int) -> str:
    """Return the cache key, which is a hash of everything that affects the compiled code."""
    inputs = source, headers(), _flags(architecture), build()
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _flags(architecture: int) -> tuple[str, ...]:
    return (*FLAGS, f"--gpu-architecture={target_for(architecture)}")


def compile_source(source: str, flags: Sequence[str]) -> Compiled:
    names, texts = (list(column) for column in zip(*headers(), strict=True))
    (program,) = _call(
        nvrtc.nvrtcCreateProgram, source.encode(), b"stn.cu", len(names), texts, names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace").strip()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise Unavailable(f"NVRTC could not compile a kernel ({status.name}):\n{text}")
        if any("=compute_" in flag for flag in flags):
            return Compiled(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), text)
        return Compiled(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def target_for(architecture: int) -> str:
    """Return NVRTC's target name for a GPU architecture.

    The target is the GPU's own machine code if NVRTC supports it. For a GPU that is newer than
    NVRTC, the target is PTX, which the driver compiles.
    """
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    if architecture in known:
        return f"sm_{architecture}"
    # The kernels' parameters are __grid_constant__, which needs sm_70 or newer.
    if older := [n for n in known if 70 <= n < architecture]:
        return f"compute_{max(older)}"
    raise Unavailable(
        f"the GPU is sm_{architecture}, and with torch's NVRTC {version()[0]} the kernels need "
        f"sm_{max(min(known), 70)} or newer"
    )


@functools.cache
def version() -> tuple[int, ...]:
    return tuple(_call(nvrtc.nvrtcVersion))


@functools.cache
def build() -> str:
    """Return a string that identifies the full version of NVRTC.

    The string consists of the comment lines in the PTX of an empty program. NVRTC's own version
    function is not enough, because it omits the patch release.
    """
    ptx = compile_source("", ["--gpu-architecture=compute_90"]).image.decode()
    return "\n".join(line for line in ptx.splitlines() if line.startswith("//"))


@functools.cache
def headers() -> tuple[tuple[bytes, bytes], ...]:
    """Return the name and contents of every file that a kernel may include."""
    root, patterns = _folders.sources(), ("common/*.h", "cuda/*.h", "cuda/*.cu")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return tuple((p.relative_to(root).as_posix().encode(), p.read_bytes()) for p in paths)


def _call(function: Callable[..., Any], *args: Any) -> list[Any]:
    try:
        status, *results = function(*args)
    except (RuntimeError, OSError) as error:  # the bindings load the library at the first call
        raise Unavailable(f"NVRTC can't be loaded: {error}") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Unavailable(f"{function.__name__} failed with {status.name}")
    return results


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(*_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)
