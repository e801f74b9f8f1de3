"""Memory checks that reject oversized work before the operating system kills the process."""

import contextlib
from pathlib import Path

import psutil

from stn._base.errors import InputError


def require_memory(needed: float, what: str, advice: str) -> None:
    """Raise an InputError if `needed` bytes exceed the machine's total memory.

    `needed` must be a lower bound, so that work that could fit is never rejected.
    """
    total = psutil.virtual_memory().total
    if needed > total:
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, and this machine has "
            f"{total / 1e9:,.1f} GB; {advice}"
        )


def free_memory() -> int:
    """Return the available memory in bytes, respecting the limit of a container or cluster job.

    psutil reports the memory of the whole machine, so the cgroup limits are read as well.
    """
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().lstrip("/")
        for folder in ("/sys/fs/cgroup" / part for part in (Path(group), *Path(group).parents)):
            with contextlib.suppress(OSError, ValueError):  # Skip a cgroup that has no limit.
                limit = int((folder / "memory.max").read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # Count only anonymous memory as used, because the file cache can be reclaimed.
                free = min(free, limit - int(usage["anon"]))
    return free
