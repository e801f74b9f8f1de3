"""Pictures in a folder per class, with or without split folders above."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from stn._base.errors import InputError, list_briefly
from stn._base.files import PARTIAL_SUFFIX
from stn.data.columns import FolderNames
from stn.data.names import composed
from stn.data.readers import is_sample
from stn.data.samples import Samples, split_named
from stn.data.sources.files import Entry, list_files
from stn.data.spec import Request

log = logging.getLogger(__name__)

MAX_DEPTH = 100
_SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
    | {"lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
)


def recognizes(path: Path) -> bool:
    return path.is_dir()


def _children(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [
            entry
            for entry in entries
            if not entry.name.startswith((".", "~$"))
            and not entry.name.endswith(PARTIAL_SUFFIX)  # the unfinished work of a command
            and entry.name.lower() not in _SYSTEM_NAMES
        ]
    return sorted(visible, key=lambda entry: (composed(entry.name).casefold(), entry.name))


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back to a parent
        return
    if len(above) > MAX_DEPTH:
        raise InputError(f"{min(above)} has folders deeper than the limit of {MAX_DEPTH}")
    for entry in _children(folder):
        if entry.is_dir():
            yield from _walk(Path(entry.path), above | {real})
        else:
            yield Path(entry.path)


def find_samples(root: Path) -> list[Path]:
    """Every picture under `root`, in an order that is the same on every system."""
    pictures: list[Path] = []
    others: list[Path] = []
    for path in _walk(root):
        (pictures if is_sample(path) else others).append(path)
    if not pictures:
        found = f"; it holds {list_briefly([path.name for path in others], 3)}" if others else ""
        raise InputError(f"there are no pictures in {root}{found}")
    if others:
        names = [str(path.relative_to(root)) for path in others]
        log.info("Not pictures, so left out: %s", list_briefly(names, 3))
    return pictures


def list_samples(root: Path, request: Request) -> Samples:
    """The pictures under `root`. Those in a folder without class folders have no label."""
    if request.spec.target_columns:
        raise InputError(f"data.target_columns are those of a CSV file, but {root} is a folder")
    paths = [(path, path.parts[len(root.parts) :]) for path in find_samples(root)]
    tops = {parts[0] for _, parts in paths if len(parts) > 1}
    strays = sorted(top for top in tops if not split_named(top))
    # A class may be called "test"; only a training folder or nothing but split names means splits.
    has_splits = bool(tops) and (
        not strays or any(split_named(parts[0]) == "train" and len(parts) > 2 for _, parts in paths)
    )
    if has_splits and strays:
        raise InputError(
            f"{root} has split folders, and beside them {list_briefly(strays)}; "
            "expected only train, val and test"
        )
    depth = int(has_splits)
    labelled = any(len(parts) > depth + 1 for _, parts in paths)
    entries, loose = [], []
    for path, parts in paths:
        if len(parts) <= depth + labelled:
            loose.append("/".join(parts))
            continue
        label = composed(parts[depth]) if labelled else None
        split = split_named(parts[0]) if has_splits else None
        entries.append(Entry(str(path), "/".join(parts), label, split))
    if loose:
        log.warning("Not in a class folder, so left out: %s", list_briefly(loose, 3))
    return list_files(root, entries, kind=FolderNames)
