"""Run folders: never shared between runs, and never overwritten."""

import errno
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stn._base.errors import InputError
from stn._base.files import PARTIAL_SUFFIX
from stn._checkpoints.format import CHECKPOINTS, LAST, read_checkpoint
from stn.training._config.stored import CONFIG

METRICS = "metrics.csv"
SUMMARY = "summary.json"
SWEEP = "multirun.yaml"
_LOCK = ".lock"
# All that a run may write beside the files that show it to be one.
_OTHER_FILES = (
    *("splits.csv", "augmented.png", "warps.png", "warps.gif", "frames", "curves.png"),
    *("callbacks", "mistakes.png", "mistakes.csv", "optimization_results.yaml"),
)


def new_folder(kind: str) -> Path:
    """A folder under outputs/ that no other process has, even one started in the same second."""
    stem = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{kind}"
    Path("outputs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = Path("outputs", stem if attempt == 1 else f"{stem}_{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINTS, CONFIG, METRICS, SWEEP))


def _came_to_nothing(folder: Path) -> bool:
    """Whether the folder's run has kept no step, so that nothing is lost if another takes it."""
    is_ours = (folder / _LOCK).exists() and (folder / CHECKPOINTS).is_dir()
    if not is_ours or (folder / SUMMARY).exists() or (folder / SWEEP).exists():
        return False
    saved = [path for path in folder.rglob("*.ckpt*") if path != folder / LAST]
    try:
        stepped = (folder / LAST).exists() and read_checkpoint(folder / LAST)["global_step"] > 0
    except (InputError, KeyError):
        return False
    return not (saved or stepped)


def _taken(folder: Path) -> InputError:
    advice = f", or continue it with resume={folder}" if (folder / LAST).exists() else ""
    return InputError(f"{folder} already holds a run; choose another output_dir{advice}")


def check_free(output_dir: str | Path, inputs: Iterable[str] = ()) -> None:
    """`inputs` are the files that the run reads, which a failed run's folder may hold too."""
    folder = Path(output_dir).expanduser()
    theirs = [name for name in _OTHER_FILES if os.path.lexists(folder / name)]
    if _came_to_nothing(folder):
        read = {Path(path).resolve() for path in inputs}
        theirs = [name for name in (*theirs, METRICS) if (folder / name).resolve() in read]
    elif holds_run(folder) or (folder / SUMMARY).exists():
        raise _taken(folder)
    if theirs:
        raise InputError(f"a run would overwrite {folder / theirs[0]}; choose another output_dir")


@contextmanager
def claim(output_dir: str | None, kind: str) -> Iterator[Path]:
    """A folder for a new run, which is its alone."""
    folder = Path(output_dir).expanduser() if output_dir else new_folder(kind)
    check_free(folder)
    reused = _came_to_nothing(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with occupy(folder):
        try:
            # Where files can't be locked, this decides a race.
            (folder / CHECKPOINTS).mkdir(exist_ok=reused)
        except FileExistsError:
            raise _taken(folder) from None
        check_free(folder)
        yield folder


def claim_for_sweep(output_dir: str | None) -> Path:
    folder = Path(output_dir).expanduser() if output_dir else new_folder("sweep")
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / SWEEP).touch(exist_ok=False)
    except FileExistsError:
        raise _taken(folder) from None
    return folder


def release_if_empty(sweep: Path) -> None:
    """A sweep that has trained nothing must not block the corrected command."""
    if all(_came_to_nothing(job.parent) for job in sweep.glob(f"*/{CHECKPOINTS}")):
        (sweep / SWEEP).unlink(missing_ok=True)


def report_folder(output_dir: str | None, kind: str) -> Path:
    """A folder for a report, which may replace an earlier report but not a run's files."""
    folder = Path(output_dir).expanduser() if output_dir else new_folder(kind)
    if kind == "eval" and holds_run(folder):
        raise InputError(f"{folder} holds a run, whose {SUMMARY} would be lost; use a subfolder")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Keep other processes out of a run folder, and clear away what a killed one was writing."""
    with (folder / _LOCK).open("a") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                # Unlike flock, this lock isn't inherited by workers that outlive a killed run.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"{folder} is in use by a run that is still going") from None
                # Some network filesystems have no locks; that must not prevent training.
        for place in (folder, folder / CHECKPOINTS):
            for leftover in place.glob(f".{'[0-9a-f]' * 12}{PARTIAL_SUFFIX}"):
                leftover.unlink()
        yield
