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
    """Load a trained model in eval mode.

    Args:
        path_or_name: A checkpoint file, a run folder (its best checkpoint is loaded), or the name
            of a pretrained model, such as "st_cnn_mnist_rts".
        allow: Your own model, task, transform and localizer, if the checkpoint was trained with
            them. Give each as its class or its dotted name. A model or task can also be an
            instance to load the saved state into. Code that a checkpoint names is never imported
            or called unless it is listed here.
        device: The device to put the model on.

    Returns:
        The model. It takes float images of shape (N, C, *spatial) with values in [0, 1]. It has the
        attributes `class_names`, `input_shape` and `preprocessing`, and any others that its task
        stores.

    Raises:
        InputError: If the checkpoint cannot be found or read, or needs code that `allow` does not
            list.

    Examples:
        >>> import torch
        >>> import stn
        >>> model = stn.load("st_cnn_mnist_r")
        >>> model(torch.zeros(2, *model.input_shape)).shape
        torch.Size([2, 10])
    """
    from stn._checkpoints.opening import deployed_model, open_checkpoint, restore_network_and_task

    checkpoint = open_checkpoint(path_or_name)
    return deployed_model(*restore_network_and_task(checkpoint, allow), checkpoint).to(device)


def __getattr__(name: str) -> Any:
    # Subpackages are imported on first use, so that `import stn` stays fast for users who need only
    # the operators.
    if name in ("data", "geometry", "models", "nn", "registration", "tasks", "training"):
        return importlib.import_module(f"stn.{name}")
    if name == "accelerate":
        return importlib.import_module("stn.nn").accelerate
    raise AttributeError(f"module 'stn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "data", "registration", "training"]
