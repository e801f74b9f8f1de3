"""Changes to a model's layers for the length of a training pass, which its owner never sees."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from stn.nn import Step
from stn.nn.inspection import _recording, _transformers_of

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class StepSettings:
    def __init__(self, model: nn.Module, steps: int, eager: bool) -> None:
        # A small set gives so few steps that batch norm's averages would end near where they began,
        # and a model that has learned would score as if by chance.
        self._momentum = min(0.7, 10 / steps)
        norms = [layer for layer in model.modules() if isinstance(layer, _BATCH_NORMS)]
        self._slow_norms = {n: n.momentum for n in norms if (n.momentum or 1) < self._momentum}
        # The first batch replaces the variance of 1 that a new layer starts with. Next to that of
        # faint pictures it is so large that an average would take a hundred steps to forget it.
        self._new_norms = {n: n.momentum for n in norms if eager and n.num_batches_tracked == 0}
        self._transformers, self._eager = _transformers_of(model), eager

    @contextmanager
    def applied(self) -> Iterator[list[Step]]:
        """Gives the transformers' steps, for their penalties."""
        with ExitStack() as undo:
            for norm, usual in (self._slow_norms | self._new_norms).items():
                norm.momentum = 1.0 if norm in self._new_norms else self._momentum
                undo.callback(setattr, norm, "momentum", usual)
            self._new_norms = {}
            yield undo.enter_context(_recording(self._transformers, wants_penalties=self._eager))
