"""The rule for all that a command writes.

An output that exists is refused before any work, unless the user has set `overwrite=true`. An input
is never replaced. Results are written to a scratch folder, and take the place of the old ones only
once they are complete.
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
    """The path that `key` names. Requiring a suffix keeps a slip from replacing a checkpoint."""
    path = Path(value).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{key} must be a file that ends in {' or '.join(suffixes)}, got {value}")
    return path


class Outputs:
    """Checks and writes the outputs of one command.

    Args:
        overwrite: whether outputs that exist may be replaced.
        inputs: the files that the command reads.
    """

    def __init__(self, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
        self._overwrite, self._inputs = overwrite, list(inputs)

    def check(self, paths: Iterable[Path]) -> None:
        """Raise unless each of these files or folders may be written."""
        paths = list(paths)
        existing = [path for path in paths if os.path.lexists(path)]
        for path in existing:
            if any(_identity(each) in self._input_identities for each in (path, *_within(path))):
                raise InputError(f"{path} is an input or holds one; choose another place to write")
        if existing and not self._overwrite:
            raise InputError(
                f"{existing[0]} exists; add overwrite=true to replace it, or choose another place"
            )
        for path in filter(_is_protected, existing):
            raise InputError(f"{path} belongs to another user, who alone can replace it")
        for folder in {_nearest_existing(parent) for parent in {path.parent for path in paths}}:
            if not folder.is_dir():
                raise InputError(f"{folder} is a file, but the results need a folder")
            if not os.access(folder, os.W_OK):
                raise InputError(f"you have no permission to write in {folder}")

    @cached_property
    def _input_identities(self) -> set[tuple[int, int] | None]:
        return {_identity(Path(path).expanduser()) for path in self._inputs} - {None}

    @contextmanager
    def writing(self, folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
        """Yield a scratch folder, whose files move into `folder` if the block ends without error.

        Files named in `outdated` belong to the old result, and are removed along with it.
        """
        # Renaming is atomic only within a file system, so stay as near to `folder` as possible.
        place = _nearest_existing(folder)
        if not (place.is_dir() and os.access(place, os.W_OK)):
            place = Path(tempfile.gettempdir())  # the block may turn out to write nothing
        for each in {place, folder.parent}:
            remove_leftovers(each)
        scratch = scratch_path(place)
        try:
            scratch.mkdir()
            yield scratch
            written = files_in(scratch)
            self.check(folder / name for name in (*written, *outdated))
            for name in filter(lambda name: (folder / name).is_dir(), written):
                raise InputError(f"{folder / name} is a folder, but the result is a file")
            replace_entries(scratch, folder, written, outdated)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    """The relative paths of all files under `folder`."""
    return sorted(str(path.relative_to(folder)) for path in _within(folder) if path.is_file())


def replace_entries(
    source: Path, folder: Path, names: Iterable[str], outdated: Iterable[str] = ()
) -> None:
    """Move `names` from `source` into `folder`, and remove `outdated` there: all of it, or none."""
    names, old = list(names), scratch_path(source)
    replaced = [name for name in {*names, *outdated} if os.path.lexists(folder / name)]
    # The old entries all leave first, so that even a kill can't mix the files of two results.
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


def _within(path: Path) -> Iterable[Path]:
    return path.rglob("*") if path.is_dir() else ()


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all names and links of one file, and None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _is_protected(path: Path) -> bool:
    """In a folder with the sticky bit, such as /tmp, only a file's owner may replace it."""
    folder = path.parent.stat()
    is_sticky = bool(folder.st_mode & stat.S_ISVTX)
    return is_sticky and os.geteuid() not in (0, folder.st_uid, path.lstat().st_uid)
