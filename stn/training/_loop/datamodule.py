"""The LightningDataModule, which makes loaders."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from stn.data.batches import Plan, balanced, batches_per_epoch, training_plans
from stn.data.loading import Batch, BatchLoader
from stn.data.preprocessing import batch_bytes
from stn.training._loop.task_data import Prepared, TaskData

_BURST_BYTES = 2**24
_POWERS: dict[str | None, float] = {"sqrt": 0.5, "equal": 0.0}


@dataclass
class _Loader:
    length: int
    batches: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        # Lightning makes iterators ahead of time, so find the position only at the first batch.
        yield from self.batches()


class Loaders(LightningDataModule):
    """Loaders for data that has been read. `seed` is for the order and distortions of batches."""

    data: TaskData

    def __init__(self, data: TaskData | None, *, seed: int = 0) -> None:
        """A subclass that reads the data later passes None."""
        super().__init__()
        if data is not None:
            self.data = data
        self.seed = seed
        self.batches_done = 0  # over all epochs; it alone decides which batch comes next
        self.prepares_batches = True  # or else a CUDA graph does, for those of training
        self._loaders: dict[str, BatchLoader] = {}

    def setup(self, stage: str) -> None:
        if self.trainer is not None and self.trainer.world_size > 1:
            # Only the first process makes the trials that may have chosen the augmentation.
            augment = self.trainer.strategy.broadcast(self.data.spec.augment)
            self.data = self.data.with_augmentation(augment)

    def _place(self) -> dict[str, Any]:
        if self.trainer is None:
            return {"rank": 0, "world_size": 1}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    def _read(self, split: str, plans: Sequence[Plan]) -> Iterator[Batch]:
        if split not in self._loaders:
            self._loaders[split] = self.data.loader(self.data.spec.num_workers)
        return self._loaders[split].batches(plans)

    def teardown(self, stage: str = "") -> None:
        while self._loaders:
            self._loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def epoch_length(self, world_size: int, limit: float = 1.0) -> int:
        """Batches per epoch, with `limit` read like Lightning's `limit_train_batches`."""
        count = batches_per_epoch(
            len(self.data.splits["train"]), self.data.spec.batch_size, world_size
        )
        return min(count, limit) if isinstance(limit, int) else math.floor(count * limit)

    def train_dataloader(self) -> _Loader:
        place = self._place()
        limit = 1.0 if self.trainer is None else self.trainer.limit_train_batches
        length = self.epoch_length(place["world_size"], limit)

        def batches() -> Iterator[Batch | Prepared]:
            epoch, done = divmod(self.batches_done, length)
            plans = training_plans(
                self._drawn(epoch),
                batch_size=self.data.spec.batch_size,
                seed=self.seed,
                epoch=epoch,
                **self.data.sources,
                **place,
            )
            for batch in self._ahead(self._read("fit", plans[done:length])):
                self.batches_done += 1
                yield batch

        return _Loader(self.epoch_length(place["world_size"]), batches)

    def _drawn(self, epoch: int) -> Tensor:
        train, power = self.data.splits["train"], _POWERS.get(self.data.spec.balance)
        if power is None:
            return train
        return balanced(train, self.data.strata, power, self.seed, epoch)

    def _ahead(self, batches: Iterator[Batch]) -> Iterator[Batch | Prepared]:
        """On a CPU, small batches are prepared in bursts, as a step evicts that code."""
        count = _BURST_BYTES // batch_bytes(self.data.spec.batch_size, self.data.input_shape)
        on_cpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        # A user's subclass may change the hooks that batches would otherwise pass through.
        held = self.data.collection.images is not None and type(self).__module__.startswith("stn.")
        if not (on_cpu and held and count > 1 and self.prepares_batches):
            yield from batches
        while burst := [
            self.data.prepare(b, "cpu", True) for b in itertools.islice(batches, count)
        ]:
            yield from burst

    def _fixed_loader(self, split: str) -> _Loader:
        plans = self.data.fixed_plans(split, **self._place())
        return _Loader(len(plans), lambda: self._read(split, plans))

    def val_dataloader(self) -> _Loader:
        return self._fixed_loader("val")

    def test_dataloader(self) -> _Loader:
        return self._fixed_loader(self.data.test_split)

    def transfer_batch_to_device(
        self, batch: Batch | Prepared, device: torch.device, dataloader_idx: int
    ) -> Prepared | Batch:
        if isinstance(batch, Prepared):
            return batch
        training = self.trainer is not None and self.trainer.training
        if training and not self.prepares_batches:
            return batch
        return self.data.prepare(batch, device, training)
