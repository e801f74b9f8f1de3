"""Samples that are a file each. A layout makes an `Entry` for each, and calls `list_files`."""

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
    path: str
    name: str  # relative to the data's root, so that it survives a move
    value: Any = None  # text, or a tuple of text with a part for each heading
    split: str | None = None
    line: int = 0  # in the file that lists it
    group: str | None = None


@dataclass
class Files(Store):
    paths: Sequence[str]

    def decode(self, indices: Sequence[int], target: Preprocessing) -> Decoded:
        return readers.decode(self.paths[indices[0]], target)


def list_files(
    root: Path, entries: Sequence[Entry], headings: Sequence[str] = (), kind: type[Column] = Cells
) -> Samples:
    """`root` is the folder, or the file, that the entries come from."""
    if not entries:
        raise InputError(f"{root} lists no pictures")
    paths, names, values, splits, lines, groups = zip(*entries, strict=True)
    members = {s: [i for i, own in enumerate(splits) if own == s] for s in SPLITS}
    return Samples(
        str(root),
        Files(paths),
        kind(values, headings),
        names,
        lines if lines[0] else None,
        root if root.is_dir() else root.parent,
        {split: torch.tensor(own) for split, own in members.items() if own},
        groups if groups[0] else None,
    )
