"""Writing results so that no input is lost, nor any file that we didn't write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stn._base.errors import InputError
from stn._base.files import own_files, require_own


def check_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    sources = [path for path in inputs if path.exists()]
    for path in outputs:
        if path.exists() and any(map(path.samefile, sources)):
            raise InputError(f"{path} is an input, so it can't be written; choose another place")


@contextmanager
def filling(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose files take the place of `names` in `folder` if all goes well.

    Those of `names` that are not written anew go too, since they belong to an earlier result.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, but the results need a folder")
    require_own(folder, names)  # before the work, and again after it
    with own_files(folder) as scratch:
        yield scratch
        require_own(folder, names)
        for name in names:  # all go first, so that a crash can't leave parts of two results
            (folder / name).unlink(missing_ok=True)
