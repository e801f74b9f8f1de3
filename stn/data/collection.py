"""Holds a dataset's validated samples, together with their hashes and their cached pixels."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.names import normalized_name
from stn.data.preprocessing import Preprocessing, to_unit
from stn.data.readers.base import Decoded
from stn.data.samples import Samples


@dataclass
class RootSamples:
    """The samples of one data root, such as `data.root` or `data.test_root`.

    `images` holds the preprocessed pixels of all samples, or None if they are read on demand.
    """

    samples: Samples
    preprocessing: Preprocessing
    as_floats: bool  # Whether to convert uint8 images to floats in [0, 1].
    images: Tensor | None = None
    digests: np.ndarray | None = None  # The int64 hash of each sample's pixels, of shape (N,).
    sketches: Tensor | None = None

    def tensor(self, decoded: Decoded) -> Tensor:
        """Preprocess decoded samples, and return them as images of shape (N, C, *size)."""
        # Make the images contiguous, so that they have the same layout as cached images.
        images = decoded.tensor(self.preprocessing).contiguous()
        return to_unit(images) if self.as_floats else images

    def decode(self, indices: Sequence[int]) -> tuple[Tensor, Samples | None]:
        """Return the images (N, C, *size) at `indices`, and any targets that come with them.

        Some data, such as a torch dataset, returns a target together with each image. The second
        result is then a `Samples` object with those targets. For all other data, it is None.
        """
        if self.images is not None:
            return self.images[indices], None
        store, preprocessing = self.samples.store, self.preprocessing
        images, values, sizes = [], [], []
        for decoded in (
            store.decode(chunk, preprocessing) for chunk in store.chunks(indices, preprocessing)
        ):
            images.append(self.tensor(decoded))
            values.append(decoded.value)
            sizes.append(decoded.size)
        if values[0] is None:
            return torch.cat(images), None
        reread = replace(self.samples, splits={}).take(indices, values, store)
        return torch.cat(images), replace(reread, sizes=sizes, orientations=[1] * len(sizes))


class SampleCollection:
    """The samples of `data.root`, followed by those of `data.val_root` and `data.test_root`.

    Attributes:
        names: The name of each sample, or None if the samples are only numbered.
        splits: The sample indices of each split that the data itself defines.
        images: The pixels of all samples, or None if they are not cached in memory.
        digests: The hash of each sample's pixels, for finding exact duplicates. It is None for the
            published MNIST datasets and for datasets with random transforms.
        sketches: A short vector for each sample, for finding near duplicates (see
            `splits.duplicates`). It is None whenever `digests` is None.
    """

    def __init__(
        self, main: RootSamples, others: Mapping[str, RootSamples], preprocessing: Preprocessing
    ) -> None:
        self.parts, self.preprocessing = [main, *others.values()], preprocessing
        self.source, self.names = main.samples.source, main.samples.names
        self.splits = dict(main.samples.splits)
        self.images, self.digests, self.sketches = main.images, main.digests, main.sketches
        self._starts = [0, *itertools.accumulate(len(part.samples) for part in self.parts)]
        if others:
            self._join(main.samples, others)

    def _join(self, main: Samples, others: Mapping[str, RootSamples]) -> None:
        self.splits = self.splits or {"train": torch.arange(len(main))}
        self.names = names = [main.name(i) for i in range(len(main))]
        for (split, part), start in zip(others.items(), self._starts[1:], strict=False):
            samples = part.samples
            if split in self.splits:
                raise InputError(
                    f"data.{split}_root is set, but {main.source} has that split too; unset "
                    f"data.{split}_root, or remove that split from the data"
                )
            if split not in samples.splits and len(samples.splits) > 1:
                raise InputError(
                    f"data.{split}_root has only the splits {', '.join(samples.splits)}; point it "
                    f"to data that has a {split} split, or no splits"
                )
            if samples.labelled != main.labelled:
                raise InputError(
                    f"only one of {main.source} and {samples.source} has labels; give labels for "
                    "both or for neither"
                )
            self.splits[split] = start + samples.splits.get(split, torch.arange(len(samples)))
            names += [f"{split}:{samples.name(i)}" for i in range(len(samples))]
        if any(part.decode([0])[0].is_floating_point() for part in self.parts):
            for part in self.parts:
                part.as_floats = True
                part.images = None if part.images is None else to_unit(part.images)
        cached = [part.images for part in self.parts if part.images is not None]
        self.images = torch.cat(cached) if len(cached) == len(self.parts) else None
        # `torch.cat` copied the images of all `self.parts` into `self.images`. Replace each part's
        # images by a view of that tensor, so that they are not stored twice.
        if self.images is not None:
            for part, images in zip(
                self.parts, self.images.split(list(map(len, cached))), strict=True
            ):
                part.images = images
        self.digests = np.concatenate([part.digests for part in self.parts])  # type: ignore[type-var]
        self.sketches = torch.cat([part.sketches for part in self.parts])  # type: ignore[misc]

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        """Return the name of a sample, or its number if the samples have no names."""
        return f"#{index}" if self.names is None else self.names[index]

    def read(self, indices: np.ndarray) -> tuple[Tensor, Samples | None]:
        """Return the images (N, C, *size) at `indices`, and any targets that come with them.

        Some data, such as a torch dataset, returns a target together with each image. The second
        result is then a `Samples` object with those targets. For cached images and all other data,
        it is None.
        """
        if self.images is not None:
            # Index with numpy, which is much faster here because torch would wake its thread pool.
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
        """Return a hash of the targets, the predefined splits, the classes and the sample names.

        The hash changes when samples are added, removed, renamed or relabeled. It stays the same
        when the whole dataset is moved.
        """
        digest = hashlib.sha256(targets.contiguous().numpy().data)
        for split, indices in sorted(self.splits.items()):
            digest.update(split.encode() + indices.numpy().tobytes())
        for name in (*classes, *(self.names or ())):
            digest.update(normalized_name(name).encode(errors="replace") + b"\0")
        return digest.hexdigest()[:16]
