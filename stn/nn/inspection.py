"""Access to the spatial transformers inside any model."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from torch import nn

from stn.nn.transformer import Recorder, SpatialTransformer, Step

_recorders_lock = threading.Lock()


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[list[Step]]:
    """Record what the spatial transformers in `model` do inside a `with` block.

    The recorded tensors stay attached to the autograd graph. The layers keep no reference to them
    after the block ends. Forward passes in other threads are not recorded.

    Args:
        model: A `SpatialTransformer`, or any `nn.Module` that contains such layers.

    Yields:
        A list that receives one `Step` for each glimpse (warped view) that a layer produces, in the
        order of the calls.

    Examples:
        >>> import torch
        >>> import stn
        >>> model = stn.models.create("st_cnn", penalties={"scale": 0.1})
        >>> with stn.nn.record(model) as steps:
        ...     logits = model(torch.rand(2, 1, 28, 28))
        >>> loss = logits.logsumexp(1).mean() + stn.nn.penalty(steps)
        >>> len(steps)
        1
    """
    with _recording(_find_transformers(model)) as steps:
        yield steps


def _find_transformers(model: nn.Module) -> list[SpatialTransformer]:
    return [module for module in model.modules() if isinstance(module, SpatialTransformer)]


@contextlib.contextmanager
def _recording(
    layers: list[SpatialTransformer], wants_penalties: bool = False
) -> Iterator[list[Step]]:
    recorder = Recorder([], threading.local(), wants_penalties)
    recorder.thread.is_recording = True
    with _recorders_lock:
        for layer in layers:
            layer._recorders = (*layer._recorders, recorder)
    try:
        yield recorder.steps
    finally:
        with _recorders_lock:
            for layer in layers:
                layer._recorders = tuple(each for each in layer._recorders if each is not recorder)


def localizer_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the learnable parameters of the layers in `model` that predict spatial transforms.

    Use them to give the localizers their own learning rate.

    Args:
        model: Any `nn.Module`.

    Returns:
        The parameters of every `SpatialTransformer` in `model`, and of every other submodule that
        is named `localizer`. Each parameter is listed once.

    Examples:
        >>> import torch
        >>> import stn
        >>> model = stn.models.create("st_cnn")
        >>> groups = [
        ...     {"params": stn.nn.localizer_parameters(model), "lr": 0.001},
        ...     {"params": model.classifier.parameters()},
        ... ]
        >>> optimizer = torch.optim.SGD(groups, lr=0.01)
    """
    owners = [
        module
        for name, module in model.named_modules()
        if isinstance(module, SpatialTransformer) or name.rpartition(".")[2] == "localizer"
    ]
    return list(nn.ModuleList(owners).parameters())
