"""Compiles and tests the extension. As a program, it does so in the background.

It uses the standard library alone, so that the background process needn't load torch.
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
    folder: str  # in the cache
    scratch: str  # whoever runs the job holds the lock on this
    compile: list[str]  # both commands take the extension's file as their last argument
    test: list[str]
    variables: dict[str, str]
    grace_seconds: float = 180  # how long a background build goes on after its program has ended


class Failed(Exception):
    pass


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def build(job: Job, before_test: Callable[[], object] = bool) -> None:
    """Only a build that has passed its test, in a process that may crash, gets into the cache."""
    folder, scratch = Path(job.folder), Path(job.scratch)
    shutil.rmtree(scratch, ignore_errors=True)  # of a build that was killed
    scratch.mkdir(exist_ok=True)
    built = scratch / f"{os.getpid()}.so"  # a killed build's compiler may still be writing its own
    variables = os.environ | job.variables | {"TMPDIR": str(scratch)}
    try:
        _run("did not compile", [*job.compile, str(built)], variables)
        before_test()
        _run("failed its test", [*job.test, str(built)], variables)
        for earlier in folder.glob("*.so"):
            if earlier.stem != digest(earlier.read_bytes()):  # it is damaged
                earlier.unlink(missing_ok=True)
        built.replace(folder / f"{digest(built.read_bytes())}.so")
        (folder / FAILURE).unlink(missing_ok=True)
    except Failed as error:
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
        raise Failed(f"the native one {failure}: {error}") from error
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error:" in line), lines[-1])
        raise Failed(f"the native one {failure}: {cause}")


def _give_way() -> None:
    """Take only idle processor time, and be the first to go if memory runs out."""
    with contextlib.suppress(OSError):
        os.nice(19)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _end_after(program: int, job: Job) -> None:
    with contextlib.suppress(OSError):
        while True:
            os.kill(program, 0)  # raises once the program has ended
            time.sleep(1)
    time.sleep(job.grace_seconds)
    shutil.rmtree(job.scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # this process and its compiler


def _main() -> None:
    job, program = Job(*json.loads(sys.argv[1])), os.getppid()
    # A process group of its own, and not a session: Linux shares the processors equally between
    # sessions, whatever their priorities.
    os.setpgid(0, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if os.fork():  # so that the program has no child left to wait for
        return
    _give_way()
    threading.Thread(target=_end_after, args=(program, job), daemon=True).start()
    build(job)


if __name__ == "__main__":
    _main()
