"""The part of a checkpoint that stays the same throughout a run."""

import contextlib
import inspect
import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

from stn._base.errors import InputError
from stn._base.redaction import without_secrets
from stn._base.version import __version__
from stn._checkpoints.format import STAMP, Checkpoint, to_builtins
from stn._checkpoints.models import Description
from stn.data.preprocessing import Preprocessing, Reading
from stn.tasks import Task, _name_of

_PACKAGES = ("torch", "torchvision", "lightning", "hydra-core", "numpy", "pillow")


def make_header(
    model: Description,
    task: Task,
    input_shape: Sequence[int],
    preprocessing: Preprocessing,
    splits: Mapping[str, Any],
    config: Mapping[str, Any],
) -> Checkpoint:
    """`splits` is what `Splitter` keeps of them, and is empty for plain loaders."""
    args, kwargs = task._arguments
    names = (name for name in inspect.signature(task.__init__).parameters)  # type: ignore[misc]
    options = {}
    with contextlib.suppress(InputError):  # then it opens only with the task itself in `allow`
        options = to_builtins(dict(zip(names, args, strict=False)) | kwargs)
    return {
        **STAMP,
        "model": without_secrets(model),
        "task": _name_of(task),
        "task_options": options,
        "task_state": to_builtins({name: getattr(task, name) for name in task.stored}),
        "input_shape": list(input_shape),
        "class_names": to_builtins(task.class_names),
        "preprocessing": preprocessing.to_dict(),
        "data": {
            **splits,
            "class_names": to_builtins(task.source_classes),
            "reading": preprocessing.reading._asdict(),
        },
        "config": without_secrets(to_builtins(config)),
        "versions": versions(),
    }


def reading_of(data: Mapping[str, Any], target: Preprocessing) -> Preprocessing:
    """`target`, for samples that are read as those of a checkpoint's `data` were."""
    try:
        return replace(target, reading=Reading(**data["reading"]))
    except (KeyError, TypeError) as error:
        raise InputError(f"the checkpoint is damaged: {error}") from error


def restore_state(task: Task, checkpoint: Checkpoint) -> None:
    task.class_names = checkpoint["class_names"]
    task.source_classes = checkpoint["data"].get("class_names", ())
    task._temperature = checkpoint["temperature"]
    for name in task.stored:
        if name not in checkpoint["task_state"]:
            raise InputError(f"the checkpoint lacks the '{name}' that its task stores")
        setattr(task, name, checkpoint["task_state"][name])


def versions(packages: tuple[str, ...] = _PACKAGES) -> dict[str, str | None]:
    found: dict[str, str | None] = {"stn": __version__, "python": platform.python_version()}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found
