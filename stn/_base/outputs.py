"""Safe writing of every command's outputs.

If an output already exists, the command stops before it does any work, unless the user has set
`overwrite=true`. An input is never replaced. Results are written to a temporary folder, and they
replace the old results only when they are complete.
"""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from stn._base.errors import InputError
from stn._base.files import remove_leftovers, scratch_path

PathLike = str | os.PathLike[str]


def output_file(key: str, value: str, suffixes: tuple[str, ...]) -> Path:
    """Return `value` as a path, after checking that it ends in one of `suffixes`.

    This check prevents a mistyped output path from overwriting another kind of file, such as a
    checkpoint. `key` is the name of the setting, for the error message.
    """
    path = Path(value).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{key} must be a file that ends in {' or '.join(suffixes)}, got {value}")
    return path


class Outputs:
    """Checks and writes the outputs of one command.

    Args:
        overwrite: Whether existing outputs may be replaced.
        inputs: The files that the command reads, which are never replaced.
    """

    def __init__(self, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
        self._overwrite, self._inputs = overwrite, list(inputs)

    def check(self, paths: Iterable[Path]) -> None:
        """Raise an InputError if the command is not allowed to write one of these paths."""
        paths = list(paths)
        existing = [path for path in paths if os.path.lexists(path)]
        for path in existing:
            if any(_file_id(each) in self._input_ids for each in (path, *_descendants(path))):
                raise InputError(f"{path} is an input or contains one; choose another output path")
        if existing and not self._overwrite:
            raise InputError(
                f"{existing[0]} exists; add overwrite=true to replace it, or choose another path"
            )
        for path in filter(_is_protected, existing):
            raise InputError(
                f"{path} belongs to another user and can't be replaced; choose another output path"
            )
        for folder in {_nearest_existing(parent) for parent in {path.parent for path in paths}}:
            if not folder.is_dir():
                raise InputError(
                    f"{folder} is a file, but the results need a folder; choose another output path"
                )
            if not os.access(folder, os.W_OK):
                raise InputError(
                    f"you have no permission to write in {folder}; choose another output path"
                )

    @cached_property
    def _input_ids(self) -> set[tuple[int, int] | None]:
        return {_file_id(Path(path).expanduser()) for path in self._inputs} - {None}

    @contextmanager
    def writing(self, folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a temporary folder, whose files move into `folder` if the `with` block succeeds.

        `outdated` names files of an earlier result, which are removed when the new files move in.
        """
        # A rename is atomic only within one filesystem. So create the temporary folder in `folder`,
        # or in its nearest parent that exists.
        scratch_parent = _nearest_existing(folder)
        if not (scratch_parent.is_dir() and os.access(scratch_parent, os.W_OK)):
            # The destination is not writable, so use the system's temporary folder. Don't fail yet,
            # because the caller's `with` block might write no files.
            scratch_parent = Path(tempfile.gettempdir())
        for each in {scratch_parent, folder.parent}:
            remove_leftovers(each)
        scratch = scratch_path(scratch_parent)
        try:
            scratch.mkdir()
            yield scratch
            written = files_in(scratch)
            self.check(folder / name for name in (*written, *outdated))
            for name in filter(lambda name: (folder / name).is_dir(), written):
                raise InputError(
                    f"{folder / name} is a folder, but the result is a file; move the folder, or "
                    "choose another output path"
                )
            replace_entries(scratch, folder, written, outdated)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    """Return the sorted relative paths of all files under `folder`."""
    return sorted(str(path.relative_to(folder)) for path in _descendants(folder) if path.is_file())


def replace_entries(
    source: Path, folder: Path, names: Iterable[str], outdated: Iterable[str] = ()
) -> None:
    """Move the files or folders listed in `names` from `source` into `folder`.

    Those listed in `outdated` are removed from `folder`. If any move fails, the earlier moves are
    undone.
    """
    names, old = list(names), scratch_path(source)
    replaced = [name for name in {*names, *outdated} if os.path.lexists(folder / name)]
    # Move all old entries out first, so that even a killed process can't leave a mix of old and
    # new results.
    moves = [(folder / name, old / str(number)) for number, name in enumerate(replaced)]
    moves += [(source / name, folder / name) for name in names]
    done = []
    try:
        for origin, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(origin, destination)
            done.append((origin, destination))
    except BaseException:
        for origin, destination in reversed(done):
            with suppress(OSError):
                shutil.move(destination, origin)
        raise
    shutil.rmtree(old, ignore_errors=True)


def _descendants(path: Path) -> Iterable[Path]:
    return path.rglob("*") if path.is_dir() else ()


def _file_id(path: Path) -> tuple[int, int] | None:
    """Return the file's device and inode numbers, or None if the file is missing.

    All links to a file give the same result.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _is_protected(path: Path) -> bool:
    """Return whether `path` is another user's file in a folder with the sticky bit, such as /tmp.

    In such a folder, only the owner of a file may replace it.
    """
    folder = path.parent.stat()
    is_sticky = bool(folder.st_mode & stat.S_ISVTX)
    return is_sticky and os.geteuid() not in (0, folder.st_uid, path.lstat().st_uid)
