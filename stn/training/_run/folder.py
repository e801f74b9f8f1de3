"""Run folders. Each belongs to one run, which writes its files there as it goes.

With `overwrite=true`, a new run trains in a subfolder of the old one, and takes its place only once
it has finished.
"""

import errno
import itertools
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from stn._base.errors import InputError
from stn._base.files import PARTIAL_SUFFIX, remove_leftovers
from stn._base.outputs import Outputs, PathLike, replace_entries
from stn._checkpoints.format import CHECKPOINTS, LAST, read_checkpoint
from stn.training._config.stored import CONFIG

METRICS = "metrics.csv"
SUMMARY = "summary.json"
SWEEP = "multirun.yaml"
REPLACEMENT = f"replacement{PARTIAL_SUFFIX}"
_LOCK = f"{CHECKPOINTS}/run.lock"
# All that a run may write beside the files that show it to be one.
_OTHER_FILES = (
    *("splits.csv", "augmented.png", "warps.png", "warps.gif", "frames", "curves.png"),
    *("callbacks", "mistakes.png", "mistakes.csv", "optimization_results.yaml"),
)
# These stop no new run, but describe the old one, and so go when that is replaced.
_COMPANIONS = ("choice.json", "tensorboard")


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
    if not (folder / _LOCK).exists() or (folder / SUMMARY).exists() or (folder / SWEEP).exists():
        return False
    saved = [path for path in folder.rglob("*.ckpt*") if path != folder / LAST]
    try:
        stepped = (folder / LAST).exists() and read_checkpoint(folder / LAST)["global_step"] > 0
    except (InputError, KeyError):
        return False
    return not (saved or stepped)


def _taken(folder: Path) -> InputError:
    advice = f", continue it with resume={folder}" if (folder / LAST).exists() else ""
    return InputError(
        f"{folder} already holds a run; choose another output_dir{advice}, or replace it with "
        "overwrite=true"
    )


def _entries(folder: Path) -> list[str]:
    """The files and folders in `folder` that have the names of a run's or of a sweep's."""
    names = [CHECKPOINTS, CONFIG, METRICS, SUMMARY, SWEEP, *_OTHER_FILES]
    if (folder / SWEEP).exists():
        jobs = (path.parent.name for path in folder.glob(f"*/{CHECKPOINTS}"))
        names += [job for job in jobs if job != REPLACEMENT]
    return [name for name in names if os.path.lexists(folder / name)]


def place_for_run(output_dir: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()) -> Path:
    """Return the folder in which a new run may work. This only checks, and changes nothing."""
    folder = Path(output_dir).expanduser()
    is_reused = _came_to_nothing(folder)
    if not (overwrite or is_reused) and (holds_run(folder) or (folder / SUMMARY).exists()):
        raise _taken(folder)
    entries = _entries(folder)
    Outputs(overwrite or is_reused, inputs).check(folder / name for name in {SUMMARY, *entries})
    if is_reused or not entries:
        return folder
    for place in (folder, folder / REPLACEMENT):
        _require_idle(place)
    return folder / REPLACEMENT


def make_folder(output_dir: str | None, overwrite: bool, kind: str) -> Path:
    """Create the folder of `place_for_run`, without what an unfinished replacement left there."""
    if not output_dir:
        return new_folder(kind)
    folder = place_for_run(output_dir, overwrite)
    if folder != Path(output_dir).expanduser():
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def claim(output_dir: str | None, overwrite: bool, kind: str) -> Iterator[Path]:
    """A folder for a new run, which is its alone."""
    folder = make_folder(output_dir, overwrite, kind)
    is_reused = _came_to_nothing(folder)
    try:
        # Where files can't be locked, this decides a race.
        (folder / CHECKPOINTS).mkdir(exist_ok=is_reused)
    except FileExistsError:
        raise _taken(folder) from None
    with occupy(folder):
        if is_reused and not _came_to_nothing(folder):  # another run has taken it meanwhile
            raise _taken(folder)
        yield folder


def claim_for_sweep(output_dir: str | None, overwrite: bool) -> Path:
    folder = make_folder(output_dir, overwrite, "sweep")
    try:
        (folder / SWEEP).touch(exist_ok=False)
    except FileExistsError:
        raise _taken(folder) from None
    return folder


def final_place(folder: Path) -> Path:
    """Where a run folder, or a job of a sweep, will be once `finish` has been called."""
    return Path(*(part for part in folder.parts if part != REPLACEMENT))


def finish(folder: Path) -> None:
    """If this finished run or sweep is a replacement, move it into the place of the old one."""
    if (folder := folder.absolute()).name != REPLACEMENT:
        return
    _require_idle(folder.parent)
    outdated = [*_entries(folder.parent), *_COMPANIONS]
    replace_entries(folder, folder.parent, sorted(os.listdir(folder)), outdated)
    shutil.rmtree(folder, ignore_errors=True)


def release_if_empty(sweep: Path) -> None:
    """A sweep that has trained nothing must not block the corrected command."""
    if all(_came_to_nothing(job.parent) for job in sweep.glob(f"*/{CHECKPOINTS}")):
        (sweep / SWEEP).unlink(missing_ok=True)


@contextmanager
def occupy(folder: Path) -> Iterator[None]:
    """Keep other processes out of a run folder, and clear away what a killed one was writing."""
    with (folder / _LOCK).open("a") as lock:
        _lock(lock, folder, exclusive=True)
        for place in (folder, folder / CHECKPOINTS, folder / "frames"):
            remove_leftovers(place, of_any_process=True)
        yield


def _require_idle(folder: Path) -> None:
    if (folder / _LOCK).exists():
        with (folder / _LOCK).open() as lock:
            _lock(lock, folder, exclusive=False)


def _lock(file: TextIO, folder: Path, exclusive: bool) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        # Unlike flock, this lock isn't inherited by workers that outlive a killed run.
        fcntl.lockf(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise InputError(f"{folder} is in use by a run that is still going") from None
        # Some network file systems have no locks, and that must not prevent training.
