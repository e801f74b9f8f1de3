"""The results file, which all processes of a GPU check share.

Each process appends a result as soon as it has one, so no results are lost if a process is killed.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

PLANNED, STARTED = "planned", "started"
PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"

Entry = dict[str, Any]
# The exit status with which a check's script reports that it could not run. scripts/check_gpu also
# exits with this status if no check failed but some were not run.
NOT_RUN_STATUS = 3


class Journal:
    """A reader and writer of results.jsonl. The latest entry for a check gives its state."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "results.jsonl"
        self.latest: dict[str, Entry] = {}
        self.workers: set[int] = set()  # The IDs of the processes that have started a test.
        self._read = 0

    def write(self, step: str, state: str, *checks: str, **details: object) -> None:
        entries = ({"step": step, "check": check, "state": state, **details} for check in checks)
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:  # A single write call keeps the lines of different processes from being interleaved.
            os.write(file, "".join(json.dumps(entry) + "\n" for entry in entries).encode())
        finally:
            os.close(file)

    def read_new_entries(self) -> None:
        """Read the entries that were added since the last call, and print any failures."""
        with self.path.open("rb") as file:
            file.seek(self._read)
            data = file.read()
        data = data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        for entry in map(json.loads, data.splitlines()):
            if entry["state"] != PLANNED or entry["check"] not in self.latest:
                self.latest[entry["check"]] = entry
            if entry["state"] == STARTED:
                self.workers.add(entry["pid"])
            if entry["state"] == FAILED:
                print(_line(entry))

    def has_entries(self, step: str) -> bool:
        return any(entry["step"] == step for entry in self.latest.values())

    def entries(self, step: str, *states: str) -> list[Entry]:
        return [e for e in self.latest.values() if e["step"] == step and e["state"] in states]

    def summary(self, step: str) -> str:
        failed, missed = self.entries(step, FAILED), self.entries(step, NOT_RUN)
        counts = (
            f"{len(self.entries(step, PASSED))} passed, {len(failed)} failed, {len(missed)} not run"
        )
        reasons = Counter(entry["why"] for entry in missed)
        lines = [*map(_line, failed), *(f"{n} {NOT_RUN}: {why}" for why, n in reasons.items())]
        return "\n  ".join([f"{step}: {counts}", *lines])


def _line(entry: Entry) -> str:
    return f"{FAILED} {entry['check']}: {entry['why']}"
