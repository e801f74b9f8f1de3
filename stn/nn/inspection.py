"""Reaches the transformers inside any model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from stn.nn.transformer import SpatialTransformer, Step


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[list[Step]]:
    """Collect a :class:`Step` for each glimpse that `model` takes inside the block, in order.

    The tensors keep their gradients. Layers hold nothing once the block has ended.

    Example:
        >>> with record(model) as steps:
        ...     logits = model(images)
        >>> loss = cross_entropy(logits, labels) + penalty(steps)
    """
    steps: list[Step] = []
    layers = [module for module in model.modules() if isinstance(module, SpatialTransformer)]
    for layer in layers:
        layer._logs = (*layer._logs, steps)
    try:
        yield steps
    finally:
        for layer in layers:
            layer._logs = tuple(log for log in layer._logs if log is not steps)


def penalty(steps: Iterable[Step]) -> Tensor | float:
    """The sum of each layer's penalties on what it predicted; 0.0 if none has any."""
    return sum((step.layer.penalties(step.update, step.input.shape[2:]) for step in steps), 0.0)


def localizer_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that decide where `model` looks, to give them a learning rate of their own.

    Those are the parameters of every `SpatialTransformer`, and of any other submodule that is
    called `localizer`.
    """
    owners = [
        module
        for name, module in model.named_modules()
        if isinstance(module, SpatialTransformer) or name.rpartition(".")[2] == "localizer"
    ]
    return list(nn.ModuleList(owners).parameters())
