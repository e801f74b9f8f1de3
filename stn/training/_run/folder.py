"""Creates, locks and replaces run folders.

A run folder holds the output files of one training run. With `overwrite=true`, a new run writes to
a subfolder of the old run's folder. The new files replace the old ones only after the new run has
finished.
"""

import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stn._base.errors import InputError
from stn._base.files import PARTIAL_SUFFIX, lock_file, remove_leftovers
from stn._base.outputs import Outputs, PathLike, replace_entries
from stn._checkpoints.format import CHECKPOINTS, LAST, read_checkpoint
from stn.training._config.stored import CONFIG

METRICS = "metrics.csv"
SUMMARY = "summary.json"
SWEEP = "multirun.yaml"
REPLACEMENT = f"replacement{PARTIAL_SUFFIX}"
_LOCK = f"{CHECKPOINTS}/run.lock"
# The files and subfolders that a training run may write, besides its checkpoints, config, metrics
# and summary. They are deleted when a new run replaces that run. `holds_run` ignores them.
_OTHER_FILES = (
    *("splits.csv", "augmented.png", "warps.png", "warps.gif", "frames", "curves.png"),
    *("callbacks", "mistakes.png", "mistakes.csv", "optimization_results.yaml"),
)
# These files and folders don't prevent a new training run from using an output folder. But if the
# new run replaces an old run, they are deleted, because they describe the old run.
_RELATED_ENTRIES = ("choice.json", "tensorboard")


def new_folder(kind: str) -> Path:
    """Create and return a new folder under outputs/, named by the current time and `kind`.

    The folder is unique even if another process starts in the same second.
    """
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


def _holds_unstarted_run(folder: Path) -> bool:
    """Return whether the folder holds a training run that has saved no progress.

    A checkpoint of step 0 does not count as progress. A new run may reuse such a folder.
    """
    if not (folder / _LOCK).exists() or (folder / SUMMARY).exists() or (folder / SWEEP).exists():
        return False
    saved = [path for path in folder.rglob("*.ckpt*") if path != folder / LAST]
    try:
        stepped = (folder / LAST).exists() and read_checkpoint(folder / LAST)["global_step"] > 0
    except (InputError, KeyError):
        return False
    return not (saved or stepped)


def _folder_taken_error(folder: Path) -> InputError:
    advice = f", continue it with resume={folder}" if (folder / LAST).exists() else ""
    return InputError(
        f"{folder} already holds a run; choose another output_dir{advice}, or replace it with "
        "overwrite=true"
    )


def _run_entries(folder: Path) -> list[str]:
    """Return the names of the files and subfolders in `folder` that belong to a run or a sweep."""
    names = [CHECKPOINTS, CONFIG, METRICS, SUMMARY, SWEEP, *_OTHER_FILES]
    if (folder / SWEEP).exists():
        jobs = (path.parent.name for path in folder.glob(f"*/{CHECKPOINTS}"))
        names += [job for job in jobs if job != REPLACEMENT]
    return [name for name in names if os.path.lexists(folder / name)]


def check_run_folder(
    output_dir: PathLike, overwrite: bool, inputs: Iterable[PathLike] = ()
) -> Path:
    """Return the folder that a new run should write to, without creating or changing anything.

    This is `output_dir`, or a temporary subfolder of it if existing results are to be overwritten.
    """
    folder = Path(output_dir).expanduser()
    is_reused = _holds_unstarted_run(folder)
    if not (overwrite or is_reused) and (holds_run(folder) or (folder / SUMMARY).exists()):
        raise _folder_taken_error(folder)
    entries = _run_entries(folder)
    Outputs(overwrite or is_reused, inputs).check(folder / name for name in {SUMMARY, *entries})
    if is_reused or not entries:
        return folder
    for place in (folder, folder / REPLACEMENT):
        _require_unlocked(place)
    return folder / REPLACEMENT


def make_folder(output_dir: str | None, overwrite: bool, kind: str) -> Path:
    """Create and return the folder for a new run.

    If `overwrite` is true and `output_dir` holds results, the new run's folder is a temporary
    subfolder of `output_dir`. If an earlier run left this subfolder behind, it is deleted first.
    """
    if not output_dir:
        return new_folder(kind)
    folder = check_run_folder(output_dir, overwrite)
    if folder != Path(output_dir).expanduser():
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def claim(output_dir: str | None, overwrite: bool, kind: str) -> Iterator[Path]:
    """Create the folder for a new run, and lock it for the duration of the block."""
    folder = make_folder(output_dir, overwrite, kind)
    is_reused = _holds_unstarted_run(folder)
    try:
        # Two runs may start at the same time. Only one of them can create this subfolder, so only
        # one gets the run folder, even on a file system without locks.
        (folder / CHECKPOINTS).mkdir(exist_ok=is_reused)
    except FileExistsError:
        raise _folder_taken_error(folder) from None
    with lock_folder(folder):
        # Check again, because another run may have used the folder before it was locked.
        if is_reused and not _holds_unstarted_run(folder):
            raise _folder_taken_error(folder)
        yield folder


def claim_for_sweep(output_dir: str | None, overwrite: bool) -> Path:
    folder = make_folder(output_dir, overwrite, "sweep")
    try:
        (folder / SWEEP).touch(exist_ok=False)
    except FileExistsError:
        raise _folder_taken_error(folder) from None
    return folder


def final_path(folder: Path) -> Path:
    """Return the path that a run folder will have after `finish` has moved it into place.

    A run that overwrites old results first writes to a temporary subfolder, whose name is the
    constant `REPLACEMENT`. This function removes that name wherever it occurs in the path, so it
    also works for the folder of one job in a sweep.
    """
    return Path(*(part for part in folder.parts if part != REPLACEMENT))


def finish(folder: Path) -> None:
    """Replace the old results in the parent of `folder` with the finished run or sweep in `folder`.

    Do nothing unless `folder` is the temporary subfolder that is used for `overwrite=true`.
    """
    if (folder := folder.absolute()).name != REPLACEMENT:
        return
    _require_unlocked(folder.parent)
    outdated = [*_run_entries(folder.parent), *_RELATED_ENTRIES]
    replace_entries(folder, folder.parent, sorted(os.listdir(folder)), outdated)
    shutil.rmtree(folder, ignore_errors=True)


def release_if_empty(sweep: Path) -> None:
    """Remove a sweep's multirun.yaml if no job in the sweep has saved any training progress.

    A checkpoint of step 0 does not count as progress. multirun.yaml marks the folder as used. Once
    that file is removed, the user can run a corrected command with the same output folder.
    """
    if all(_holds_unstarted_run(job.parent) for job in sweep.glob(f"*/{CHECKPOINTS}")):
        (sweep / SWEEP).unlink(missing_ok=True)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock a run folder during the `with` block.

    Half-written files that a killed run left in the folder are deleted before the block starts.
    """
    with (folder / _LOCK).open("a") as lock:
        lock_file(lock, folder, exclusive=True)
        for place in (folder, folder / CHECKPOINTS, folder / "frames"):
            remove_leftovers(place, of_any_process=True)
        yield


def _require_unlocked(folder: Path) -> None:
    if (folder / _LOCK).exists():
        with (folder / _LOCK).open() as lock:
            lock_file(lock, folder, exclusive=False)
