"""Stores whether each compiled kernel matched the reference implementation on a given GPU."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from stn.backends._cuda import _cache

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
# A kernel's result is stored in a file whose name includes the outcome, so that one process can't
# overwrite another process's failure with a pass. If a kernel has several files, the outcome that
# comes first in this tuple is used.
_BY_PRIORITY = (FAILED, PASSED, SKIPPED)


class Verdict(NamedTuple):
    variant: str
    outcome: str
    detail: str


class Verdicts:
    """The results of the kernels' correctness checks on one GPU model, kept in the disk cache.

    If the cache can't be written, the results are kept only in memory.

    Args:
        card: The GPU's model and driver version, as shown to users.
        build: A string that identifies everything else that affects the compiled code.
    """

    def __init__(self, card: str, build: str) -> None:
        self.card = card
        self.warned: set[str] = set()  # the warnings that this process has already given
        self._folder = f"checked/{_digest(card + build)}"
        self._known: dict[str, Verdict] = {}

    def of(self, variant: str) -> Verdict | None:
        return self._look_up(_digest(variant))

    def keep(self, verdict: Verdict) -> None:
        name = _digest(verdict.variant)
        self._known[name] = verdict
        _cache.write(f"{self._folder}/{name}.{verdict.outcome}", "\n".join(verdict).encode())

    def listed(self) -> list[Verdict]:
        names = {name.partition(".")[0] for name in _cache.names(self._folder)} | {*self._known}
        return sorted(filter(None, map(self._look_up, names)))

    def _look_up(self, name: str) -> Verdict | None:
        for outcome in _BY_PRIORITY:
            if name not in self._known and (
                data := _cache.read(f"{self._folder}/{name}.{outcome}")
            ):
                self._known[name] = Verdict(*data.decode().split("\n", 2))
        return self._known.get(name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
