"""Listing a dataset that has one folder of images per class.

The class folders may be inside folders named `train`, `val` and `test`.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

from stn._base.errors import InputError, list_briefly
from stn.data.columns import FolderNames
from stn.data.names import normalized_name, visible_entries
from stn.data.readers import is_sample
from stn.data.samples import Samples, split_named
from stn.data.sources.files import Entry, list_files
from stn.data.spec import Request

log = logging.getLogger(__name__)

MAX_DEPTH = 100


def recognizes(path: Path) -> bool:
    """Return whether `path` is a folder."""
    return path.is_dir()


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    # Stop if a symbolic link leads back to a parent folder, because the walk would never end.
    if real in above:
        return
    if len(above) > MAX_DEPTH:
        raise InputError(f"{min(above)} has folders nested deeper than the limit of {MAX_DEPTH}")
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry.path), above | {real})
        else:
            yield Path(entry.path)


def find_samples(root: Path) -> list[Path]:
    """Return all image and scan files under `root`, in the same order on every operating system."""
    images: list[Path] = []
    others: list[Path] = []
    for path in _walk(root):
        (images if is_sample(path) else others).append(path)
    if not images:
        found = f"; it holds {list_briefly([path.name for path in others], 3)}" if others else ""
        raise InputError(f"there are no images in {root}{found}")
    if others:
        names = [str(path.relative_to(root)) for path in others]
        log.info("Ignoring these files, which are not images: %s", list_briefly(names, 3))
    return images


def list_samples(root: Path, request: Request) -> Samples:
    """List the images under `root`. Each image's label is the name of its class folder.

    If there are no class folders, the images have no labels.
    """
    if request.spec.target_columns:
        raise InputError(
            f"data.target_columns applies to a CSV file, but {root} is a folder; unset "
            "data.target_columns, or set data.root to a CSV file"
        )
    paths = [(path, path.parts[len(root.parts) :]) for path in find_samples(root)]
    top_folders = {parts[0] for _, parts in paths if len(parts) > 1}
    other_folders = sorted(top for top in top_folders if not split_named(top))
    # A folder named "test" could be either a split or a class. The top-level folders are treated as
    # splits if every one of them has the name of a split. They are also treated as splits if one of
    # them is named like the training split and has subfolders.
    has_splits = bool(top_folders) and (
        not other_folders
        or any(split_named(parts[0]) == "train" and len(parts) > 2 for _, parts in paths)
    )
    if has_splits and other_folders:
        raise InputError(
            f"{root} has split folders, but also the folders {list_briefly(other_folders)}; "
            "expected only train, val and test, so move the other folders elsewhere"
        )
    depth = int(has_splits)
    labelled = any(len(parts) > depth + 1 for _, parts in paths)
    entries, loose = [], []
    for path, parts in paths:
        if len(parts) <= depth + labelled:
            loose.append("/".join(parts))
            continue
        label = normalized_name(parts[depth]) if labelled else None
        split = split_named(parts[0]) if has_splits else None
        entries.append(Entry(str(path), "/".join(parts), label, split))
    if loose:
        log.warning(
            "Ignoring these images, which are not in a class folder: %s", list_briefly(loose, 3)
        )
    return list_files(root, entries, kind=FolderNames)
