"""The table, stored in a checkpoint, of the samples that training used and their splits.

The table holds hashes of each sample's pixels and of its name. A sample can therefore still be
found if its pixels or its name have changed, but not if both have.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.collection import SampleCollection
from stn.data.names import normalized_name
from stn.data.readers.base import digest_of
from stn.data.samples import SPLITS
from stn.data.splits.cut import NO_SPLIT, SPLIT_NAMES_BY_ID, lowest_in_group
from stn.data.splits.duplicates import SKETCH_LENGTH, find_duplicates


class Record(NamedTuple):
    """A table with one row for each sample that a training run used.

    If the run started from a checkpoint, the table also has the samples of the runs that produced
    that checkpoint.
    """

    splits: Tensor  # Each sample's split, as an index into `SPLIT_NAMES_BY_ID`.
    digests: Tensor
    names: Tensor  # The hash of each sample's name, or 0 if the samples have no names.
    strata: Tensor
    sketches: Tensor  # A low-dimensional projection of each sample's thumbnail, quantized to int8.
    steps: Tensor  # The quantization step of each row of `sketches`.

    @classmethod
    def of(
        cls, collection: SampleCollection, strata: Tensor, splits: np.ndarray
    ) -> "Record | None":
        """Return a table of each sample's split and hashes, or None if there are no hashes."""
        if collection.digests is None or collection.sketches is None:
            return None
        names = [
            digest_of(normalized_name(name).encode(errors="replace"))
            for name in collection.names or ()
        ]
        steps = collection.sketches.abs().amax(1).clamp(min=1e-20) / 127
        return cls(
            torch.from_numpy(splits).byte(),
            torch.tensor(collection.digests),
            torch.tensor(np.frombuffer(b"".join(names) or bytes(8 * len(steps)), "<i8")),
            strata.int(),
            (collection.sketches / steps[:, None]).round().char(),
            steps,
        )

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> "Record":
        """Build a record from a checkpoint's entry, and validate the shapes of its columns."""
        try:
            record = cls(**stored)
            shapes = [tuple(column.shape) for column in record]
        except (TypeError, AttributeError):
            shapes = []
        count = shapes[0] if shapes else ()
        if shapes != [count] * 4 + [(*count, SKETCH_LENGTH), count] or len(count) != 1:
            raise InputError("the checkpoint is damaged: its record of the splits is unreadable")
        return record

    def rows(self, which: Any) -> "Record":
        """Return a record with only the rows that an index or a mask selects."""
        return Record(*(column[which] for column in self))

    def then(self, other: "Record") -> "Record":
        """Return a record with the rows of `other` appended."""
        return Record(*map(torch.cat, zip(self, other, strict=True)))

    def splits_of(self, current: "Record") -> np.ndarray:
        """Return the split that this record gives to each sample of `current`.

        A sample is looked up by its pixel hash. If that hash is not found, it is looked up by name.
        """
        splits = self.splits.numpy()
        by_pixels = look_up(current.digests.numpy(), self.digests.numpy(), splits)
        named = self.names.numpy() != 0
        # Names such as 0001.png also occur in unrelated datasets. So use the names only if most of
        # this record's names also occur in `current`.
        if 2 * np.isin(self.names.numpy()[named], current.names.numpy()).sum() <= named.sum():
            return by_pixels
        by_name = look_up(current.names.numpy(), self.names.numpy()[named], splits[named])
        return np.where(np.isin(current.digests, self.digests), by_pixels, by_name)

    def spread_to_duplicates(self, near: bool) -> np.ndarray:
        """Return, for each sample, the lowest split number among the sample and its duplicates.

        The training split has the lowest number, so a duplicate of a training sample counts as a
        training sample.
        """
        sketches = self.sketches * self.steps[:, None]
        duplicates = find_duplicates(self.digests.numpy(), sketches, self.strata, near)
        return lowest_in_group(self.splits.numpy(), duplicates.near)


def look_up(keys: np.ndarray, known: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Look up each key in `known`, and return the split number at the same position of `splits`.

    A key that is not found gets `NO_SPLIT`. If a key occurs in several splits, the result is the
    first of them in the order "train", "val", "test".
    """
    found = np.full(len(keys), NO_SPLIT)
    for split_id in reversed(range(len(SPLITS))):
        found[np.isin(keys, known[splits == split_id])] = split_id
    return found


def split_numbers(splits: Mapping[str, Tensor], count: int) -> np.ndarray:
    """Return each sample's split as an index into `SPLIT_NAMES_BY_ID`.

    `splits` holds the sample indices of each split, and `count` is the number of samples.
    """
    split_ids = np.full(count, NO_SPLIT)
    for split, indices in splits.items():
        split_ids[indices.numpy()] = SPLIT_NAMES_BY_ID.index(split)
    return split_ids


def as_indices(split_ids: np.ndarray) -> dict[str, Tensor]:
    """Return the sample indices of each split.

    `split_ids` gives each sample's split as an index into `SPLIT_NAMES_BY_ID`.
    """
    return {
        s: torch.from_numpy(np.flatnonzero(split_ids == i))
        for i, s in enumerate(SPLIT_NAMES_BY_ID)
        if s
    }
