"""Switching the pooling and padding modules of an existing model to stn's kernels."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from stn.nn import operators

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS = {
    getattr(nn, name): replacement
    for name, replacement in vars(operators).items()
    if isinstance(replacement, type)
    and replacement.__module__ == operators.__name__
    and hasattr(nn, name)
}


def accelerate(model: Model) -> Model:
    """Replace torch's pooling and padding modules in `model` with stn's versions, in place.

    The state dict, hooks, shared modules and results stay the same. Subclasses of torch's modules
    are not replaced, because they may behave differently. Calls to `torch.nn.functional` are not
    affected either; use `stn.patch_torch` for those.

    Args:
        model: The model to modify.

    Returns:
        The same `model` object.

    Raises:
        TypeError: If `model` is not an `nn.Module`.

    Examples:
        >>> import torch
        >>> import stn.nn
        >>> model = stn.nn.accelerate(torch.nn.Sequential(torch.nn.MaxPool2d(2)))
        >>> type(model[0]) is stn.nn.MaxPool2d
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for module in model.modules():
        # The replacement classes add no state, so it is enough to change the object's class. All
        # existing references to the module then stay valid.
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
    return model
