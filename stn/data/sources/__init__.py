"""The data sources that `data.name` selects, and the file layouts that they support.

A data source lists the samples of a dataset and their targets, without decoding the images.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from stn._base.errors import InputError, unknown
from stn._base.settings import check_keys
from stn.data.readers import is_sample
from stn.data.samples import Samples
from stn.data.sources import arrays, datasets, deeplabcut, folder, mnist, table
from stn.data.sources.files import Entry, list_files
from stn.data.spec import CommonKeys, DataSpec, Request


class Layout(Protocol):
    """The interface of a Python module that reads one file layout, such as a folder per class."""

    def recognizes(self, path: Path) -> bool:
        """Return whether the file or folder at `path` has this layout."""

    def list_samples(self, path: Path, request: Request) -> Samples:
        """List the samples at `path` and their targets, without decoding them."""


# One Python module for each file layout, such as a folder per class. The modules are tried in this
# order, and the first one that recognizes a path is used.
LAYOUTS: tuple[Layout, ...] = (arrays, folder, deeplabcut, table)


def _list_root(request: Request, prefix: str = "") -> Samples:
    root, image_dir = request.spec.root, request.spec.image_dir
    if not root:
        raise InputError(
            "data.root is not set; set data.root to a folder of images, a CSV file, or a "
            ".npy/.npz file"
        )
    if not (path := Path(root).expanduser()).exists():
        raise InputError(f"data.{prefix}root={root} does not exist")
    if image_dir and not Path(image_dir).expanduser().is_dir():
        raise InputError(f"data.{prefix}image_dir={image_dir} is not a folder")
    for layout in LAYOUTS:
        if layout.recognizes(path):
            if image_dir and layout in (arrays, folder):
                raise InputError(
                    f"data.{prefix}image_dir is for a CSV file, but {root} is not a CSV file; "
                    f"unset data.{prefix}image_dir"
                )
            return layout.list_samples(path, request)
    what = "a single image" if is_sample(path) else "not a regular file"
    raise InputError(f"data.{prefix}root={root} is {what}; expected a folder, CSV file or array")


class Source(NamedTuple):
    """A data source: the function that lists its samples, and the config keys that it accepts."""

    list_samples: Callable[[Request], Samples]
    keys: Sequence[str] = ()  # The keys that the source accepts in addition to `CommonKeys`.


_DOWNLOAD_KEYS = ("root", "download", "mirrors", "timeout", "copies")
_DATASET_KEYS = (
    *("root", "options", "image_size", "channels", "resize"),
    *("eight_bit", "strict", "cache_mb", "copies"),
)
_KEYS_NOT_FOR_FILES = {"dataset", "options", "download", "mirrors", "timeout"}
_USER_DATASET = Source(datasets.list_user_dataset, (*_DATASET_KEYS, "target_columns", "layout"))
SOURCES = {
    "mnist_sample": Source(mnist.list_packaged),
    "mnist": Source(mnist.MNIST.list_samples, _DOWNLOAD_KEYS),
    "fashion_mnist": Source(mnist.FASHION_MNIST.list_samples, _DOWNLOAD_KEYS),
    "torchvision": Source(datasets.list_torchvision, (*_DATASET_KEYS, "dataset", "download")),
    "files": Source(_list_root, sorted(DataSpec.model_fields.keys() - _KEYS_NOT_FOR_FILES)),
}


def source_named(name: str | None) -> Source:
    """Return the data source for a value of `data.name`.

    A name with a dot, such as `my_package.MyDataset`, is the import path of the user's own dataset.
    """
    if name is None:
        raise InputError("set data.name to your class or function, such as my_package.MyDataset")
    if "." not in name and name not in SOURCES:
        raise unknown("data.name", name, SOURCES)
    return SOURCES.get(name, _USER_DATASET)


class ListedSamples(NamedTuple):
    """The samples at the paths `data.root`, `data.val_root` and `data.test_root`.

    `main` holds the samples of `data.root`. `others` holds the rest, under "val" and "test".
    """

    main: Samples
    others: dict[str, Samples]


def list_samples(request: Request) -> ListedSamples:
    """List the samples and their labels, without decoding any image."""
    spec, source, others = request.spec, source_named(request.spec.name), {}
    check_keys(sorted(spec.model_fields_set), [*CommonKeys.model_fields, *source.keys], "data.")
    if spec.group and spec.group_column:
        raise InputError("set data.group or data.group_column, not both")
    main = source.list_samples(request)
    for split in ("val", "test"):
        root, image_dir = getattr(spec, f"{split}_root"), getattr(spec, f"{split}_image_dir")
        if root:
            split_spec = spec.model_copy(
                update={"root": root, "image_dir": image_dir, "labels": None}
            )
            others[split] = _list_root(
                request._replace(spec=split_spec, needs_groups=False), f"{split}_"
            )
        elif image_dir:
            raise InputError(
                f"data.{split}_image_dir is set, but it only applies to data.{split}_root; set "
                f"that key to the split's CSV file, or unset data.{split}_image_dir"
            )
    return ListedSamples(main, others)


def list_unlabeled(path: Path, axes: str | None, input_shape: Sequence[int]) -> Samples:
    """List the samples to predict on. `path` is an image or scan, a folder, or an array file."""
    if path.suffix.lower() in arrays.SUFFIXES:
        return arrays.list_unlabeled(path, axes, input_shape)
    if not path.is_dir():
        return list_files(path, [Entry(str(path), path.name)])
    found = folder.find_samples(path)
    return list_files(path, [Entry(str(p), p.relative_to(path).as_posix()) for p in found])
