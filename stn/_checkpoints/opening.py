"""Opening a checkpoint, and rebuilding its network and task.

Code that a checkpoint names is imported only if the user allows it.
"""

import difflib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stn._base.errors import InputError, first_line
from stn._base.registry import import_callable
from stn._checkpoints import pretrained
from stn._checkpoints.format import BEST, CHECKPOINTS, LAST, Checkpoint, read_checkpoint
from stn._checkpoints.models import build_model, without_download
from stn.tasks import _TASKS, Task

_Trusted = str | Callable[..., Any] | Task
Allow = _Trusted | Iterable[_Trusted]


def open_checkpoint(path_or_name: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint, given a file, a run folder or the name of a pretrained model."""
    path = Path(path_or_name).expanduser()
    # The name of a pretrained model takes priority over a file or folder with the same name.
    if path_or_name in pretrained.names():
        path = pretrained.path_of(str(path_or_name))
    if path.is_dir():
        folder = path.parent if path.name == CHECKPOINTS else path
        only_last = (folder / LAST).exists() and not (folder / BEST).exists()
        path = folder / (LAST if only_last else BEST)
    if not path.is_file():
        message = f"there is no checkpoint at {path}"
        for name in difflib.get_close_matches(str(path), pretrained.names(), 1):
            message += f"; did you mean the pretrained '{name}'?"
        raise InputError(message)
    return (pretrained.read_weights if path.suffix == pretrained.SUFFIX else read_checkpoint)(path)


def allowed_factory(key: str, name: str, allow: Allow) -> Callable[..., Any]:
    """Return a callable that builds the user's class `name`, which a checkpoint refers to.

    Raise `InputError` unless `allow` contains that name, the class itself, or an instance of it.
    """
    is_single = isinstance(allow, str | Task) or callable(allow)
    for trusted in [allow] if is_single else allow:  # type: ignore[union-attr]
        if trusted == name:
            return import_callable(key, name)
        # Compare the class name without its module, because the class may have been moved.
        is_instance = isinstance(trusted, nn.Module | Task)
        if (
            getattr(type(trusted) if is_instance else trusted, "__name__", "")
            == name.rpartition(".")[2]
        ):
            return (lambda **_: trusted) if is_instance else trusted  # type: ignore[return-value]  # noqa: B023
    raise InputError(
        f"the checkpoint's {key} is {name!r}, which is not part of stn-toolkit; "
        f"if you trust that code, pass allow={name!r}"
    )


def restore_network_and_task(checkpoint: Checkpoint, allow: Allow = ()) -> tuple[nn.Module, Task]:
    """Return the checkpoint's trained network, in eval mode, and its task."""
    name, options = checkpoint["model"].get("name"), checkpoint["model"].get("options")
    if not isinstance(name, str) or not isinstance(options, dict):
        raise InputError("the checkpoint is damaged: its model has no name or no options")
    if not (isinstance(allow, str | Task) or callable(allow)):
        allow = list(allow)
    make = allowed_factory("model.name", name, allow) if "." in name else None
    task = _restore_task(checkpoint, allow)
    with torch.random.fork_rng(devices=[]):
        options = options if make else without_download(options)
        network = build_model({"name": name, "options": options}, make)
    load_weights(network, checkpoint)
    task.attach(network)
    return network.eval(), task


def _restore_task(checkpoint: Checkpoint, allow: Allow) -> Task:
    name = checkpoint["task"]
    make = allowed_factory("task", name, allow) if "." in name else _TASKS.find("task", name)
    try:
        task = make(**checkpoint.get("task_options", {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"task {name}: {first_line(error)}") from error
    task.on_load_checkpoint(checkpoint)
    return task


def deployed_model(network: nn.Module, task: Task, checkpoint: Checkpoint) -> nn.Module:
    """Return the model for inference, with metadata such as `class_names` set as attributes."""
    model = task.deploy(network)
    for name, value in model_metadata(checkpoint).items():
        if name != "task" and not hasattr(model, name):
            setattr(model, name, value)
    return model


def model_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the metadata needed to use a model, such as its input shape and class names."""
    keys = ("task", "input_shape", "class_names", "preprocessing")
    return checkpoint["task_state"] | {key: checkpoint[key] for key in keys}


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(f"the checkpoint's weights don't fit its model: {detail}") from error
