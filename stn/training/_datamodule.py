"""The LightningDataModule: a source, its splits, and distortions made on the training device."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from stn.data import distortions
from stn.data._batches import (
    Batch,
    Plan,
    batches_per_epoch,
    evaluation_plans,
    read_batches,
    training_plans,
)
from stn.data._errors import InputError, first_line, some
from stn.data._preprocessing import to_unit
from stn.data._sources import open_source, source_keys
from stn.data._splits import make_splits
from stn.training._schema import DATA, SOURCE, check_section

# Validation and test samples are distorted this many at a time. Changing it changes those sets.
_BLOCK = 128


class Prepared(NamedTuple):
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    seed: int


@dataclass
class _Loader:
    length: int
    batches: Callable[[], Iterator[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        # Lightning makes iterators ahead of time, so find the position only at the first batch.
        yield from self.batches()


class DataModule(LightningDataModule):
    """The data that a config's `data` section describes. Creating one reads and checks it.

    Args:
        config: That section.
        seed: For the order and the distortions of training batches.
        trained_on: The `data` entry of a checkpoint, to evaluate its model: classes are then
            numbered as they were in training.
        split: What the test loader holds: "train", "val", "test" or "all". The default is "test",
            or "all" for data that is new to the checkpoint and has no test split.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        seed: int = 0,
        trained_on: Mapping[str, Any] | None = None,
        split: str | None = None,
    ) -> None:
        super().__init__()
        check_section(config, DATA, "data.", source_keys(config.get("name")), SOURCE)
        self.config, self.seed = config, seed
        self.distortion = _distortion("data.distortion", config["distortion"])
        self.augment = _distortion("data.augment", config["augment"])
        self.collection = collection = open_source(config)
        self.fingerprint = collection.fingerprint()
        is_new = trained_on is not None and trained_on["fingerprint"] != self.fingerprint
        self.test_split = split or ("all" if is_new and "test" not in collection.splits else "test")
        self.splits = {"all": torch.arange(len(collection.labels))} | collection.splits
        if (
            trained_on is None
            or self.test_split not in self.splits.keys() - {"train"}
            or not is_new
        ):
            self.splits |= make_splits(
                collection,
                val_size=config["val_size"],
                test_size=config["test_size"],
                seed=config["split_seed"],
                limit=config["limit"],
            )
        if trained_on is not None:
            self._renumber(trained_on["class_names"])
        self.input_shape, self.class_names = self._outputs()
        self.batches_done = 0  # over all epochs; it alone decides which batch comes next

    def _renumber(self, class_names: Sequence[str]) -> None:
        collection = self.collection
        if not class_names:
            return
        if not collection.class_names:
            raise InputError(f"{collection.description} has no labels; use stn predict for it")
        index = {name.casefold(): i for i, name in enumerate(class_names)}
        index |= {name: i for i, name in enumerate(class_names)}
        numbers = [index.get(name, index.get(name.casefold())) for name in collection.class_names]
        if new := [
            name for name, i in zip(collection.class_names, numbers, strict=True) if i is None
        ]:
            raise InputError(f"the model knows the classes {some(class_names)}, not {some(new)}")
        collection.labels = torch.tensor(numbers)[collection.labels]
        collection.class_names = list(class_names)

    def _outputs(self) -> tuple[list[int], list[str]]:
        source, names = self.collection.preprocessing, self.collection.class_names
        assert source.channels is not None and source.image_size is not None
        given = (source.channels, source.image_size, len(names))
        if self.augment is not None and (
            tuple(_output("data.augment", self.augment, *given)) != given
            or self.augment.sources > 1
        ):
            raise InputError(
                "data.augment must keep the channels, size and labels of samples; "
                "use data.distortion for one that changes them"
            )
        if self.distortion is None:
            return [source.channels, *source.image_size], names
        channels, size, classes = _output("data.distortion", self.distortion, *given)
        return [channels, *size], names if classes == len(names) else list(map(str, range(classes)))

    def check_suits(self, input_shape: Sequence[int], task: str) -> None:
        """Raise unless a model with this input and task can use the data."""
        if self.input_shape != list(input_shape):
            raise InputError(
                f"the model takes samples of shape {list(input_shape)}, but the data gives "
                f"{self.input_shape}; see data.distortion"
            )
        # Undistorted samples may be pairs to register, but they have one label at most.
        plain = "registration" if task == "registration" else "classification"
        made_for = plain if self.distortion is None else self.distortion.task
        if task != made_for:
            raise InputError(
                f"the model's task is {task}, but the data is made for {made_for}; "
                "see data.distortion"
            )

    def _place(self) -> dict[str, int]:
        if self.trainer is None:
            return {"rank": 0, "world_size": 1}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    @property
    def _sources(self) -> int:
        return 1 if self.distortion is None else self.distortion.sources

    def epoch_length(self, world_size: int, limit: float = 1.0) -> int:
        """Batches per epoch, with `limit` read like Lightning's `limit_train_batches`."""
        count = batches_per_epoch(len(self.splits["train"]), self.config["batch_size"], world_size)
        return min(count, limit) if isinstance(limit, int) else math.floor(count * limit)

    def train_dataloader(self) -> _Loader:
        place = self._place()
        limit = 1.0 if self.trainer is None else self.trainer.limit_train_batches
        length = self.epoch_length(place["world_size"], limit)

        def batches() -> Iterator[Batch]:
            epoch, done = divmod(self.batches_done, length)
            plans = training_plans(
                self.splits["train"],
                batch_size=self.config["batch_size"],
                sources=self._sources,
                seed=self.seed,
                epoch=epoch,
                **place,
            )
            for batch in read_batches(
                self.collection, plans[done:length], self.config["num_workers"]
            ):
                self.batches_done += 1
                yield batch

        return _Loader(self.epoch_length(place["world_size"]), batches)

    def _fixed_plans(self, split: str, **place: int) -> list[Plan]:
        block = self.config["eval_batch_size"] if self.distortion is None else _BLOCK
        return evaluation_plans(
            self.splits[split], split=split, block=block, sources=self._sources, **place
        )

    def _fixed_loader(self, split: str) -> _Loader:
        plans = self._fixed_plans(split, **self._place())
        workers = self.config["num_workers"]
        return _Loader(len(plans), lambda: read_batches(self.collection, plans, workers))

    def val_dataloader(self) -> _Loader:
        return self._fixed_loader("val")

    def test_dataloader(self) -> _Loader:
        return self._fixed_loader(self.test_split)

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Prepared:
        return self.prepare(batch, device, self.trainer is not None and self.trainer.training)

    def prepare(self, batch: Batch, device: torch.device | str, training: bool) -> Prepared:
        """Move a batch as bytes, then make inputs and targets of it on the device."""
        inputs, targets = to_unit(batch.images.to(device)), batch.labels.to(device)
        for change in (self.augment if training else None, self.distortion):
            if change is not None and len(targets):
                # On the CPU, so that every kind of device sees the same samples.
                generator = torch.Generator().manual_seed(batch.seed + (change is self.augment))
                inputs, targets = change(inputs, targets, generator)
        return Prepared(inputs, targets, batch.indices, batch.seed)

    def preview(self, count: int, split: str = "val") -> tuple[Tensor, Tensor]:
        """Up to `count` fixed inputs and their targets, on the CPU."""
        plan = self._fixed_plans(split)[0]
        if self.distortion is None:
            plan = Plan(plan.indices[:count], plan.seed)
        prepared = self.prepare(next(read_batches(self.collection, [plan])), "cpu", False)
        return prepared.inputs[:count], prepared.targets[:count]


def _distortion(key: str, setting: str | Mapping[str, Any] | None) -> Any:
    options = dict(setting) if isinstance(setting, Mapping) else {"name": setting}
    name = options.pop("name", None)
    if name in (None, "none"):
        if options and name is None:
            raise InputError(f"{key} has the options {some(list(options))}; set {key}.name too")
        return None
    try:
        return distortions.create(name, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: {first_line(error)}") from error


def _output(key: str, distortion: Any, channels: int, size: tuple[int, ...], classes: int) -> Any:
    try:
        return distortion.output(channels, size, classes)
    except ValueError as error:
        raise InputError(f"{key}: {first_line(error)}") from error
