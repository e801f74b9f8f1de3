"""Refusing work that can't fit, before the system kills the process for it."""

import contextlib
from pathlib import Path

import psutil

from stn._base.errors import InputError


def require_memory(needed: float, what: str, advice: str) -> None:
    """`needed` must be a lower bound, in bytes, so that nothing that could run is refused."""
    total = psutil.virtual_memory().total
    if needed > total:
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{total / 1e9:,.1f} GB; {advice}"
        )


def free_memory() -> int:
    """In bytes. psutil reports the whole machine's, also to a container or a job with a limit."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().lstrip("/")
        for folder in ("/sys/fs/cgroup" / part for part in (Path(group), *Path(group).parents)):
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                limit = int((folder / "memory.max").read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, limit - int(usage["anon"]))  # cached files give way
    return free
