"""Compiles and tests the C++ extension.

When this module is run as a script, it builds the extension in a background process.

This module imports only the standard library, so that the background process does not load torch.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FAILURE = "failure.txt"


class Job(NamedTuple):
    """The folders and commands for one build of the extension."""

    folder: str  # the cache folder that receives the finished extension
    scratch: str  # a temporary folder; the process that runs the job locks `<scratch>.lock`
    # `compile` and `test` are commands. The path of the extension file is appended to each.
    compile: list[str]
    test: list[str]
    variables: dict[str, str]
    grace_seconds: float = 180  # how long a background build continues after the program exits


class BuildFailed(Exception):
    pass


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def build(job: Job, before_test: Callable[[], object] = bool) -> None:
    """Compile the extension, test it, and move it into the cache if the test passes.

    The test runs in a separate process, because a faulty build may crash.
    """
    folder, scratch = Path(job.folder), Path(job.scratch)
    shutil.rmtree(scratch, ignore_errors=True)  # a build that was killed may have left files
    scratch.mkdir(exist_ok=True)
    # Use the process ID as the file name. If an earlier build was killed, its compiler may still be
    # writing another file to this folder.
    built = scratch / f"{os.getpid()}.so"
    variables = os.environ | job.variables | {"TMPDIR": str(scratch)}
    try:
        _run("did not compile", [*job.compile, str(built)], variables)
        before_test()
        _run("failed its test", [*job.test, str(built)], variables)
        for earlier in folder.glob("*.so"):
            # Delete earlier builds that are damaged. A finished build is named after its checksum,
            # so it is damaged if the name and the checksum differ.
            if earlier.stem != digest(earlier.read_bytes()):
                earlier.unlink(missing_ok=True)
        built.replace(folder / f"{digest(built.read_bytes())}.so")
        (folder / FAILURE).unlink(missing_ok=True)
    except BuildFailed as error:
        (folder / FAILURE).write_text(str(error), encoding="utf-8")
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run(failure: str, command: list[str], variables: dict[str, str]) -> None:
    try:
        done = subprocess.run(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise BuildFailed(f"the C++ extension {failure}: {error}") from error
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error:" in line), lines[-1])
        raise BuildFailed(f"the C++ extension {failure}: {cause}")


def _lower_priority() -> None:
    """Give this process the lowest CPU priority.

    On Linux, also ask the system to kill this process first if memory runs out.
    """
    with contextlib.suppress(OSError):
        os.nice(19)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _stop_after_exit(program: int, job: Job) -> None:
    """Stop the build `job.grace_seconds` after the user's program has exited.

    `program` is the process ID of that program.
    """
    with contextlib.suppress(OSError):
        while True:
            os.kill(program, 0)  # signal 0 does nothing, but raises if the process has exited
            time.sleep(1)
    time.sleep(job.grace_seconds)
    shutil.rmtree(job.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # kills this process and the compiler that it started


def _main() -> None:
    job, program = Job(*json.loads(sys.argv[1])), os.getppid()
    # Start a new process group but not a new session. Linux divides CPU time equally between
    # sessions, regardless of the priorities of their processes. In its own session, the build would
    # therefore slow down the user's program.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if os.fork():  # fork and exit, so that the user's program has no child process to wait for
        return
    _lower_priority()
    threading.Thread(target=_stop_after_exit, args=(program, job), daemon=True).start()
    build(job)


if __name__ == "__main__":
    _main()
