"""The LightningDataModule, which makes loaders."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from stn._checkpoints.format import to_builtins
from stn.data.augmentation import make_distortion
from stn.data.batches import Plan, balanced, batches_per_epoch, training_plans
from stn.data.loading import Batch, BatchLoader
from stn.data.preprocessing import batch_bytes
from stn.data.spec import DataSpec
from stn.tasks import Task, _declared_by, create
from stn.training._loop.task_data import Prepared, TaskData

_BURST_BYTES = 2**24
_POWERS: dict[str | None, float] = {"sqrt": 0.5, "equal": 0.0}
_OF_THE_DATA = frozenset(
    {"task", "collection", "targets", "splits", "input_shape", "distortion", "augment"}
    | {"fixed_plans", "preview", "prepare", "seeds", "distort"}
)


@dataclass
class _Loader:
    length: int
    batches: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        # Lightning makes iterators ahead of time, so find the position only at the first batch.
        yield from self.batches()


class DataModule(LightningDataModule):
    """Loaders for the data that a config's `data` section describes.

    Args:
        config: That section.
        seed: For the order and the distortions of training batches.
        task: What reads the targets. Without it the data is read at its first use: for the
            `Learner`'s task, or else for the one that the distortion is made for.
    """

    def __init__(
        self, config: Mapping[str, Any] | TaskData, *, seed: int = 0, task: Task | None = None
    ) -> None:
        super().__init__()
        self.seed, self.given_task = seed, task
        self.batches_done = 0  # over all epochs; it alone decides which batch comes next
        self.prepares_batches = True  # or else a CUDA graph does, for those of training
        self._loaders: dict[str, BatchLoader] = {}
        if isinstance(config, TaskData):
            self.settings, self.data, self.given_task = config.spec, config, config.task
        else:
            self.settings = DataSpec.parse(to_builtins(config), "data.")
            if task is not None:
                self.read_for(task)

    @cached_property
    def data(self) -> TaskData:
        distortion = make_distortion("data.distortion", self.settings.distortion)
        return TaskData.for_training(self.settings, create(_declared_by(distortion)))

    def read_for(self, task: Task) -> None:
        if "data" not in vars(self) or self.data.task is not task:
            self.data = TaskData.for_training(self.settings, task)
            self.teardown()

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_DATA:
            return getattr(self.data, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _place(self) -> dict[str, Any]:
        if self.trainer is None:
            return {"rank": 0, "world_size": 1}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    def _read(self, split: str, plans: Sequence[Plan]) -> Iterator[Batch]:
        if split not in self._loaders:
            self._loaders[split] = self.data.loader(self.settings.num_workers)
        return self._loaders[split].batches(plans)

    def teardown(self, stage: str = "") -> None:
        while self._loaders:
            self._loaders.popitem()[1].close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def epoch_length(self, world_size: int, limit: float = 1.0) -> int:
        """Batches per epoch, with `limit` read like Lightning's `limit_train_batches`."""
        count = batches_per_epoch(len(self.splits["train"]), self.settings.batch_size, world_size)
        return min(count, limit) if isinstance(limit, int) else math.floor(count * limit)

    def train_dataloader(self) -> _Loader:
        place = self._place()
        limit = 1.0 if self.trainer is None else self.trainer.limit_train_batches
        length = self.epoch_length(place["world_size"], limit)

        def batches() -> Iterator[Batch | Prepared]:
            epoch, done = divmod(self.batches_done, length)
            plans = training_plans(
                self._drawn(epoch),
                batch_size=self.settings.batch_size,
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
        train, power = self.splits["train"], _POWERS.get(self.settings.balance)
        if power is None:
            return train
        return balanced(train, self.data.strata, power, self.seed, epoch)

    def _ahead(self, batches: Iterator[Batch]) -> Iterator[Batch | Prepared]:
        """On a CPU, small batches are prepared in bursts, as a step evicts that code."""
        count = _BURST_BYTES // batch_bytes(self.settings.batch_size, self.input_shape)
        on_cpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        held = self.data.collection.images is not None and type(self) is DataModule
        if not (on_cpu and held and count > 1 and self.prepares_batches):
            yield from batches
        while burst := [self.prepare(b, "cpu", True) for b in itertools.islice(batches, count)]:
            yield from burst

    def _fixed_loader(self, split: str) -> _Loader:
        plans = self.fixed_plans(split, **self._place())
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
        return self.prepare(batch, device, training)
