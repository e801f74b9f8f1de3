"""What a checkpoint keeps of its samples, so that they are known again whatever became of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.collection import Collection
from stn.data.names import composed
from stn.data.readers.base import digest_of
from stn.data.samples import SPLITS
from stn.data.splits.copies import SKETCH_LENGTH, find_copies
from stn.data.splits.cut import NO_SPLIT, PLACES, lowest_in_group


class Record(NamedTuple):
    """A row for each of a run's samples, and then those of the runs that it started from."""

    splits: Tensor  # see `PLACES`
    digests: Tensor
    names: Tensor  # their digests, or 0
    strata: Tensor
    sketches: Tensor  # in int8
    steps: Tensor  # what 1 stands for in each sketch

    @classmethod
    def of(cls, collection: Collection, strata: Tensor, splits: np.ndarray) -> "Record | None":
        if collection.digests is None or collection.sketches is None:
            return None
        names = [
            digest_of(composed(name).encode(errors="replace")) for name in collection.names or ()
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
        return Record(*(column[which] for column in self))

    def then(self, other: "Record") -> "Record":
        return Record(*map(torch.cat, zip(self, other, strict=True)))

    def splits_of(self, present: "Record") -> np.ndarray:
        """The split that each present sample had, known by its pixels or else by its name."""
        splits = self.splits.numpy()
        by_pixels = look_up(present.digests.numpy(), self.digests.numpy(), splits)
        named = self.names.numpy() != 0
        # Names such as 0001.png come back in other sets, so most of them must be here to count.
        if 2 * np.isin(self.names.numpy()[named], present.names.numpy()).sum() <= named.sum():
            return by_pixels
        by_name = look_up(present.names.numpy(), self.names.numpy()[named], splits[named])
        return np.where(np.isin(present.digests, self.digests), by_pixels, by_name)

    def spread_to_copies(self, near: bool) -> np.ndarray:
        """Each row's split, or that of a copy of it, with train first."""
        sketches = self.sketches * self.steps[:, None]
        copies = find_copies(self.digests.numpy(), sketches, self.strata, near)
        return lowest_in_group(self.splits.numpy(), copies.near)


def look_up(keys: np.ndarray, known: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """The split of each key among those that are known. Of several, train comes first."""
    found = np.full(len(keys), NO_SPLIT)
    for place in reversed(range(len(SPLITS))):
        found[np.isin(keys, known[splits == place])] = place
    return found


def split_numbers(splits: Mapping[str, Tensor], count: int) -> np.ndarray:
    places = np.full(count, NO_SPLIT)
    for split, indices in splits.items():
        places[indices.numpy()] = PLACES.index(split)
    return places


def as_indices(places: np.ndarray) -> dict[str, Tensor]:
    return {s: torch.from_numpy(np.flatnonzero(places == i)) for i, s in enumerate(PLACES) if s}
