"""What a source says of its samples, and where their pixels are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stn.data.columns import Column
from stn.data.names import locate
from stn.data.preprocessing import Preprocessing, Size
from stn.data.readers.base import Decoded
from stn.geometry import Mapping

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {split: split for split in SPLITS} | {
    "training": "train",
    **dict.fromkeys(["valid", "validation", "dev"], "val"),
    "testing": "test",
}


def split_named(word: str) -> str | None:
    return _SPLIT_SPELLINGS.get(word.strip().lower())


def consecutive(sizes: dict[str, int]) -> dict[str, Tensor]:
    """The indices of splits that lie one after another."""
    return dict(zip(sizes, torch.arange(sum(sizes.values())).split([*sizes.values()]), strict=True))


class Store(ABC):
    """Where the pixels of a source's samples are.

    Attributes:
        is_published: they can't change, so they need no digests.
        is_random: a sample may differ each time that it is read.
    """

    is_published = False
    is_random = False

    @abstractmethod
    def decode(self, indices: Sequence[int], target: Preprocessing) -> Decoded:
        """One of the `runs`."""

    def runs(self, indices: Sequence[int], target: Preprocessing) -> Sequence[Sequence[int]]:
        """The indices, cut into those that are decoded at once."""
        return [[index] for index in indices]


class Sample(NamedTuple):
    """One sample, as a task sees it.

    Attributes:
        value: what the data holds for it: the name of its class folder, the text of its CSV cell
            (a tuple of them with `data.target_columns`), its row of the label array, or the second
            item of a data set's pair. None if there is nothing, and in prediction.
        name: its path within the data, or its number.
        where: the file and line, for error messages.
        size: of the upright picture or the volume, before any resizing.
        view: the mapping from the model's input to that picture.
        folder: where relative paths start.
        orientation: the EXIF tag, from 1 to 8, by which the file's pixels were turned upright.
    """

    value: Any
    name: str
    where: str
    size: Size
    view: Mapping
    folder: Path = Path()
    orientation: int = 1

    @property
    def path(self) -> Path:
        """The file that `value` names, such as a mask."""
        return locate(self.folder, str(self.value).replace("\\", "/"))


@dataclass
class Samples:
    """All samples of a source, by column. Iterating gives each as a `Sample`.

    Attributes:
        source: the data, as messages call it.
        values: each sample's `value`.
        splits: the indices of those that came with the data.
        groups: the name of each sample's group, if the data has any.
        person_column: the heading of a column that names each sample's patient or subject.
        input_size: what the samples are resized to.
        incomplete: whether some are scans with voxels that are NaN or infinite.
        form: the `data.form` with which scans were read.
    """

    source: str
    store: Store
    values: Column
    names: Sequence[str] | None = None
    lines: Sequence[int] | None = None
    folder: Path = Path()
    splits: dict[str, Tensor] = field(default_factory=dict)
    groups: Sequence[Any] | None = None
    person_column: str | None = None
    # Known once they have been decoded.
    sizes: Sequence[Size] = ()
    orientations: Sequence[int] = ()
    input_size: Size = ()
    view: Callable[[Size], Mapping] | None = None
    incomplete: bool = False
    form: str | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Sample]:
        assert self.view is not None
        for i, (size, turn) in enumerate(zip(self.sizes, self.orientations, strict=True)):
            where, view = self.where(i), self.view(size)
            yield Sample(self.values[i], self.name(i), where, size, view, self.folder, turn)

    @property
    def columns(self) -> Sequence[str]:
        """The names of the items of a value, if they have any."""
        return self.values.headings

    @property
    def labelled(self) -> bool:
        return self.values[0] is not None

    def name(self, index: int) -> str:
        return f"#{index}" if self.names is None else self.names[index]

    def where(self, index: int) -> str:
        if self.lines is None:
            return f"{self.source}, sample {self.name(index)}"
        return f"{self.source}, line {self.lines[index]}"

    def take(self, indices: Sequence[int], values: Sequence[Any], store: Store) -> Samples:
        """Some of them, with these values, and before they are decoded."""

        def taken(column: Any) -> Any:
            return column and [column[i] for i in indices]

        kept = torch.tensor(indices)
        splits = {s: torch.isin(kept, own).nonzero()[:, 0] for s, own in self.splits.items()}
        return replace(
            self,
            store=store,
            values=replace(self.values, items=values),
            names=[self.name(i) for i in indices],
            lines=taken(self.lines),
            splits={split: own for split, own in splits.items() if len(own)},
            groups=taken(self.groups),
        )
