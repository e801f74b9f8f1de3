"""Spatial transformer networks for PyTorch, on fast CPU and CUDA kernels."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from stn import functional
from stn._base.errors import FallbackWarning, InputError
from stn._base.version import __version__ as __version__
from stn.backends import backend
from stn.functional._patching import patch_torch

if TYPE_CHECKING:
    import torch

    from stn import data as data
    from stn import geometry, models, nn, tasks
    from stn import registration as registration
    from stn import training as training
    from stn._checkpoints.opening import Allow
    from stn.nn import accelerate

__all__ = [
    "FallbackWarning",
    "InputError",
    "accelerate",
    "backend",
    "functional",
    "geometry",
    "load",
    "models",
    "nn",
    "patch_torch",
    "tasks",
]


def load(
    path_or_name: str | os.PathLike[str], *, allow: Allow = (), device: str | torch.device = "cpu"
) -> torch.nn.Module:
    """Open a trained model, in eval mode. It takes float images (N, C, *spatial) in [0, 1].

    The model also carries `class_names`, `input_shape`, `preprocessing`, and what its task stores.

    Args:
        path_or_name: a checkpoint, a run folder for its best one, or a pretrained model's name,
            such as "st_cnn_mnist_rts".
        allow: your own model and task, if the checkpoint was trained with them: each as its class,
            its dotted name, or an object to fill. Nothing that a checkpoint names is imported or
            called unless it is given here.
        device: where to put the model.
    """
    from stn._checkpoints.opening import deployed_model, open_checkpoint, restore_parts

    checkpoint = open_checkpoint(path_or_name)
    return deployed_model(*restore_parts(checkpoint, allow), checkpoint).to(device)


def __getattr__(name: str) -> Any:
    # Someone who wants only the operators shouldn't pay for the zoo's imports.
    if name in ("data", "geometry", "models", "nn", "registration", "tasks", "training"):
        return importlib.import_module(f"stn.{name}")
    if name == "accelerate":
        return importlib.import_module("stn.nn").accelerate
    raise AttributeError(f"module 'stn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "data", "registration", "training"]
