"""Reaches the transformers inside any model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from torch import nn

from stn.nn.transformer import Recorder, SpatialTransformer, Step

_changing = threading.Lock()


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[list[Step]]:
    """Collect a `Step` for each glimpse that `model` takes inside the block, in order.

    The tensors keep their gradients. Layers hold nothing once the block has ended. Calls from other
    threads are left out.

    Examples:
        >>> import torch, stn
        >>> model = stn.models.create("st_cnn", penalties={"scale": 0.1})
        >>> with record(model) as steps:
        ...     logits = model(torch.rand(2, 1, 28, 28))
        >>> loss = logits.logsumexp(1).mean() + stn.nn.penalty(steps)
        >>> len(steps)
        1
    """
    with _recording(_transformers_of(model)) as steps:
        yield steps


def _transformers_of(model: nn.Module) -> list[SpatialTransformer]:
    return [module for module in model.modules() if isinstance(module, SpatialTransformer)]


@contextlib.contextmanager
def _recording(
    layers: list[SpatialTransformer], wants_penalties: bool = False
) -> Iterator[list[Step]]:
    recorder = Recorder([], threading.local(), wants_penalties)
    recorder.thread.is_recording = True
    with _changing:
        for layer in layers:
            layer._recorders = (*layer._recorders, recorder)
    try:
        yield recorder.steps
    finally:
        with _changing:
            for layer in layers:
                layer._recorders = tuple(each for each in layer._recorders if each is not recorder)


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
