"""From what a user calls a model to its network and its task, running no code unasked."""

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
    path = Path(path_or_name).expanduser()
    # A string that names a model means that model, whatever lies in the working directory.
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
    """What makes the user's class that a checkpoint names, if the caller has vouched for it."""
    one = isinstance(allow, str | Task) or callable(allow)
    for trusted in [allow] if one else allow:  # type: ignore[union-attr]
        if trusted == name:
            return import_callable(key, name)
        # By its own name only, since a class may have moved to another module.
        built = isinstance(trusted, nn.Module | Task)
        if getattr(type(trusted) if built else trusted, "__name__", "") == name.rpartition(".")[2]:
            return (lambda **_: trusted) if built else trusted  # type: ignore[return-value]  # noqa: B023
    raise InputError(
        f"the checkpoint's {key} is {name!r}, which is not part of stn-toolkit; "
        f"if you trust that code, pass allow={name!r}"
    )


def restore_parts(checkpoint: Checkpoint, allow: Allow = ()) -> tuple[nn.Module, Task]:
    """The network as it was trained, in eval mode, and its task."""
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
    """The model as its users get it."""
    model = task.deploy(network)
    for name, value in about(checkpoint).items():
        if name != "task" and not hasattr(model, name):
            setattr(model, name, value)
    return model


def about(checkpoint: Checkpoint) -> dict[str, Any]:
    """What users of a model must know."""
    keys = ("task", "input_shape", "class_names", "preprocessing")
    return checkpoint["task_state"] | {key: checkpoint[key] for key in keys}


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(f"the checkpoint's weights don't fit its model: {detail}") from error
