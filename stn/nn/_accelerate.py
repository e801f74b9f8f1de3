"""Moves an existing model onto our kernels."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from stn.nn import operators

Model = TypeVar("Model", bound=nn.Module)

_OURS = {
    getattr(nn, name): ours
    for name, ours in vars(operators).items()
    if isinstance(ours, type) and ours.__module__ == operators.__name__ and hasattr(nn, name)
}


def accelerate(model: Model) -> Model:
    """Swap the pooling and padding modules of `model` for ours, in place, and return it.

    The state dict, hooks, shared modules and results stay as they were. Subclasses of torch's
    modules are left alone, since they may do something else, and so are calls of
    `torch.nn.functional`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for module in model.modules():
        # Ours add no state, so changing the class keeps every reference to the module valid.
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
    return model
