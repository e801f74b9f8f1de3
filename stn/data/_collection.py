"""What every source of data is read into."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from stn.data._preprocessing import Preprocessing

SPLITS = ("train", "val", "test")
_SPLIT_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


class Images(Protocol):
    def __getitem__(self, indices: Tensor, /) -> Tensor:
        """A batch (N, C, *spatial) of bytes, or of floats in [0, 1]."""


@dataclass
class OneByOne:
    """Images that are read when they are asked for."""

    read: Callable[[int], Tensor]

    def __getitem__(self, indices: Tensor, /) -> Tensor:
        return torch.stack([self.read(index) for index in indices.tolist()])


@dataclass
class Collection:
    """All samples of a data set. `images` is a tensor if they are held in memory."""

    description: str
    images: Images
    labels: Tensor  # (N,) indices into class_names; zeros if there are no classes
    class_names: list[str]
    preprocessing: Preprocessing
    splits: dict[str, Tensor] = field(default_factory=dict)  # those that came with the data
    names: Sequence[str] | None = None

    def name(self, index: int) -> str:
        return f"#{index}" if self.names is None else self.names[index]

    def fingerprint(self) -> str:
        """Changes when samples are added, removed, renamed or relabelled, but not when moved."""
        digest = hashlib.sha256(self.labels.numpy().tobytes())
        for split, indices in sorted(self.splits.items()):
            digest.update(split.encode() + indices.numpy().tobytes())
        for name in (*self.class_names, *(self.names or ())):
            digest.update(tidy(name).encode(errors="replace") + b"\0")
        return digest.hexdigest()[:16]


def tidy(name: str) -> str:
    """One spelling for the composed and decomposed accents of different systems."""
    return unicodedata.normalize("NFC", name).strip()


def split_named(word: str) -> str | None:
    return _SPLIT_SPELLINGS.get(word.strip().lower())


def number_labels(labels: Sequence[str]) -> tuple[Tensor, list[str]]:
    """Class indices and class names, sorted as numbers if all are whole numbers."""
    names = sorted(set(labels))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        names.sort(key=int)
    index = {name: i for i, name in enumerate(names)}
    return torch.tensor([index[label] for label in labels], dtype=torch.int64), names


def consecutive(sizes: Mapping[str, int]) -> dict[str, Tensor]:
    """The indices of splits that lie one after another."""
    return dict(
        zip(sizes, torch.arange(sum(sizes.values())).split(list(sizes.values())), strict=True)
    )
