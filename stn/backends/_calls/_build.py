"""Building, caching and loading of the C++ extension for the running torch and Python.

The compiler is called directly, without torch.utils.cpp_extension. That module needs ninja, and it
waits forever if a killed build has left its lock file behind.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import platform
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

# The supported versions of torch. The extension uses autograd's C++ classes, whose behavior can
# change between versions without causing a compile error. The first and the last version are
# tested by this project. For the versions between them, the only check is the test that runs after
# each build.
SUPPORTED_TORCH_VERSIONS = ("2.11", "2.12", "2.13", "2.14")
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden")
# The bytes of memory and of disk space that must be free to start a background build. A build takes
# only about 1 GB of memory. More than that is required here, because the build starts automatically
# and must leave enough memory for the user's program.
_MEMORY_TO_START, _DISK_TO_START = 3e9, 100e6
# After a background build has failed, wait this long before another one may start. The build is
# tried again because the cause of the failure, such as a full disk, may be temporary.
_RETRY_AFTER_SECONDS = 24 * 3600


class NotBuiltYet(Unavailable):
    """The extension is not in the cache yet, but a build may still provide it."""


def load() -> ModuleType:
    """Load the extension from the cache."""
    entry = _entry()
    builds, failures = sorted(entry.glob("*.so")), []
    for path in builds:
        try:
            # The file's name is the checksum of its content. Verify the checksum, because loading a
            # damaged library can crash the process.
            if path.stem == _builder.digest(path.read_bytes()):
                return open_file(path)
        except (OSError, ImportError) as error:  # try the next file, which may still load
            failures.append(f"{path} can't be loaded: {error}")
    if failures:
        raise Unavailable(failures[0])
    state = f"in {entry} is damaged" if builds else "is not built yet"
    raise NotBuiltYet(
        f"the C++ extension {state}; run `stn doctor` to build it, or it will be built in the "
        "background once a program uses stn's operators"
    )


def load_or_build(
    announce: Callable[[], None], before_test: Callable[[], object] = bool
) -> ModuleType:
    """Load the extension, building it first if needed, even if an earlier build failed.

    If another process is building the extension with this function, wait for that build. Do not
    wait for a build that `build_in_background` started, because it has a low priority and may never
    finish on a busy machine.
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
        except _builder.BuildFailed as error:
            raise Unavailable(str(error)) from error
    return load()


def build_in_background(*, start: bool) -> bool:
    """Start building the C++ extension in the background, and return whether a build was started.

    Nothing is started if the extension is already built, or if another process is building it.
    The caller passes `start=False` if it has already started a build. If that build is no longer
    running and has produced no extension, this function raises an error instead of starting again.

    Raises:
        Unavailable: If a build is needed, but `start` is false or the build can't be started.
    """
    job, entry = _job("background"), _entry()
    with contextlib.suppress(BlockingIOError), _locked(job, wait=False) as lock:
        with contextlib.suppress(NotBuiltYet):  # a build may have finished since the caller checked
            load()
            return False
        _check_background_build(entry)
        if not start:
            raise Unavailable(
                "the C++ extension's build was killed; it will start again when you next run "
                "your program"
            )
        # The builder process inherits the lock, so the lock is held until that process exits.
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
        cause = (
            f"under {_MEMORY_TO_START / 1e9:.0f} GB of memory is free, which is too little to "
            "build the C++ extension"
        )
    elif shutil.disk_usage(entry).free < _DISK_TO_START:
        cause = f"the disk of {entry} is too full to build the C++ extension"
    else:
        return
    raise Unavailable(f"{cause}; run `stn doctor` to try again")


@contextlib.contextmanager
def _locked(job: _builder.Job, *, wait: bool) -> Iterator[int]:
    """Take the file lock of a build job, and yield the lock's file descriptor.

    Raises:
        BlockingIOError: If another process holds the lock and `wait` is false.
    """
    import fcntl

    try:
        os.makedirs(job.folder, exist_ok=True)
        with open(f"{job.scratch}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield lock.fileno()
    except BlockingIOError:
        raise
    except OSError as error:
        raise Unavailable(
            f"the cache can't be written; set STN_CALLS_CACHE to a writable folder ({error})"
        ) from error


def open_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("stn_calls", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _entry() -> Path:
    """Return the cache folder for this version of the extension's sources, torch and Python."""
    if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED_TORCH_VERSIONS:
        tried = f"{SUPPORTED_TORCH_VERSIONS[0]} to {SUPPORTED_TORCH_VERSIONS[-1]}"
        raise Unavailable(f"the C++ extension supports torch {tried}, not {torch.__version__}")
    if os.name != "posix" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Unavailable("the C++ extension needs Linux or macOS, and a Python with the GIL")
    key = repr(
        (
            [path.read_bytes() for path in sorted((_folders.sources() / "calls").iterdir())],
            (torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()),
            (sysconfig.get_config_var("EXT_SUFFIX"), sysconfig.get_platform(), _FLAGS),
            # Include the C library's version, because different machines may share the cache.
            platform.libc_ver(),
        )
    )
    try:
        cache = _folders.cache("calls", "STN_CALLS_CACHE").absolute()
    except RuntimeError as error:
        raise Unavailable(
            f"no cache folder was found; set STN_CALLS_CACHE to a writable folder ({error})"
        ) from error
    return cache / _builder.digest(key.encode())


def _job(kind: str) -> _builder.Job:
    # Don't build in a frozen application (such as one made by PyInstaller). There, sys.executable
    # is the application itself, and not a Python interpreter.
    if not sys.executable or getattr(sys, "frozen", False):
        raise Unavailable(
            "testing the C++ extension needs a Python interpreter, and this application has none"
        )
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
    """Return the compiler command. The caller must append the path of the output file."""
    name, *options = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if (compiler := shutil.which(name)) is None:
        raise Unavailable(
            f"the C++ extension needs a C++ compiler, and {name} was not found; install one or "
            "set CXX to its path"
        )
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise Unavailable(
            f"the C++ extension needs Python's headers, which are not in {python}; install them "
            "(the package python3-dev)"
        )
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
