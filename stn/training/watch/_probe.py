"""Helpers that inspect a model without affecting its training."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from stn.nn import Step, record

Inputs = Tensor | Callable[[], Tensor]


def observe(model: nn.Module, inputs: Tensor) -> list[Step]:
    """Run `model` in eval mode, and return a record of each spatial transformer call."""
    with _without_side_effects(model, inputs) as weight, record(model) as steps:
        model(inputs.to(weight.device, weight.dtype))
    return steps


def heatmap_of(step: Step) -> Tensor | None:
    """Return the heat map (N, *spatial) from which the transformer chose where to sample.

    Return None if the transformer uses no heat map.
    """
    if step.layer.finder is None:
        return None
    with _without_side_effects(step.layer, step.guide):
        return step.layer.heatmaps(step.guide)[:, step.glimpse]


@contextlib.contextmanager
def _without_side_effects(model: nn.Module, inputs: Tensor) -> Iterator[Tensor]:
    modes = [(module, module.training) for module in model.modules()]
    weight = next((p for p in model.parameters() if p.is_floating_point()), inputs)
    devices = [weight.device] if weight.is_cuda else []
    try:
        model.eval()
        with torch.random.fork_rng(devices), torch.no_grad():
            yield weight
    finally:
        for module, training in modes:
            module.training = training


def fetch(inputs: Inputs) -> Tensor:
    if isinstance(inputs, Tensor):
        return inputs
    # `inputs()` may start a data loader, which draws its seed from the global random generator.
    # Restore the generator's state afterward, so that training is not affected.
    with torch.random.fork_rng([]):
        return inputs()


@contextlib.contextmanager
def warn_if_write_fails(what: str) -> Iterator[None]:
    """Convert an `OSError` into a warning, so that training goes on if an image can't be saved."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"Could not write {what}: {error}", stacklevel=3)
