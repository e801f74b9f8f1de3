"""Compiles the CUDA sources with NVRTC. This needs no GPU, and no header but the project's own."""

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
    "--fmad=false",  # as on the CPU: forward and backward must round a coordinate alike
    "--diag-suppress=111,128,177",  # the options leave code unreachable or unused, as they should
)


class Compiled(NamedTuple):
    image: bytes  # a cubin, or PTX
    log: str


def cached_image(source: str, architecture: int) -> bytes:
    """What the driver of a GPU of this architecture can load."""
    key = key_of(source, architecture)
    image = _cache.read(key)
    if image is None:
        image = compile_source(source, _flags(architecture)).image
        _cache.write(key, image)
    return image


def key_of(source: str, architecture: int) -> str:
    """A digest of all that shapes the source's machine code."""
    shaping = source, headers(), _flags(architecture), build()
    return hashlib.sha256(repr(shaping).encode()).hexdigest()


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
    """The GPU's own machine code, or PTX for its driver to finish if NVRTC is older than it."""
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    if architecture in known:
        return f"sm_{architecture}"
    # Parameters are read in place (__grid_constant__), which starts with sm_70.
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
    """NVRTC's full version. Only the heading of its PTX tells a patch release from another."""
    ptx = compile_source("", ["--gpu-architecture=compute_90"]).image.decode()
    return "\n".join(line for line in ptx.splitlines() if line.startswith("//"))


@functools.cache
def headers() -> tuple[tuple[bytes, bytes], ...]:
    """The name and text of every file that a kernel may include."""
    root, patterns = _folders.sources(), ("common/*.h", "cuda/*.h", "cuda/*.cu")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return tuple((p.relative_to(root).as_posix().encode(), p.read_bytes()) for p in paths)


def _call(function: Callable[..., Any], *args: Any) -> list[Any]:
    try:
        status, *results = function(*args)
    except (RuntimeError, OSError) as error:  # the bindings look for the library at the first call
        raise Unavailable(f"NVRTC can't be loaded: {error}") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Unavailable(f"{function.__name__} failed with {status.name}")
    return results


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(*_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)
