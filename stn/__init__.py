"""Spatial transformer networks for PyTorch, on fast CPU and CUDA kernels."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from stn._base.errors import FallbackWarning, InputError
from stn._base.version import __version__ as __version__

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

# These names are imported on first use, unless the end of this file has imported them. `import stn`
# then stays fast for users who need only the operators.
_SUBPACKAGES = (
    "data",
    "functional",
    "geometry",
    "models",
    "nn",
    "registration",
    "tasks",
    "training",
)
_FUNCTION_MODULES = {
    "accelerate": "stn.nn",
    "backend": "stn.backends",
    "patch_torch": "stn.functional._patching",
}


def load(
    path_or_name: str | os.PathLike[str], *, allow: Allow = (), device: str | torch.device = "cpu"
) -> torch.nn.Module:
    """Load a trained model in eval mode.

    Args:
        path_or_name: A checkpoint file, a run folder (its best checkpoint is loaded), or the name
            of a pretrained model, such as "st_cnn_mnist_rts".
        allow: The custom classes that the checkpoint may use. If it was trained with your own
            model, task, transform or localizer, list each one here, as a class or an import path.
            For a model or task, you can instead pass an instance, and the saved state is loaded
            into it. Code that a checkpoint names is never imported or called unless it is listed
            here.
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
    if name in _SUBPACKAGES:
        return importlib.import_module(f"stn.{name}")
    if name in _FUNCTION_MODULES:
        return getattr(importlib.import_module(_FUNCTION_MODULES[name]), name)
    raise AttributeError(f"module 'stn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "data", "registration", "training"]


def _is_the_command() -> bool:
    """Return whether this process was started as `stn ...` or `python -m stn ...`."""
    # The interpreter's full command line ends with the script or module, and then its arguments.
    program = sys.orig_argv[-len(sys.argv) :][:1]
    return any(os.path.basename(word) in ("stn", "stn.exe") for word in program)


# In a user's program, `import stn` registers the operators in `torch.ops.stn`, which needs torch.
# The `stn` command imports this file too, but it must not wait for torch only to print its help.
if not _is_the_command():
    from stn import functional
    from stn.backends import backend
    from stn.functional._patching import patch_torch
