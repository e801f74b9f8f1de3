"""Compiles the extension against this torch and Python, and keeps it in a cache.

torch.utils.cpp_extension would need ninja, and waits for ever on the lock of a killed build.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import torch

from stn._base.memory import free_memory
from stn.backends import _folders
from stn.backends._base import Unavailable
from stn.backends._calls import _builder

# It uses autograd's C++ classes, which change between versions in ways that may still compile.
# The first and the last are tested. Those between rely on the self-test.
TRIED = ("2.11", "2.12", "2.13", "2.14")
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden")
# A build takes about 1 GB of memory. One that nobody asked for must leave the program room too.
_MEMORY_TO_START, _DISK_TO_START = 3e9, 100e6
_RETRY_AFTER_SECONDS = 24 * 3600  # the cause of a failure, such as a full disk, may have gone


class NotYet(Unavailable):
    """The cache doesn't have it, but may get it."""


def load() -> ModuleType:
    """The extension in the cache."""
    entry = _entry()
    builds = sorted(entry.glob("*.so"))
    for path in builds:
        try:
            # The loader trusts a file's own lengths, and would crash on a damaged one.
            if path.stem == _builder.digest(path.read_bytes()):
                return open_file(path)
        except (OSError, ImportError) as error:
            raise Unavailable(f"{path} can't be loaded: {error}") from error
    state = f"the native one in {entry} is damaged" if builds else "the native one is not built yet"
    raise NotYet(f"{state}; it is built once the operators are in use, or by `stn doctor`")


def load_or_build(
    announce: Callable[[], None], before_test: Callable[[], object] = bool
) -> ModuleType:
    """Builds it now, also after a failure.

    It waits for another process that does the same. It doesn't wait for a background build, which
    on a busy machine may never get its turn.
    """
    with contextlib.suppress(Unavailable):
        return load()
    job = _job("foreground")
    announce()
    with _locked(job, wait=True):
        with contextlib.suppress(Unavailable):
            return load()
        try:
            _builder.build(job, before_test)
        except _builder.Failed as error:
            raise Unavailable(str(error)) from error
    return load()


def build_in_background(*, start: bool) -> bool:
    """See that a build is under way or done, and say whether this call started it.

    Raises:
        Unavailable: if none is, and none can be started, or may be without `start`.
    """
    job, entry = _job("background"), _entry()
    with contextlib.suppress(BlockingIOError), _locked(job, wait=False) as lock:
        with contextlib.suppress(NotYet):  # it may have been finished since the caller looked
            load()
            return False
        _check_background_build(entry)
        if not start:
            raise Unavailable("the native one's build was killed; the next run starts it again")
        # The builder inherits the lock, which so lasts exactly as long as it lives.
        subprocess.run(
            [sys.executable, "-I", "-S", _builder.__file__, json.dumps(job)],
            pass_fds=[lock],
            cwd=entry,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        return True
    return False


def _check_background_build(entry: Path) -> None:
    failure = entry / _builder.FAILURE
    if failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_AFTER_SECONDS:
        cause = failure.read_text(encoding="utf-8", errors="replace")
    elif free_memory() < _MEMORY_TO_START:
        cause = f"under {_MEMORY_TO_START / 1e9:.0f} GB of memory is free to build the native one"
    elif shutil.disk_usage(entry).free < _DISK_TO_START:
        cause = f"the disk of {entry} is too full to build the native one"
    else:
        return
    raise Unavailable(f"{cause}; `stn doctor` tries again")


@contextlib.contextmanager
def _locked(job: _builder.Job, *, wait: bool) -> Iterator[int]:
    """The file descriptor of the job's lock. Without `wait`, BlockingIOError if it is taken."""
    import fcntl

    try:
        os.makedirs(job.folder, exist_ok=True)
        with open(f"{job.scratch}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield lock.fileno()
    except BlockingIOError:
        raise
    except OSError as error:
        raise Unavailable(f"the cache can't be written; set STN_CALLS_CACHE ({error})") from error


def open_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("stn_calls", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _entry() -> Path:
    """The cache's folder for these sources, this torch and this Python."""
    if ".".join(torch.__version__.split(".")[:2]) not in TRIED:
        tried = f"{TRIED[0]} to {TRIED[-1]}"
        raise Unavailable(f"the native one was tried on torch {tried}, not {torch.__version__}")
    if os.name != "posix" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Unavailable("the native one needs Linux or macOS, and a Python with the GIL")
    key = repr(
        (
            [path.read_bytes() for path in sorted((_folders.sources() / "calls").iterdir())],
            (torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()),
            (sysconfig.get_config_var("EXT_SUFFIX"), sysconfig.get_platform(), _FLAGS),
        )
    )
    try:
        cache = _folders.cache("calls", "STN_CALLS_CACHE").absolute()
    except RuntimeError as error:
        raise Unavailable(f"there is no cache; set STN_CALLS_CACHE ({error})") from error
    return cache / _builder.digest(key.encode())


def _job(kind: str) -> _builder.Job:
    if not sys.executable or getattr(sys, "frozen", False):  # that would start the program again
        raise Unavailable("the native one is tested by a Python interpreter, and there is none")
    search = map(os.path.abspath, [str(Path(__file__).parents[3]), *map(str, sys.path)])
    return _builder.Job(
        folder=str(entry := _entry()),
        scratch=str(entry / kind),
        compile=_command(),
        test=[sys.executable, "-P", "-m", "stn.functional._try_extension"],
        variables={
            "PYTHONPATH": os.pathsep.join(search),
            "STN_BACKEND": "",
            "CUDA_VISIBLE_DEVICES": "",
        },
    )


def _command() -> list[str]:
    """The compiler's arguments, but for its output's name."""
    name, *options = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (compiler := shutil.which(name)) is None:
        raise Unavailable(f"the native one needs a C++ compiler, and {name} was not found")
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise Unavailable(f"the native one needs Python's headers (python3-dev) in {python}")
    root, sources = Path(torch.__file__).parent, _folders.sources()
    headers = (root / "include", root / "include/torch/csrc/api/include", python)
    return [
        os.path.abspath(compiler),
        *options,
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        f"-I{sources}",
        *(word for folder in headers for word in ("-isystem", str(folder))),
        str(sources / "calls" / "module.cpp"),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
        *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []),
        "-o",
    ]
