"""Run the processes of a GPU check step until they finish or time out, and record the results."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import IO

import pytest

from gpu_check.journal import FAILED, NOT_RUN, NOT_RUN_STATUS, PASSED, PLANNED, STARTED, Journal

OUT_OF_TIME = "time ran out"
_POLL_SECONDS = 0.1

Process = subprocess.Popen[bytes]


def run_program(journal: Journal, step: str, arguments: Sequence[str], deadline: float) -> None:
    """Run a Python program, print its output as it arrives, and record one result in `journal`."""
    path = journal.folder / f"{step}.log"
    with path.open("ab") as log, path.open(errors="replace") as shown:
        process, last = _start(arguments, log), ""
        try:
            while True:
                status = process.poll()
                print(text := shown.read(), end="")
                last = (last + text)[-500:]
                if status is not None or time.time() > deadline:
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            _kill(process)
    if status is None:
        why = f"{OUT_OF_TIME}; the partial output is in {path.name}"
        journal.write(step, NOT_RUN, step, why=why)
    elif status != 0:
        state = NOT_RUN if status == NOT_RUN_STATUS else FAILED
        journal.write(step, state, step, why=last.strip().rpartition("\n")[2] or f"exit {status}")
    else:
        journal.write(step, PASSED, step)


def run_tests(
    journal: Journal,
    step: str,
    arguments: Sequence[str],
    deadline: float,
    workers: int,
    patience: float,
) -> None:
    """Run pytest in `workers` parallel processes until the tests finish or `deadline` passes.

    A test fails if it crashes or takes more than `patience` seconds. Its worker is then replaced,
    so the other tests still run.
    """
    command = ["-m", "pytest", "-q", "-p", "gpu_check.plugin", "-p", "no:cacheprovider"]
    command += [f"--journal={journal.folder}", f"--step={step}", *arguments]
    with (journal.folder / f"{step}.log").open("ab") as log:
        running = [_start(command, log) for _ in range(workers)]
        try:
            while running and time.time() < deadline:
                time.sleep(_POLL_SECONDS)
                for process in [p for p in running if _has_ended(journal, step, p, patience)]:
                    running.remove(process)
                    _kill(process)
                    # Start a new worker only if tests remain and the old worker started at least
                    # one test. If it failed before its first test, a new one would too.
                    if journal.entries(step, PLANNED) and process.pid in journal.workers:
                        running.append(_start(command, log))
        finally:
            for process in running:
                _kill(process)
    journal.read_new_entries()
    if running and not journal.has_entries(step):
        journal.write(step, NOT_RUN, step, why=OUT_OF_TIME)
    elif not running and (journal.entries(step, PLANNED) or not journal.has_entries(step)):
        if process.returncode in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            journal.write(step, NOT_RUN, step, why="this step has no tests for these backends")
        else:
            journal.write(step, FAILED, step, why=f"pytest stopped early; see {step}.log")


def _has_ended(journal: Journal, step: str, process: Process, patience: float) -> bool:
    status = process.poll()
    journal.read_new_entries()
    for entry in journal.entries(step, STARTED):
        if entry["pid"] != process.pid:
            continue
        if status is not None:
            why = f"crashed with exit status {status}"
        elif time.time() - entry["time"] > patience:
            why = f"hung for {patience:g} s; {step}.log shows where"
            process.send_signal(signal.SIGUSR1)
            time.sleep(_POLL_SECONDS)
            _kill(process)
        else:
            continue
        journal.write(step, FAILED, entry["check"], why=why)
        return True
    return status is not None


def _start(arguments: Sequence[str], log: IO[bytes]) -> Process:
    command = [sys.executable, *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
    )


def _kill(process: Process) -> None:
    """Kill a process and its children.

    Wait only briefly for the process to exit, because one that is stuck in the GPU driver may never
    do so.
    """
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)
