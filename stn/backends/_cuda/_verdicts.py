"""What became of each variant's comparison with its twin on one card, kept with the kernels."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from stn.backends._cuda import _cache

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
# Each outcome has a file of its own, so no process can write a pass over another's failure.
_BY_WEIGHT = (FAILED, PASSED, SKIPPED)


class Verdict(NamedTuple):
    variant: str
    outcome: str
    detail: str


class Verdicts:
    """If the cache can't be written they last as long as the process.

    Args:
        card: The GPU's model and its driver, as users read them.
        build: All else that shapes the machine code.
    """

    def __init__(self, card: str, build: str) -> None:
        self.card = card
        self.warned: set[str] = set()  # of what this process has warned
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
        for outcome in _BY_WEIGHT:
            if name not in self._known and (
                data := _cache.read(f"{self._folder}/{name}.{outcome}")
            ):
                self._known[name] = Verdict(*data.decode().split("\n", 2))
        return self._known.get(name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
