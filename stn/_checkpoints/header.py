"""The checkpoint header: the checkpoint entries that stay the same throughout training."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

from stn._base.builtins import to_builtins
from stn._base.errors import InputError
from stn._base.redaction import without_secrets
from stn._base.version import __version__
from stn._checkpoints.format import FORMAT_FIELDS, Checkpoint
from stn._checkpoints.models import Description
from stn.data.preprocessing import Preprocessing, RangeOrigin
from stn.tasks import Task, _registered_name

_PACKAGES = ("torch", "torchvision", "lightning", "hydra-core", "numpy", "pillow")


def make_header(
    model: Description,
    task: Task,
    input_shape: Sequence[int],
    preprocessing: Preprocessing,
    splits: Mapping[str, Any],
    config: Mapping[str, Any],
) -> Checkpoint:
    """Return the checkpoint entries that describe the model, task, data and config of a run.

    `splits` is the `Splitter`'s record of how the data was split. It is empty when the user trains
    with plain PyTorch data loaders.
    """
    header = {
        **FORMAT_FIELDS,
        "model": without_secrets(model),
        "task": _registered_name(task),
        "input_shape": list(input_shape),
        "preprocessing": preprocessing.to_dict(),
        "data": {
            **splits,
            "class_names": to_builtins(task.source_classes),
            "reading": preprocessing.reading._asdict(),
        },
        "config": without_secrets(to_builtins(config)),
        "versions": versions(),
    }
    task.on_save_checkpoint(header)
    return header


def with_saved_range(data: Mapping[str, Any], target: Preprocessing) -> Preprocessing:
    """Return a copy of `target` whose `reading` field comes from a checkpoint's `data` entry.

    `reading` records how the pixel values for black and white were chosen in training. Restoring it
    ensures that new samples are read in the same way as the training samples were.
    """
    try:
        return replace(target, reading=RangeOrigin(**data["reading"]))
    except (KeyError, TypeError) as error:
        raise InputError(
            f"the checkpoint is damaged: its entry data['reading'] is invalid ({error})"
        ) from error


def versions(packages: tuple[str, ...] = _PACKAGES) -> dict[str, str | None]:
    """Return the versions of stn, Python and `packages`, with None for a missing package."""
    found: dict[str, str | None] = {"stn": __version__, "python": platform.python_version()}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found
