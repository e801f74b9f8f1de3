"""The sources that `data.name` can name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from stn.data._collection import Collection
from stn.data._datasets import collect_datasets, open_torchvision
from stn.data._errors import InputError, import_callable, unknown
from stn.data._mnist import FASHION_MNIST, MNIST, open_sample
from stn.data._own import open_files
from stn.data._preprocessing import Preprocessing


def _open_custom(
    name: str,
    options: Mapping[str, Any] | None = None,
    root: str | None = None,
    image_size: Any = None,
    channels: int | None = None,
    resize: str | None = None,
    cache_mb: float = 0,
) -> Collection:
    make = import_callable("data.name", name)
    arguments = {**({"root": root} if root else {}), **(options or {})}
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise InputError(f"data.options for {name}{inspect.signature(make)}: {error}") from error
    target = Preprocessing.parse(channels, image_size, resize)
    return collect_datasets(name, make(**arguments), target, cache_mb)


SOURCES: dict[str, Callable[..., Collection]] = {
    "mnist_sample": open_sample,
    "mnist": MNIST.open,
    "fashion_mnist": FASHION_MNIST.open,
    "torchvision": open_torchvision,
    "files": open_files,
}


def _opener(name: object) -> Callable[..., Collection]:
    if name is None:
        raise InputError("set data.name to your class or function, such as my_package.MyDataset")
    if "." in str(name):
        return _open_custom
    if name not in SOURCES:
        raise unknown("data.name", name, SOURCES)
    return SOURCES[str(name)]


def source_keys(name: object) -> list[str]:
    """The keys under `data` that the source takes."""
    return list(inspect.signature(_opener(name)).parameters)


def open_source(config: Mapping[str, Any]) -> Collection:
    """Read the source that the `data` section of a config describes."""
    keys = source_keys(config["name"])
    return _opener(config["name"])(**{k: config[k] for k in keys if config.get(k) is not None})
