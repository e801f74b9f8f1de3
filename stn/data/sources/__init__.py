"""Listing samples: the sources that `data.name` names, and the layouts of a user's own files."""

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
    """A module for one way to lay files out."""

    def recognizes(self, path: Path) -> bool: ...

    def list_samples(self, path: Path, request: Request) -> Samples: ...


# The first to recognize a path lists it.
LAYOUTS: tuple[Layout, ...] = (arrays, folder, deeplabcut, table)


def _list_root(request: Request, prefix: str = "") -> Samples:
    root, image_dir = request.spec.root, request.spec.image_dir
    if not root:
        raise InputError("set data.root to a folder of pictures, a CSV file, or a .npy/.npz file")
    if not (path := Path(root).expanduser()).exists():
        raise InputError(f"data.{prefix}root={root} does not exist")
    if image_dir and not Path(image_dir).expanduser().is_dir():
        raise InputError(f"data.{prefix}image_dir={image_dir} is not a folder")
    for layout in LAYOUTS:
        if layout.recognizes(path):
            if image_dir and layout in (arrays, folder):
                raise InputError(f"data.{prefix}image_dir is for a CSV file, which {root} is not")
            return layout.list_samples(path, request)
    what = "one picture" if is_sample(path) else "not a file"
    raise InputError(f"data.{prefix}root={root} is {what}; expected a folder, CSV file or array")


class Source(NamedTuple):
    list_samples: Callable[[Request], Samples]
    keys: Sequence[str] = ()  # beside the `CommonKeys`


_DOWNLOADED = ("root", "download", "mirrors", "timeout", "copies")
_DATASET = (
    *("root", "options", "image_size", "channels", "resize"),
    *("eight_bit", "strict", "cache_mb", "copies"),
)
_NOT_OF_FILES = {"dataset", "options", "download", "mirrors", "timeout"}
_OWN_CLASS = Source(datasets.list_own, (*_DATASET, "target_columns", "layout"))
SOURCES = {
    "mnist_sample": Source(mnist.list_packaged),
    "mnist": Source(mnist.MNIST.list_samples, _DOWNLOADED),
    "fashion_mnist": Source(mnist.FASHION_MNIST.list_samples, _DOWNLOADED),
    "torchvision": Source(datasets.list_torchvision, (*_DATASET, "dataset", "download")),
    "files": Source(_list_root, sorted(DataSpec.model_fields.keys() - _NOT_OF_FILES)),
}


def source_named(name: str | None) -> Source:
    if name is None:
        raise InputError("set data.name to your class or function, such as my_package.MyDataset")
    if "." not in name and name not in SOURCES:
        raise unknown("data.name", name, SOURCES)
    return SOURCES.get(name, _OWN_CLASS)


class Listing(NamedTuple):
    """The samples of `data.root`, and by their names the splits that are kept elsewhere."""

    main: Samples
    others: dict[str, Samples]


def list_samples(request: Request) -> Listing:
    """Find the samples and their labels, without decoding any."""
    spec, source, others = request.spec, source_named(request.spec.name), {}
    check_keys(sorted(spec.model_fields_set), [*CommonKeys.model_fields, *source.keys], "data.")
    if spec.group and spec.group_column:
        raise InputError("set data.group or data.group_column, not both")
    main = source.list_samples(request)
    for split in ("val", "test"):
        root, image_dir = getattr(spec, f"{split}_root"), getattr(spec, f"{split}_image_dir")
        if root:
            own = spec.model_copy(update={"root": root, "image_dir": image_dir, "labels": None})
            others[split] = _list_root(request._replace(spec=own, needs_groups=False), f"{split}_")
        elif image_dir:
            raise InputError(f"data.{split}_image_dir goes with data.{split}_root")
    return Listing(main, others)


def list_unlabelled(path: Path, axes: str | None, input_shape: Sequence[int]) -> Samples:
    """What a model is asked about: a file, all files under a folder, or the rows of an array."""
    if path.suffix.lower() in arrays.SUFFIXES:
        return arrays.list_unlabelled(path, axes, input_shape)
    if not path.is_dir():
        return list_files(path, [Entry(str(path), path.name)])
    found = folder.find_samples(path)
    return list_files(path, [Entry(str(p), p.relative_to(path).as_posix()) for p in found])
