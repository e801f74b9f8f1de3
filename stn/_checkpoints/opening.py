"""Opening a checkpoint, and rebuilding its network and task.

A checkpoint can refer to custom classes by name. They are imported only if the user allows it.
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
from stn.models._own_parts import name_of, own_parts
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
    trusted = _require_allowed({key: name}, allow)[key]
    if isinstance(trusted, str):
        return import_callable(key, name)
    return (lambda **_: trusted) if isinstance(trusted, nn.Module | Task) else trusted


def _as_list(allow: Allow) -> list[_Trusted]:
    return [allow] if isinstance(allow, str | Task) or callable(allow) else list(allow)


def _class_of(trusted: Any) -> Any:
    return type(trusted) if isinstance(trusted, nn.Module | Task) else trusted


def _require_allowed(names: dict[str, str], allow: Allow) -> dict[str, _Trusted]:
    """Check that `allow` lists every dotted name in `names`, and return the matching entries.

    The result maps each key of `names` to the entry of `allow` that matches its name. Nothing is
    imported. If a name is not allowed, the error lists all the names that the user must allow.
    """
    entries = {name_of(_class_of(entry)): entry for entry in _as_list(allow)}
    # Also match each allowed class by its `__name__` alone, because the class may have moved to
    # another Python module since the checkpoint was saved.
    classes = {getattr(_class_of(entry), "__name__", None): entry for entry in entries.values()}
    found = {
        key: entries.get(name, classes.get(name.rpartition(".")[2])) for key, name in names.items()
    }
    if missing := [key for key, entry in found.items() if entry is None]:
        needed = list(dict.fromkeys(names.values()))
        shown = repr(needed[0] if len(needed) == 1 else needed).replace(" ", "")
        raise InputError(
            f"the checkpoint's {missing[0]} is {names[missing[0]]!r}, which is not part of "
            f"stn-toolkit; if you trust that code, pass allow={shown}"
        )
    return found  # type: ignore[return-value]


def restore_network_and_task(checkpoint: Checkpoint, allow: Allow = ()) -> tuple[nn.Module, Task]:
    """Return the checkpoint's trained network, in eval mode, and its task."""
    name, options = checkpoint["model"].get("name"), checkpoint["model"].get("options")
    if not isinstance(name, str) or not isinstance(options, dict):
        raise InputError("the checkpoint is damaged: its model has no name or no options")
    allow, parts = _as_list(allow), own_parts(options)
    code = {"model.name": name, "task": checkpoint["task"]}
    code |= {f"model.{key}": part for key, part in parts.items()}
    # `parts` holds the names of any custom transform or localizer. Require `allow` to list these
    # names even if the model is the user's own class. That class may pass them to a built-in model,
    # which would import them.
    trusted = _require_allowed({key: each for key, each in code.items() if "." in each}, allow)
    # Use the classes in `allow` instead of importing the names in the checkpoint. A name such as
    # "other.MyClass" is accepted if any allowed class is called `MyClass`, so importing that name
    # could run untrusted code.
    allowed = {key: _class_of(trusted[f"model.{key}"]) for key in parts}
    if "." in name:
        make = allowed_factory("model.name", name, allow)
        options = options | {key: name_of(part) for key, part in allowed.items()}
    else:
        make, options = None, without_download(options) | allowed
    task = _restore_task(checkpoint, allow)
    with torch.random.fork_rng(devices=[]):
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
