"""A data set once it has been scanned: its samples, their traces, and batches of their pixels."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.names import composed
from stn.data.preprocessing import Preprocessing, to_unit
from stn.data.readers.base import Decoded
from stn.data.samples import Samples


@dataclass
class Part:
    """The samples of one root. `images` are all of them, if they are held in memory."""

    samples: Samples
    preprocessing: Preprocessing
    as_floats: bool  # even those that could be bytes
    images: Tensor | None = None
    digests: np.ndarray | None = None  # (N,) of int64
    sketches: Tensor | None = None

    def tensor(self, decoded: Decoded) -> Tensor:
        images = decoded.tensor(self.preprocessing).contiguous()  # as held ones are
        return to_unit(images) if self.as_floats else images

    def decode(self, indices: Sequence[int]) -> tuple[Tensor, Samples | None]:
        """Images (N, C, *size), and the samples anew if their targets are read along with them."""
        if self.images is not None:
            return self.images[indices], None
        store, target = self.samples.store, self.preprocessing
        images, values, sizes = [], [], []
        for decoded in (store.decode(run, target) for run in store.runs(indices, target)):
            images.append(self.tensor(decoded))
            values.append(decoded.value)
            sizes.append(decoded.size)
        if values[0] is None:
            return torch.cat(images), None
        anew = replace(self.samples, splits={}).take(indices, values, store)
        return torch.cat(images), replace(anew, sizes=sizes, orientations=[1] * len(sizes))


class Collection:
    """The samples of `data.root`, and after them those of splits that are kept elsewhere.

    Attributes:
        names: each sample's, unless they only have numbers.
        splits: the indices of those that came with the data.
        images: all samples, if they are held in memory.
        digests, sketches: see `splits.copies`. Published and random sets have none.
    """

    def __init__(
        self, main: Part, others: Mapping[str, Part], preprocessing: Preprocessing
    ) -> None:
        self.parts, self.preprocessing = [main, *others.values()], preprocessing
        self.source, self.names = main.samples.source, main.samples.names
        self.splits = dict(main.samples.splits)
        self.images, self.digests, self.sketches = main.images, main.digests, main.sketches
        self._starts = [0, *itertools.accumulate(len(part.samples) for part in self.parts)]
        if others:
            self._join(main.samples, others)

    def _join(self, main: Samples, others: Mapping[str, Part]) -> None:
        self.splits = self.splits or {"train": torch.arange(len(main))}
        self.names = names = [main.name(i) for i in range(len(main))]
        for (split, part), start in zip(others.items(), self._starts[1:], strict=False):
            own = part.samples
            if split in self.splits:
                raise InputError(f"data.{split}_root is set, but {main.source} has that split too")
            if split not in own.splits and len(own.splits) > 1:
                raise InputError(f"data.{split}_root has only the splits {', '.join(own.splits)}")
            if own.labelled != main.labelled:
                raise InputError(f"of {main.source} and {own.source}, only one has labels")
            self.splits[split] = start + own.splits.get(split, torch.arange(len(own)))
            names += [f"{split}:{own.name(i)}" for i in range(len(own))]
        if any(part.decode([0])[0].is_floating_point() for part in self.parts):
            for part in self.parts:
                part.as_floats = True
                part.images = None if part.images is None else to_unit(part.images)
        held = [part.images for part in self.parts if part.images is not None]
        self.images = torch.cat(held) if len(held) == len(self.parts) else None
        if self.images is not None:  # so that they are not held twice
            for part, images in zip(
                self.parts, self.images.split(list(map(len, held))), strict=True
            ):
                part.images = images
        self.digests = np.concatenate([part.digests for part in self.parts])  # type: ignore[type-var]
        self.sketches = torch.cat([part.sketches for part in self.parts])  # type: ignore[misc]

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        return f"#{index}" if self.names is None else self.names[index]

    def read(self, indices: np.ndarray) -> tuple[Tensor, Samples | None]:
        """As `Part.decode`."""
        if self.images is not None:
            # numpy copies whole samples with no threads to wake, in a fraction of torch's time.
            return torch.from_numpy(self.images.numpy().take(indices, 0)), None
        if len(self.parts) == 1:
            return self.parts[0].decode(indices.tolist())
        owners = np.searchsorted(self._starts, indices, "right") - 1
        batches = [
            self.parts[owner].decode((indices[owners == owner] - self._starts[owner]).tolist())[0]
            for owner in np.unique(owners)
        ]
        return torch.cat(batches)[owners.argsort(kind="stable").argsort()], None

    def fingerprint(self, targets: Tensor, classes: Sequence[str]) -> str:
        """Changes when samples are added, removed, renamed or relabelled, but not when moved."""
        digest = hashlib.sha256(targets.contiguous().numpy().data)
        for split, indices in sorted(self.splits.items()):
            digest.update(split.encode() + indices.numpy().tobytes())
        for name in (*classes, *(self.names or ())):
            digest.update(composed(name).encode(errors="replace") + b"\0")
        return digest.hexdigest()[:16]
