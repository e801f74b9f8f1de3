"""The classes that describe a dataset's samples, and the interface for reading their pixels."""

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
    """Return the standard split name for a spelling such as "Training" or "dev", or None."""
    return _SPLIT_SPELLINGS.get(word.strip().lower())


def consecutive(sizes: dict[str, int]) -> dict[str, Tensor]:
    """Return the sample indices of each split, given the number of samples in each.

    The splits are assumed to be stored one after another, in the order of `sizes`.
    """
    return dict(zip(sizes, torch.arange(sum(sizes.values())).split([*sizes.values()]), strict=True))


class Store(ABC):
    """The interface for reading the pixels of a dataset's samples.

    Attributes:
        is_published: Whether this is a published dataset, such as MNIST. Its samples cannot change,
            so they are not hashed.
        is_random: Whether a sample may differ each time it is read, because of random transforms.
    """

    is_published = False
    is_random = False

    @abstractmethod
    def decode(self, indices: Sequence[int], preprocessing: Preprocessing) -> Decoded:
        """Decode the samples at `indices`, which must be a group that `chunks` returned."""

    def chunks(
        self, indices: Sequence[int], preprocessing: Preprocessing
    ) -> Sequence[Sequence[int]]:
        """Split `indices` into groups that can each be decoded in one call."""
        return [[index] for index in indices]


class Sample(NamedTuple):
    """One sample's target and metadata, as passed to a task.

    Attributes:
        value: The raw target. Depending on the data, it is the name of the class folder, the text
            of the CSV cell, the row of the label array, or the second item of a dataset's
            (image, target) pair. If `data.target_columns` is set, it is a tuple of CSV cells. It is
            None for unlabeled data and in prediction.
        name: The sample's path relative to the data root, or its number.
        where: The sample's file and line, for error messages.
        size: The (H, W) of the image or the (D, H, W) of the volume in pixels, after EXIF rotation
            and before any resizing.
        view: The mapping from positions in the model's input to positions in the original image.
        folder: The folder that relative paths are resolved against.
        orientation: The EXIF orientation tag (1 to 8) that was applied to the file's pixels.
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
        """The path of the file that `value` names, such as a segmentation mask."""
        return locate(self.folder, str(self.value).replace("\\", "/"))


@dataclass
class Samples:
    """The targets and metadata of all samples of a dataset.

    Iterating yields a `Sample` for each sample.

    Attributes:
        source: The name of the data, for messages.
        store: The object that reads the samples' pixels.
        values: The raw target of each sample; see `Sample.value`.
        names: The name of each sample, or None if the samples are only numbered.
        lines: Each sample's line number in the file that lists it, if there is such a file.
        folder: The folder that relative paths are resolved against.
        splits: The sample indices of each split that the data itself defines.
        groups: The name of each sample's group, such as a patient, if the data has groups.
        person_column: The heading of a column that names each sample's patient or subject.
        sizes: Each sample's size in pixels, before any resizing.
        orientations: Each sample's EXIF orientation tag, from 1 to 8.
        input_size: The size in pixels that the samples are resized to.
        view: A function that takes a sample's original size. It returns the mapping from positions
            in the model's input to positions in that sample.
        incomplete: Whether any sample is a scan with NaN or infinite voxels.
        form: Which orientation matrix of the NIfTI files was used, "sform" or "qform".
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
    # The following fields are set after the samples have been decoded.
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
        for i, (size, orientation) in enumerate(zip(self.sizes, self.orientations, strict=True)):
            where, view = self.where(i), self.view(size)
            yield Sample(self.values[i], self.name(i), where, size, view, self.folder, orientation)

    @property
    def columns(self) -> Sequence[str]:
        """The column headings of the target values, or an empty sequence if there are none."""
        return self.values.headings

    @property
    def labelled(self) -> bool:
        """Whether the samples have targets."""
        return self.values[0] is not None

    def name(self, index: int) -> str:
        """Return the name of the sample at `index`, or its number if the samples have no names."""
        return f"#{index}" if self.names is None else self.names[index]

    def where(self, index: int) -> str:
        """Return the location of the sample at `index`, for error messages."""
        if self.lines is None:
            return f"{self.source}, sample {self.name(index)}"
        return f"{self.source}, line {self.lines[index]}"

    def take(self, indices: Sequence[int], values: Sequence[Any], store: Store) -> Samples:
        """Return a `Samples` object that has only the samples at `indices`.

        The fields that decoding sets, such as `sizes`, are not updated.

        Args:
            indices: The indices of the samples to keep.
            values: One raw target for each kept sample.
            store: The object that reads the pixels of the subset.
        """

        def taken(column: Any) -> Any:
            return column and [column[i] for i in indices]

        kept = torch.tensor(indices)
        splits = {
            s: torch.isin(kept, members).nonzero()[:, 0] for s, members in self.splits.items()
        }
        return replace(
            self,
            store=store,
            values=replace(self.values, items=values),
            names=[self.name(i) for i in indices],
            lines=taken(self.lines),
            splits={split: members for split, members in splits.items() if len(members)},
            groups=taken(self.groups),
        )
