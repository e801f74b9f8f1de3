"""Listing and reading images or volumes that are stored in .npy and .npz files."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stn._base.errors import InputError, list_briefly
from stn.data.columns import Column
from stn.data.names import person_heading
from stn.data.preprocessing import Preprocessing
from stn.data.readers.array import Arrays, axes_of, channels_first
from stn.data.readers.npy import StoredArray, npz_keys, open_npy, open_npz
from stn.data.samples import Samples, Store, consecutive, split_named
from stn.data.spec import Request

SUFFIXES = (".npy", ".npz")
MAX_SAMPLE_VALUES = 2**30
_IMAGE_KEYS = ("images", "image", "volumes", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
_CHUNK_ELEMENTS = 2**22  # The maximum number of array elements to decode in one call.


@dataclass
class Rows:
    """Several arrays that act as one array, concatenated along axis 0 and read on demand."""

    parts: Sequence[StoredArray | np.ndarray]

    def __post_init__(self) -> None:
        self.starts = np.cumsum([0, *(part.shape[0] for part in self.parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.take([index])[0]

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return np.concatenate([part[:] for part in self.parts])

    def owners(self, indices: Sequence[int]) -> np.ndarray:
        """Return, for each row index, which array in `parts` contains that row."""
        return np.searchsorted(self.starts, indices, "right") - 1

    def take(self, indices: Sequence[int]) -> np.ndarray:
        """Read the rows at `indices`, which must all belong to the same array in `parts`."""
        owner = self.owners(indices[:1])[0]
        rows = self.parts[owner][np.asarray(indices) - self.starts[owner]]
        return rows.astype(np.result_type(*(part.dtype for part in self.parts)), copy=False)


@dataclass
class ArrayRows(Store):
    """Reads samples from the rows of arrays. `axes` is their axis order, such as "NCHW"."""

    source: str
    rows: Rows
    axes: str
    white: float | None = None
    is_published: bool = False

    def chunks(self, indices: Sequence[int], preprocessing: Preprocessing) -> list[Sequence[int]]:
        """Split `indices` into groups of limited size. A group never spans two arrays."""
        values = max(
            math.prod(self.rows.parts[0].shape[1:]), math.prod(preprocessing.image_size or ())
        )
        changes = np.flatnonzero(np.diff(self.rows.owners(indices))) + 1
        cuts = {*range(0, len(indices), max(1, _CHUNK_ELEMENTS // values)), *changes, len(indices)}
        return [indices[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]

    def decode(self, indices: Sequence[int], preprocessing: Preprocessing) -> Arrays:
        """Return the samples at `indices` with channels first. NaN or infinity is an error."""
        batch = self.rows.take(indices)
        if batch.dtype.kind == "f" and not (finite := np.isfinite(batch)).all():
            at = indices[finite.reshape(len(batch), -1).all(1).argmin()]
            raise InputError(
                f"{self.source}: sample {at} holds NaN or infinity; replace those values, or "
                "remove the sample"
            )
        return Arrays(channels_first(batch, self.axes), self.white)


def recognizes(path: Path) -> bool:
    """Return whether `path` is a .npy or .npz file, or a folder with an `images.npy`."""
    return path.suffix.lower() in SUFFIXES or (path / "images.npy").is_file()


def list_samples(path: Path, request: Request) -> Samples:
    """List the samples of an array file, with their labels, splits and groups.

    A group is a set of samples that must stay in one split. The setting `data.group_column` names
    the array that holds each sample's group.
    """
    spec, stored = request.spec, _find_arrays(path, request.spec.labels)
    store = _store(path, [images for images, _ in stored.values()], spec.layout)
    return Samples(
        str(path),
        store,
        Column(_labels(path, list(stored.values())), spec.target_columns or ()),
        splits=consecutive({split: part.shape[0] for split, (part, _) in stored.items() if split}),
        groups=_groups(path, request, len(store.rows)) if spec.group_column else None,
        person_column=person_heading(_array_names(path)),
    )


def list_unlabeled(path: Path, axes: str | None, input_shape: Sequence[int]) -> Samples:
    """List the samples of an array file for prediction. `input_shape` is the model's (C, *size).

    If the array holds a single sample, its batch axis may be left out.
    """
    is_archive = path.suffix.lower() == ".npz"
    parts = (
        [part for part, _ in _find_arrays(path, None).values()] if is_archive else [open_npy(path)]
    )
    shape, ndim = parts[0].shape, len(input_shape) - 1
    if len(shape) == ndim or (not axes and len(shape) == ndim + 1 and shape[-1] == input_shape[0]):
        parts, axes = [part.reshaped((1, *part.shape)) for part in parts], None
    store = _store(path, parts, axes)
    if len(store.axes.strip("NC")) != ndim:
        raise InputError(f"{path}: the model takes {ndim}D samples, got {store.axes} {shape}")
    names = [f"{path.stem}_{index}" for index in range(len(store.rows))]
    return Samples(str(path), store, Column([None] * len(names)), names)


def _store(path: Path, parts: list[StoredArray], axes: str | None) -> ArrayRows:
    shape = parts[0].shape
    try:
        for part in parts:
            if part.dtype.kind not in "buif":
                raise InputError(f"expected real numbers, got {part.dtype}")
            if part.shape[1:] != shape[1:]:
                raise InputError(
                    f"the splits differ in shape: {shape} and {part.shape}; all axes except the "
                    "first must match"
                )
        if math.prod(shape[1:]) > MAX_SAMPLE_VALUES:
            raise InputError(
                f"a sample of shape {shape[1:]} is over the limit of {MAX_SAMPLE_VALUES:,} values"
            )
        return ArrayRows(str(path), Rows(parts), axes_of(shape, axes))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _array_names(path: Path) -> list[str]:
    """Return the names of the arrays in a .npz archive.

    If `path` is a folder, return the names of the .npy files in it, without their suffix. If `path`
    is any other file, do the same for the folder that contains it.
    """
    if path.suffix.lower() == ".npz":
        return npz_keys(path)
    return sorted(file.stem for file in (path if path.is_dir() else path.parent).glob("*.npy"))


def _groups(path: Path, request: Request, count: int) -> list[Any] | None:
    """Read each sample's group, such as a patient ID, from the `data.group_column` array.

    That array is in the same .npz archive, or in a .npy file next to the images.
    """
    name = request.spec.group_column
    groups_file = (path if path.is_dir() else path.parent) / f"{name}.npy"
    if path.suffix.lower() == ".npz" and name in npz_keys(path):
        stored = open_npz(path, str(name))
    elif not request.needs_groups:
        return None
    elif groups_file.is_file():
        stored = open_npy(groups_file)
    else:
        raise InputError(
            f"data.group_column={name}: {path} has no such array, and there is no {groups_file}"
        )
    if math.prod(stored.shape) != count or stored.shape[0] != count:
        raise InputError(
            f"data.group_column={name}: expected {count} values, one for each sample, got shape "
            f"{stored.shape}"
        )
    return [str(group) for group in stored[:].ravel().tolist()]


def _find_arrays(
    path: Path, labels_file: str | None
) -> dict[str | None, tuple[StoredArray, StoredArray | None]]:
    """Return the (images, labels) arrays of each split, starting with the training split.

    If the data has no splits, the only key is None.
    """
    if path.is_dir():
        path = path / "images.npy"
    if path.suffix.lower() == ".npy":
        labels = Path(labels_file).expanduser() if labels_file else path.with_name("labels.npy")
        return {
            None: (open_npy(path), open_npy(labels) if labels_file or labels.exists() else None)
        }
    keys = npz_keys(path)
    found: dict[str | None, dict[str, str]] = {}
    for key in keys:
        words = key.lower().split("_")
        split = next(filter(None, map(split_named, words)), None)
        rest = "_".join(word for word in words if not split_named(word))
        found.setdefault(split, {})[rest] = key
    stored: dict[str | None, tuple[StoredArray, StoredArray | None]] = {}
    for split in ("train", "val", "test", None):
        names = found.get(split, {})
        image_key = next((names[key] for key in _IMAGE_KEYS if key in names), None)
        label_key = next((names[key] for key in _LABEL_KEYS if key in names), None)
        if image_key and not (split is None and stored):
            label_array = open_npz(path, label_key) if label_key else None
            if split is None and labels_file:
                label_array = open_npy(Path(labels_file).expanduser())
            stored[split] = (open_npz(path, image_key), label_array)
    if not stored:
        raise InputError(
            f"{path}: expected arrays named 'images' and 'labels', or 'x' and 'y'. A name may "
            "include a split, as in 'x_train' or 'train_images'; "
            f"got {list_briefly(keys) or 'none'}"
        )
    return stored


def _labels(path: Path, stored: list[tuple[StoredArray, StoredArray | None]]) -> Rows | list[None]:
    parts = [labels for _, labels in stored if labels is not None]
    if not parts:
        return [None] * sum(images.shape[0] for images, _ in stored)
    for images, labels in stored:
        count = images.shape[0]
        if labels is None or labels.shape[0] != count:
            got = "none" if labels is None else f"shape {labels.shape}"
            raise InputError(f"{path}: expected {count} labels, one for each sample, got {got}")
    # Compare only the number of values per label, because (N, 1) and (N,) are equivalent.
    if len({math.prod(part.shape[1:]) for part in parts}) > 1:
        raise InputError(
            f"{path}: the splits' labels differ in shape: {[p.shape for p in parts]}; use the "
            "same label format in every split"
        )
    return Rows([part.reshaped((part.shape[0], *parts[0].shape[1:])) for part in parts])
