"""Datasets with one file per sample.

Each supported folder or table layout has its own module. That module creates an `Entry` for each
file, and passes the entries to `list_files`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stn._base.errors import InputError
from stn.data import readers
from stn.data.columns import Cells, Column
from stn.data.preprocessing import Preprocessing
from stn.data.readers.base import Decoded
from stn.data.samples import SPLITS, Samples, Store


class Entry(NamedTuple):
    """One sample's file, with its target and metadata."""

    path: str
    name: str  # The path relative to the data root, which stays valid if the dataset is moved.
    value: Any = None  # The target: a string, or a tuple with one string for each column.
    split: str | None = None
    line: int = 0  # If a table (such as a CSV file) lists this sample, its line number there.
    group: str | None = None


@dataclass
class Files(Store):
    """Reads each sample from its own file."""

    paths: Sequence[str]

    def decode(self, indices: Sequence[int], preprocessing: Preprocessing) -> Decoded:
        """Decode one file. `indices` must hold exactly one index."""
        return readers.decode(self.paths[indices[0]], preprocessing)


def list_files(
    root: Path, entries: Sequence[Entry], headings: Sequence[str] = (), kind: type[Column] = Cells
) -> Samples:
    """Build `Samples` from file entries. `root` is the folder or file that they came from."""
    if not entries:
        raise InputError(f"{root} lists no images; add at least one")
    paths, names, values, splits, lines, groups = zip(*entries, strict=True)
    members = {s: [i for i, split in enumerate(splits) if split == s] for s in SPLITS}
    return Samples(
        str(root),
        Files(paths),
        kind(values, headings),
        names,
        lines if lines[0] else None,
        root if root.is_dir() else root.parent,
        {split: torch.tensor(indices) for split, indices in members.items() if indices},
        groups if groups[0] else None,
    )
