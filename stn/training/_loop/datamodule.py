"""The LightningDataModule that creates the data loaders."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from stn.data.batches import BatchPlan, balanced, batches_per_epoch, training_plans
from stn.data.loading import Batch, BatchLoader
from stn.data.preprocessing import batch_bytes
from stn.training._loop.task_data import Prepared, TaskData

_PREPARE_AHEAD_BYTES = 2**24
_BALANCE_EXPONENTS: dict[str | None, float] = {"sqrt": 0.5, "equal": 0.0}


@dataclass
class _Loader:
    length: int
    batches: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        # `batches` looks up the current position in the epoch, so it must not be called too early.
        # Lightning creates the iterator well before using it. This method is therefore a generator,
        # which does not call `batches` until the first batch is requested.
        yield from self.batches()


class Loaders(LightningDataModule):
    """The training, validation and test loaders for data that is already read and split.

    Args:
        data: The data. It may be None if a subclass sets `self.data` later.
        seed: The seed for the order and the distortions of the training batches.
    """

    data: TaskData

    def __init__(self, data: TaskData | None, *, seed: int = 0) -> None:
        super().__init__()
        if data is not None:
            self.data = data
        self.seed = seed
        # The number of training batches yielded so far, over all epochs. The training loader uses
        # it to find its position in the data.
        self.batches_done = 0
        # Whether this object augments and distorts the training batches. It is False while the
        # training step runs as a CUDA graph, because the graph then does that work.
        self.prepares_batches = True
        self._loaders: dict[str, BatchLoader] = {}

    def setup(self, stage: str) -> None:
        """Copy the augmentation settings of the first process (rank 0) to all other processes."""
        if self.trainer is not None and self.trainer.world_size > 1:
            # Broadcast the settings, because rank 0 may have chosen them with short training runs
            # that the other processes do not perform.
            augment = self.trainer.strategy.broadcast(self.data.spec.augment)
            self.data = self.data.with_augmentation(augment)

    def _rank_and_world_size(self) -> dict[str, Any]:
        if self.trainer is None:
            return {"rank": 0, "world_size": 1}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    def _read(self, split: str, plans: Sequence[BatchPlan]) -> Iterator[Batch]:
        if split not in self._loaders:
            self._loaders[split] = self.data.loader(self.data.spec.num_workers)
        return self._loaders[split].batches(plans)

    def teardown(self, stage: str = "") -> None:
        """Close the loaders and stop their worker processes."""
        while self._loaders:
            self._loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        """Close the loaders when an exception ends the run."""
        self.teardown()

    def epoch_length(self, world_size: int, limit: float = 1.0) -> int:
        """Return the number of training batches per epoch.

        Args:
            world_size: The number of processes.
            limit: A number of batches (int) or a fraction of them (float), as for Lightning's
                `limit_train_batches`.
        """
        count = batches_per_epoch(
            len(self.data.splits["train"]), self.data.spec.batch_size, world_size
        )
        return min(count, limit) if isinstance(limit, int) else math.floor(count * limit)

    def train_dataloader(self) -> _Loader:
        """Return the training loader. It skips the first `batches_done` batches of the run."""
        process = self._rank_and_world_size()
        limit = 1.0 if self.trainer is None else self.trainer.limit_train_batches
        length = self.epoch_length(process["world_size"], limit)

        def batches() -> Iterator[Batch | Prepared]:
            epoch, done = divmod(self.batches_done, length)
            plans = training_plans(
                self._epoch_indices(epoch),
                batch_size=self.data.spec.batch_size,
                seed=self.seed,
                epoch=epoch,
                **self.data.sources,
                **process,
            )
            for batch in self._prepare_ahead(self._read("fit", plans[done:length])):
                self.batches_done += 1
                yield batch

        return _Loader(self.epoch_length(process["world_size"]), batches)

    def _epoch_indices(self, epoch: int) -> Tensor:
        """Return the indices of this epoch's training samples.

        If `data.balance` is set, they are resampled so that rare classes occur more often.
        """
        train, power = self.data.splits["train"], _BALANCE_EXPONENTS.get(self.data.spec.balance)
        if power is None:
            return train
        return balanced(train, self.data.strata, power, self.seed, epoch)

    def _prepare_ahead(self, batches: Iterator[Batch]) -> Iterator[Batch | Prepared]:
        """Yield the batches. On a CPU, prepare several small batches before yielding any of them.

        To prepare a batch is to augment and distort it. Doing this for one batch at a time is
        slower, because the training step in between evicts that code from the CPU's caches.
        """
        count = _PREPARE_AHEAD_BYTES // batch_bytes(
            self.data.spec.batch_size, self.data.input_shape
        )
        on_cpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        # If `self` is an instance of a user's subclass, don't prepare batches early. Doing so would
        # bypass the hooks that the subclass overrides.
        can_prepare_ahead = self.data.collection.images is not None and type(
            self
        ).__module__.startswith("stn.")
        if not (on_cpu and can_prepare_ahead and count > 1 and self.prepares_batches):
            yield from batches
        while prepared := [
            self.data.prepare(b, "cpu", True) for b in itertools.islice(batches, count)
        ]:
            yield from prepared

    def _fixed_loader(self, split: str) -> _Loader:
        plans = self.data.fixed_plans(split, **self._rank_and_world_size())
        return _Loader(len(plans), lambda: self._read(split, plans))

    def val_dataloader(self) -> _Loader:
        """Return a loader of the validation split, whose batches are the same every time."""
        return self._fixed_loader("val")

    def test_dataloader(self) -> _Loader:
        """Return a loader of the test split, whose batches are the same every time."""
        return self._fixed_loader(self.data.test_split)

    def transfer_batch_to_device(
        self, batch: Batch | Prepared, device: torch.device, dataloader_idx: int
    ) -> Prepared | Batch:
        """Move a batch to the device, and apply the augmentation and the distortion there.

        A `Prepared` batch has already been through these steps, so it is returned unchanged. A
        training batch is also returned unchanged if a CUDA graph will do these steps later.
        """
        if isinstance(batch, Prepared):
            return batch
        training = self.trainer is not None and self.trainer.training
        if training and not self.prepares_batches:
            return batch
        return self.data.prepare(batch, device, training)
