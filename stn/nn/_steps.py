"""What a transformer tells those who record it."""

from __future__ import annotations

import threading
import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from stn.geometry import Mapping

if TYPE_CHECKING:
    from stn.nn.transformer import SpatialTransformer

_PASSES_BEFORE_WARNING = 20  # more than a look at a model takes, and fewer than any training


class Step(NamedTuple):
    """One glimpse taken by one transformer.

    Attributes:
        mapping: the whole mapping from `output` to `input`.
        update: the part that the layer predicted, without its `start` and earlier layers.
        guide: what the localiser looked at.
        glimpse: which of the layer's glimpses this is.
    """

    layer: SpatialTransformer
    input: Tensor
    mapping: Mapping
    update: Mapping
    output: Tensor
    guide: Tensor
    glimpse: int


class TurnedStep(Step):
    """A step that also has the update for the equivariance penalty's turned images."""

    turned: Mapping


class UntrackedStep(Step):
    """A step taken inside an autograd function, such as a reentrant checkpoint, with no graph."""

    is_untracked = True


class Recorder(NamedTuple):
    """Takes the steps of the thread for which `thread.is_recording` is set.

    With `wants_penalties`, the equivariance penalty's turned images go in the same batch, whose
    statistics they then share. That saves a pass through the localiser.
    """

    steps: list[Step]
    thread: threading.local
    wants_penalties: bool


class Collection:
    """Notices a layer that is trained while nobody collects its penalties."""

    def __init__(self) -> None:
        self.is_in_doubt, self._passes = True, 0

    def count_pass(self, has_penalties: bool) -> None:
        self._passes += has_penalties and torch.is_grad_enabled()
        if self._passes == _PASSES_BEFORE_WARNING:
            self.is_in_doubt = False
            warnings.warn(
                "a SpatialTransformer has penalties, but they have no effect, as nothing collects "
                "them: run the model inside `with stn.nn.record(model) as steps:` and add "
                "`stn.nn.penalty(steps)` to the loss",
                stacklevel=5,
            )
