"""A pytest plugin that lets several worker processes divide the tests among themselves.

Each worker claims the next unclaimed test, runs it, and writes the result to the results file.
"""

from __future__ import annotations

import faulthandler
import hashlib
import os
import signal
import time
from collections.abc import Generator
from pathlib import Path

import pytest
import torch

from gpu_check.journal import FAILED, NOT_RUN, PASSED, PLANNED, STARTED, Journal


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path)
    parser.addoption("--step")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker(Journal(config.option.journal), config.option.step))
    # On SIGUSR1, print the stack, which shows where a test hangs.
    faulthandler.register(signal.SIGUSR1, os.dup(2))


class _Worker:
    def __init__(self, journal: Journal, step: str) -> None:
        self.journal, self.step = journal, step
        self.outcome: tuple[str, dict[str, str]] = PASSED, {}  # The result of the current test.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            state, details = _outcome_of(report)
            self.journal.write(self.step, state, report.nodeid, **details)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo and call.excinfo.errisinstance(torch.OutOfMemoryError):
            report.outcome, report.longrepr = "skipped", ("", 0, "the GPU has too little memory")
        if not report.passed and self.outcome[0] == PASSED:
            self.outcome = _outcome_of(report)
        return report

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = [
            i for i in session.items if {"device", "gpu"} & set(getattr(i, "fixturenames", ()))
        ]
        # Operators can be called through the C++ extension or through Python. Run the tests that
        # use the extension first, because most users call the operators that way.
        items.sort(key=lambda item: "-python" in item.name)
        self.journal.write(self.step, PLANNED, *(item.nodeid for item in items))
        for item in filter(self._claim, items):
            self.outcome, start = (PASSED, {}), time.time()
            self.journal.write(self.step, STARTED, item.nodeid, pid=os.getpid(), time=start)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            (state, details), seconds = self.outcome, round(time.time() - start, 2)
            self.journal.write(self.step, state, item.nodeid, seconds=seconds, **details)
            if torch.cuda.is_initialized():
                # After a kernel fault, CUDA is unusable in this process and these calls raise an
                # error. That ends this worker, and a new worker runs the remaining tests.
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        return True

    def _claim(self, item: pytest.Item) -> bool:
        name = hashlib.sha256(item.nodeid.encode()).hexdigest()
        try:
            (self.journal.folder / "claims" / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _outcome_of(report: pytest.CollectReport | pytest.TestReport) -> tuple[str, dict[str, str]]:
    if isinstance(report.longrepr, tuple):
        return NOT_RUN, {"why": report.longrepr[2].removeprefix("Skipped: ")}
    crash = getattr(report.longrepr, "reprcrash", None)
    why = crash.message.partition("\n")[0] if crash else report.longreprtext.splitlines()[-1]
    return FAILED, {"why": why, "details": report.longreprtext, "output": report.capstdout[-2000:]}
