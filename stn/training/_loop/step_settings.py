"""Temporarily changes a model's layers for the duration of one forward pass in training."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from stn.nn import Step
from stn.nn.inspection import _find_transformers, _recording

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class StepSettings:
    def __init__(self, model: nn.Module, steps: int, eager: bool) -> None:
        # Increase batch norm's momentum if the training run has few steps. Otherwise, on a small
        # data set, the running statistics would stay near their initial values, and a trained model
        # would score at chance level in evaluation.
        self._momentum = min(0.7, 10 / steps)
        norms = [layer for layer in model.modules() if isinstance(layer, _BATCH_NORMS)]
        self._slow_norms = {n: n.momentum for n in norms if (n.momentum or 1) < self._momentum}
        # A new batch norm layer starts with a running variance of 1, which is far above the
        # variance of low-contrast images. The running average would need about a hundred steps to
        # correct this. So the first batch uses a momentum of 1, which replaces the initial
        # statistics completely.
        self._new_norms = {n: n.momentum for n in norms if eager and n.num_batches_tracked == 0}
        self._transformers, self._eager = _find_transformers(model), eager

    @contextmanager
    def applied(self) -> Iterator[list[Step]]:
        """Inside a `with` block, change the batch norm momentums and record transformer calls.

        The yielded list receives one record for each call of a spatial transformer. The caller uses
        these records to compute the regularization penalties.
        """
        with ExitStack() as undo:
            for norm, original in (self._slow_norms | self._new_norms).items():
                norm.momentum = 1.0 if norm in self._new_norms else self._momentum
                undo.callback(setattr, norm, "momentum", original)
            self._new_norms = {}
            yield undo.enter_context(_recording(self._transformers, wants_penalties=self._eager))
