"""Map-style torch datasets of (image, target) pairs, from torchvision or from the user."""

import inspect
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset

from stn._base.errors import InputError, first_line, unknown
from stn._base.registry import import_callable
from stn.data.columns import Column
from stn.data.preprocessing import Preprocessing
from stn.data.readers.array import Arrays, axes_of, channels_first
from stn.data.readers.base import Decoded
from stn.data.readers.image import from_pillow
from stn.data.samples import SPLITS, Samples, Store, consecutive
from stn.data.sources.mnist import cache_folder
from stn.data.spec import Request

_BY_FLAG = {"train": {"train": True}, "test": {"train": False}}
_TWO_NAMED = {split: {"split": split} for split in ("train", "test")}
_THREE_NAMED = {split: {"split": split} for split in SPLITS}
_VAL_IS_TEST = {"train": {"split": "train"}, "test": {"split": "val"}}
_UNSPLIT: dict[str, dict[str, Any]] = {"train": {}}
# A dataset's targets (labels) are cached if the first one is smaller than this when pickled.
_MAX_CACHED_TARGET_BYTES = 4096
_PROBES = 12  # This many samples are read twice, to detect random transforms.

# For each torchvision dataset, the constructor arguments that select each split.
TORCHVISION_SETS: dict[str, Mapping[str, Mapping[str, Any]]] = {
    **dict.fromkeys(
        ["CIFAR10", "CIFAR100", "EMNIST", "FashionMNIST", "KMNIST", "MNIST", "QMNIST", "USPS"],
        _BY_FLAG,
    ),
    **dict.fromkeys(["FER2013", "Food101", "GTSRB", "STL10", "SVHN", "StanfordCars"], _TWO_NAMED),
    **dict.fromkeys(["DTD", "FGVCAircraft", "Flowers102", "PCAM", "RenderedSST2"], _THREE_NAMED),
    **dict.fromkeys(["ImageNet", "Imagenette"], _VAL_IS_TEST),
    **dict.fromkeys(
        ["Caltech101", "Caltech256", "EuroSAT", "INaturalist", "Omniglot", "SEMEION", "SUN397"],
        _UNSPLIT,
    ),
    "Country211": {**_TWO_NAMED, "val": {"split": "valid"}},
    "OxfordIIITPet": {"train": {"split": "trainval"}, "test": {"split": "test"}},
    "Places365": {"train": {"split": "train-standard"}, "test": {"split": "val"}},
}


def list_torchvision(request: Request) -> Samples:
    """Build the torchvision dataset that `data.dataset` names, and list its samples."""
    import torchvision.datasets

    spec, names = request.spec, {name.lower(): name for name in TORCHVISION_SETS}
    if (name := names.get(str(spec.dataset).lower())) is None:
        raise unknown("data.dataset", spec.dataset, names)
    make = getattr(torchvision.datasets, name)
    folder = Path(spec.root).expanduser() if spec.root else cache_folder()
    arguments = {"root": str(folder), **(spec.options or {})}
    if spec.download and name not in ("FER2013", "ImageNet"):
        arguments["download"] = True
    if name == "EMNIST":
        # Transpose the images back, because EMNIST's files store them transposed.
        arguments.setdefault("transform", _transposed)
    try:
        sets = {
            split: make(**arguments, **split_arguments)
            for split, split_arguments in TORCHVISION_SETS[name].items()
        }
    except TypeError as error:
        raise InputError(
            f"invalid data.options for {name}{inspect.signature(make)}: {error}"
        ) from error
    except (RuntimeError, ValueError, OSError) as error:
        advice = "" if spec.download else " (to download the dataset, set data.download=true)"
        raise InputError(f"{name} in {folder}: {first_line(error)}{advice}") from error
    return list_datasets(name, sets, request)


def _transposed(image: Image.Image) -> Image.Image:
    return image.transpose(Image.Transpose.TRANSPOSE)


def list_user_dataset(request: Request) -> Samples:
    """Call the user's class or function that `data.name` names, and list the dataset's samples."""
    spec, name = request.spec, str(request.spec.name)
    make = import_callable("data.name", name)
    arguments = {**({"root": spec.root} if spec.root else {}), **(spec.options or {})}
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"invalid data.options for {name}{inspect.signature(make)}: {error}"
        ) from error
    return list_datasets(name, make(**arguments), request)


def list_datasets(source: str, sets: Any, request: Request) -> Samples:
    """List the samples of one dataset, or of a mapping from split names to datasets."""
    sets = dict(sets) if isinstance(sets, Mapping) else {"train": sets}
    for split, dataset in sets.items():
        if split not in SPLITS:
            raise unknown(f"split of {source}", split, SPLITS)
        if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
            raise InputError(
                f"{source}: expected a dataset with __getitem__ and a length above 0 for the "
                f"{split} split, got {type(dataset).__name__}"
            )
    items, preprocessing = (
        _DatasetStore(ConcatDataset(sets.values()), request.spec.layout),
        request.preprocessing,
    )
    splits = consecutive({split: len(dataset) for split, dataset in sets.items()})
    random_splits = {
        split
        for split, indices in splits.items()
        if items.changes_between_reads(indices, preprocessing)
    }
    affected = [
        s
        for s in ("val", "test")
        if s in random_splits or (s not in sets and "train" in random_splits)
    ]
    if affected and preprocessing.strict:
        raise InputError(
            f"{source} returns different pixels each time a sample is read, so its random "
            f"transforms would change the {' and '.join(affected)} samples and their scores. Move "
            "the transforms to data.augment. Alternatively, return a dict with the keys 'train', "
            "'val' and 'test', and use random transforms only in the 'train' dataset"
        )
    items.is_random = bool(random_splits)
    classes = getattr(next(iter(sets.values())), "classes", None)
    values = Column(items, request.spec.target_columns or (), classes)
    return Samples(source, items, values, splits=splits)


class _DatasetStore(Store):
    """Wraps a torch dataset: `decode` reads the images, and indexing returns the targets."""

    def __init__(self, dataset: Any, axes: str | None) -> None:
        self._dataset, self._axes = dataset, axes
        # Small targets are cached during decoding, to avoid reading every sample a second time.
        self._targets: dict[int, Any] = {}
        first = self._item(0)[1]
        # The target's size is measured by pickling it. Convert a tensor to numpy first, because
        # pickling a view of a tensor would include all of the underlying storage.
        first = first.detach().numpy() if isinstance(first, Tensor) else first
        self._keeps_targets = len(pickle.dumps(first)) < _MAX_CACHED_TARGET_BYTES

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._targets[index] if index in self._targets else self._item(index)[1]

    def decode(self, indices: Sequence[int], preprocessing: Preprocessing) -> Decoded:
        image, value = self._item(indices[0])
        if isinstance(image, Image.Image):
            decoded: Decoded = from_pillow(image, preprocessing)
        else:
            # Copy the image, because the dataset may reuse its buffer.
            decoded = self._array(np.asarray(image).copy())
        decoded.value = value
        if self._keeps_targets:
            self._targets[indices[0]] = value
        return decoded

    def changes_between_reads(self, indices: Tensor, preprocessing: Preprocessing) -> bool:
        """Read a few of the samples in `indices` twice, and return whether any pixels changed."""
        probes = indices[np.linspace(0, len(indices) - 1, _PROBES).astype(int)].tolist()
        first, again = (
            [self.decode([i], preprocessing).digests() for i in probes] for _ in range(2)
        )
        return first != again

    def _item(self, index: int) -> Sequence[Any]:
        try:
            item = self._dataset[index]
        except OSError as error:
            raise InputError(f"sample {index} cannot be read: {first_line(error)}") from error
        if not isinstance(item, tuple | list) or len(item) != 2:
            got = type(item).__name__
            raise InputError(f"expected (image, label) as sample {index}, got {got}")
        return item

    def _array(self, values: np.ndarray) -> Arrays:
        white = 255.0 if values.dtype == np.uint8 else 1.0
        if values.ndim not in (2, 3, 4) or not 0 <= values.min() <= values.max() <= white + 1e-3:
            raise InputError(
                "expected a PIL image, or an image or volume array that holds uint8 values or "
                f"floats in [0, 1]; got shape {values.shape} with values {values.min()} to "
                f"{values.max()}"
            )
        batch, axes = values[None], self._axes
        if not axes and values.ndim > 2 and not values.shape[-1] <= 4 < len(values):
            # Assume torch's channels-first order. The condition above excludes arrays that look
            # channels-last: their last axis has at most 4 entries, and their first axis has more.
            axes = "NCHW" if values.ndim == 3 else "NCDHW"
        return Arrays(channels_first(batch, axes_of(batch.shape, axes)), white)
