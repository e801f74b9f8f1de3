"""Opening trained models. This needs neither Lightning nor Hydra."""

import difflib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stn.data._errors import InputError, first_line, import_callable
from stn.training import _pretrained
from stn.training._checkpoint import Checkpoint, read_checkpoint
from stn.training._models import build_model, without_download
from stn.training._run_folder import BEST, CHECKPOINTS, LAST

__all__ = ["load"]

_Trusted = str | Callable[..., Any]
Allow = _Trusted | Iterable[_Trusted]


def load(
    path_or_name: str | os.PathLike[str],
    *,
    allow: Allow = (),
    device: str | torch.device = "cpu",
) -> nn.Module:
    """A trained model in eval mode. It takes float images (N, C, *spatial) in [0, 1].

    The model also carries `class_names`, `input_shape` and `preprocessing`.

    Args:
        path_or_name: A checkpoint, a run folder for its best one, or a pretrained model's name,
            such as "st_cnn_mnist_rts".
        allow: Your own model class, or its dotted name, if the checkpoint was trained with one.
            Nothing that a checkpoint names is imported or called unless it is given here.
        device: Where the model goes.
    """
    return restore(open_checkpoint(path_or_name), allow).to(device)


def open_checkpoint(path_or_name: str | os.PathLike[str]) -> Checkpoint:
    """The one place where what a user calls a model becomes a checkpoint's content."""
    path = Path(path_or_name).expanduser()
    # A string that names a model means that model, whatever lies in the working directory.
    if path_or_name in _pretrained.names():
        path = _pretrained.path_of(str(path_or_name))
    if path.is_dir():
        folder = path.parent if path.name == CHECKPOINTS else path
        path = folder / (
            LAST if (folder / LAST).exists() and not (folder / BEST).exists() else BEST
        )
    if not path.is_file():
        message = f"there is no checkpoint at {path}"
        for name in difflib.get_close_matches(str(path), _pretrained.names(), 1):
            message += f"; did you mean the pretrained '{name}'?"
        raise InputError(message)
    if path.suffix == _pretrained.SUFFIX:
        return _pretrained.read_weights(path)
    return read_checkpoint(path)


def permitted(key: str, name: str, allow: Allow) -> Callable[..., Any]:
    """The user's class that a checkpoint names, if the caller has vouched for it."""
    for trusted in [allow] if isinstance(allow, str) or callable(allow) else allow:
        if trusted == name:
            return import_callable(key, name)
        # By its own name only, since a class may have moved to another module.
        if callable(trusted) and trusted.__name__ == name.rpartition(".")[2]:
            return trusted
    raise InputError(
        f"the checkpoint's {key} is {name!r}, which is not part of stn-toolkit; "
        f"if you trust that code, pass allow={name!r}"
    )


def restore(checkpoint: Checkpoint, allow: Allow = ()) -> nn.Module:
    """The checkpoint's model, with its weights, in eval mode."""
    name, options = checkpoint["model"].get("name"), checkpoint["model"].get("options")
    if not isinstance(name, str) or not isinstance(options, dict):
        raise InputError("the checkpoint is damaged: its model has no name or no options")
    make = permitted("model.name", name, allow) if "." in name else None
    if make is None:
        options = without_download(options)
    with torch.random.fork_rng(devices=[]):
        model = build_model({"name": name, "options": options}, make)
    load_weights(model, checkpoint)
    for attribute in ("class_names", "input_shape", "preprocessing"):
        if not hasattr(model, attribute):
            setattr(model, attribute, checkpoint[attribute])
    return model.eval()


def load_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        detail = first_line(RuntimeError(str(error).partition("\n")[2]))
        raise InputError(f"the checkpoint's weights don't fit its model: {detail}") from error
