"""The LightningDataModule: a source, its splits, and distortions made on the training device."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.memory import require_memory
from stn._checkpoints.format import Checkpoint, to_builtins
from stn._checkpoints.header import make_header, reading_of
from stn._checkpoints.models import Description
from stn.data._augmentation import Augmentation, make_distortion
from stn.data._batches import Plan, balanced, batches_per_epoch, evaluation_plans, training_plans
from stn.data._formats import open_source, source_keys
from stn.data._preprocessing import Reading, batch_bytes, to_unit
from stn.data._reader import Batch, Reader
from stn.data._record import Record, write_record
from stn.data._samples import Samples
from stn.data._seeding import seeded
from stn.data._splits import make_splits
from stn.data.distortions import Distortion, Layout
from stn.data.distortions._pixels import InPlace
from stn.tasks import Task, create
from stn.training._config.schema import Choice, Data, Loss, Source
from stn.training._config.values import check_keys
from stn.training._loop.task_choice import make_task

# Validation and test samples are distorted this many at a time. Changing it changes those sets.
_BLOCK = 128
_BURST_BYTES = 2**24
_POWERS: dict[str | None, float] = {"sqrt": 0.5, "equal": 0.0}


class Prepared(NamedTuple):
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    seed: int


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
    """The data that a config's `data` section describes. Creating one reads and checks it.

    Args:
        config: That section.
        seed: For the order and the distortions of training batches.
        trained_on: The `data` entry of a checkpoint, to evaluate its model: classes are then
            numbered as they were in training.
        split: What the test loader holds: "train", "val", "test" or "all". The default is "test",
            or "all" for data that is new to the checkpoint and has no test split.
        task: What reads the targets; by default the one that the distortion is made for.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        seed: int = 0,
        trained_on: Mapping[str, Any] | None = None,
        split: str | None = None,
        task: Task | None = None,
        _resumed: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.config, self.seed = config, seed
        self._trained_on, self._split, self.task_is_chosen = trained_on, split, task is not None
        self.settings = settings = Data.parse(to_builtins(config), "data.")
        check_keys(settings.others, [*Data.model_fields, *source_keys(settings.name)], "data.")
        source = Source.parse(settings.others, "data.")
        self.distortion = make_distortion("data.distortion", settings.distortion)
        # Not for evaluation, which must import nothing that a checkpoint names.
        augment = Augmentation(settings.augment if trained_on is None else None)
        self.augment = augment if augment.steps else None
        earlier = trained_on or _resumed
        self._reading = Reading.FRESH if earlier is None else reading_of(earlier)
        task = task or make_task(Choice(), Loss(), self.distortion)
        with seeded(0):  # so a data set with random transforms is the same set each time
            keys = dict(settings) | dict(source)
            self.collection = open_source(keys, self._reading, task.all_columns)
        self.batches_done = 0  # over all epochs; it alone decides which batch comes next
        self.leaves_raw = False  # whether training batches are left for a CUDA graph to prepare
        self._readers: dict[str, Reader] = {}
        self.use_task(task)

    def use_task(self, task: Task) -> None:
        """Read the targets with this task, and split the samples."""
        collection, trained_on, settings = self.collection, self._trained_on, self.settings
        self.task, self._readers = task, {}
        if trained_on is not None:
            task.source_classes = trained_on["class_names"]
        with seeded(0):
            self.targets = _targets(task, collection.parts or [collection.samples])
        self.fingerprint = collection.fingerprint(self.targets, task.source_classes)
        self.splits = {"all": torch.arange(len(self.targets))} | collection.splits
        self.test_split = self._split or "test"
        self.is_new = trained_on is not None and not self.is_like(trained_on)
        if trained_on is None or not self.is_new:
            self._cut_splits()
        if trained_on is not None:
            stored, traces = trained_on.get("splits"), collection.traces
            self._choose_for_evaluation(
                Record(stored, traces.digests) if stored and traces else None
            )
        if trained_on is None:
            task.fit(self.targets, self.splits["train"])
            if settings.balance in _POWERS and len(task.strata(self.targets).unique()) < 2:
                raise InputError("data.balance needs classes, and this task has none")
        self.input_shape = self._input_shape()

    def is_like(self, trained_on: Mapping[str, Any]) -> bool:
        """Whether these are the samples of a checkpoint's `data` entry, as far as it can tell."""
        content = trained_on.get("content")
        same_pixels = content is None or content == self.collection.content()
        return same_pixels and trained_on["fingerprint"] == self.fingerprint

    def _cut_splits(self) -> None:
        settings, strata = self.settings, self.task.strata(self.targets)
        self.splits |= make_splits(
            self.collection,
            strata,
            val_size=settings.val_size,
            test_size=settings.test_size,
            seed=settings.split_seed,
            limit=settings.limit,
        )

    def _choose_for_evaluation(self, record: Record | None) -> None:
        split, given = self.test_split, self.collection.splits
        if record and record.is_of_this_data and split != "all":
            # Also other groups, or another data.split_seed, would cut other splits.
            if self.is_new or not record.holds(split, self.splits[split]):
                self.splits[split] = record.split(split, given.get(split))
            return
        if self.is_new:
            self.test_split = split = self._split or ("test" if "test" in given else "all")
            if split not in self.splits.keys() - {"train"}:
                self._cut_splits()
        if record and split != "train":
            self.splits[split] = record.unseen(self.splits[split], keep=self._split == "all")

    @property
    def class_names(self) -> list[str]:
        return list(self.task.class_names)

    def _input_shape(self) -> list[int]:
        fitted = self.collection.preprocessing
        assert fitted.channels is not None and fitted.image_size is not None
        given = Layout(fitted.channels, fitted.image_size, len(self.task.source_classes))
        for key, step in self.augment.steps.items() if self.augment else ():
            if _output(key, step, given) != given or step.sources > 1:
                raise InputError(
                    f"{key} must keep the channels, size and labels of samples; "
                    "use data.distortion for one that changes them"
                )
            if not isinstance(step, InPlace):
                self.task.accept("data.augment", step, given)
        channels, size, _ = _output("data.distortion", self.distortion, given)
        self.task.accept("data.distortion", self.distortion, given)
        batch = min(self.settings.batch_size, len(self.targets))
        require_memory(
            batch_bytes(batch, [channels, *size]),
            f"a batch of {batch} samples of shape {[channels, *size]}",
            "lower data.batch_size, data.image_size or the size of data.distortion",
        )
        return [channels, *size]

    def check_suits(self, input_shape: Sequence[int], task: str | None = None) -> None:
        """Raise unless a model with this input, and of this task, can use the data."""
        if self.input_shape != list(input_shape):
            raise InputError(
                f"the model takes samples of shape {list(input_shape)}, but the data gives "
                f"{self.input_shape}; see data.distortion"
            )
        if task is not None:
            source = self.collection.preprocessing
            layout = Layout(source.channels or 1, source.image_size or (), len(self.class_names))
            create(task).accept("data.distortion", self.distortion, layout)

    def header(self, model: Description, config: Mapping[str, Any]) -> Checkpoint:
        """For the checkpoints of a model that is trained on this data."""
        source = self.collection.preprocessing
        header = make_header(model, self.task, self.input_shape, source, self.fingerprint, config)
        reading, traces = self._reading, self.collection.traces
        if reading is Reading.FRESH:
            of_pictures = self.collection.samples.origin in ("folder", "table")
            reading = Reading.RANGED if of_pictures else Reading.PLAIN
        header["data"]["reading"] = reading.value
        if traces is not None:
            record = write_record(traces.digests, self.splits)
            header["data"] |= {"content": self.collection.content(), "splits": record}
        return header

    def _place(self) -> dict[str, int]:
        if self.trainer is None:
            return {"rank": 0, "world_size": 1}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    @property
    def _sources(self) -> int:
        return 1 if self.distortion is None else self.distortion.sources

    def _read(self, split: str, plans: Sequence[Plan]) -> Iterator[Batch]:
        if split not in self._readers:
            workers = self.settings.num_workers
            self._readers[split] = Reader(
                self.collection, self.targets, self.task.read_all, workers
            )
        return self._readers[split].batches(plans)

    def teardown(self, stage: str = "") -> None:
        while self._readers:
            self._readers.popitem()[1].close()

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
                sources=self._sources,
                seed=self.seed,
                epoch=epoch,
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
        return balanced(train, self.task.strata(self.targets), power, self.seed, epoch)

    def _ahead(self, batches: Iterator[Batch]) -> Iterator[Batch | Prepared]:
        """On a CPU, small batches are prepared in bursts, as a step evicts that code."""
        count = _BURST_BYTES // batch_bytes(self.settings.batch_size, self.input_shape)
        on_cpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        held = isinstance(self.collection.images, Tensor) and type(self) is DataModule
        if not (on_cpu and held and count > 1) or self.leaves_raw:
            yield from batches
        while burst := [self.prepare(b, "cpu", True) for b in itertools.islice(batches, count)]:
            yield from burst

    def fixed_plans(self, split: str, **place: int) -> list[Plan]:
        block = self.settings.eval_batch_size if self.distortion is None else _BLOCK
        return evaluation_plans(
            self.splits[split], split=split, block=block, sources=self._sources, **place
        )

    def _fixed_loader(self, split: str) -> _Loader:
        plans = self.fixed_plans(split, **self._place())
        return _Loader(len(plans), lambda: self._read(split, plans))

    def val_dataloader(self) -> _Loader:
        return self._fixed_loader("val")

    def test_dataloader(self) -> _Loader:
        return self._fixed_loader(self.test_split)

    def transfer_batch_to_device(
        self, batch: Batch | Prepared, device: torch.device, dataloader_idx: int
    ) -> Prepared | Batch:
        if isinstance(batch, Prepared):
            return batch
        training = self.trainer is not None and self.trainer.training
        return batch if training and self.leaves_raw else self.prepare(batch, device, training)

    def prepare(self, batch: Batch, device: torch.device | str, training: bool) -> Prepared:
        """Move a batch as bytes, then make inputs and targets of it on the device."""
        if not len(batch.labels):
            return Prepared(*batch)
        # On the CPU, so that every kind of device sees the same samples.
        generators = [torch.Generator().manual_seed(s) for s in self.seeds(batch, training)]
        targets = self.task.encode(batch.labels).to(device)
        pair = self.distort(batch.images.to(device), targets, generators)
        return Prepared(*pair, batch.indices, batch.seed)

    def seeds(self, batch: Batch, training: bool) -> list[int]:
        """For the generators of `distort`."""
        return [batch.seed, batch.seed + 1] if training else [batch.seed]

    def distort(
        self, images: Tensor, targets: Tensor, generators: Sequence[torch.Generator]
    ) -> tuple[Tensor, Tensor]:
        """The first generator is the distortion's. A second one asks for augmentation too."""
        inputs = to_unit(images)
        pairs = zip((self.distortion, self.augment), generators, strict=False)
        for change, generator in reversed(list(pairs)):
            if change is not None:
                inputs, targets = change(inputs, targets, generator, self.task.follow)
        return inputs, targets

    def preview(self, count: int, split: str = "val") -> tuple[Tensor, Tensor]:
        """Up to `count` fixed inputs and their targets, on the CPU."""
        plan = self.fixed_plans(split)[0]
        if self.distortion is None:
            plan = Plan(plan.indices[:count], plan.seed)
        prepared = self.prepare(next(self._read(split, [plan])), "cpu", False)
        return prepared.inputs[:count], prepared.targets[:count]

    def augmented(self, count: int) -> Tensor:
        """Up to `count` fixed training inputs, as augmentation leaves them, on the CPU."""
        plan = self.fixed_plans("train")[0]
        batch = next(self._read("fit", [Plan(plan.indices[:count], plan.seed)]))
        return self.prepare(batch, "cpu", True).inputs

    def statistics(self) -> dict[str, list[float]]:
        """The mean and deviation of each channel, over some thousand training inputs."""
        moments, count = torch.zeros(2, self.input_shape[0], dtype=torch.float64), 0
        for plan in self.fixed_plans("train"):
            inputs = self.prepare(next(self._read("fit", [plan])), "cpu", False).inputs.flatten(2)
            moments += torch.stack([inputs.mean(2), inputs.square().mean(2)]).sum(1)
            if (count := count + len(inputs)) >= 2000:
                break
        mean, square = moments / count
        std = (square - mean**2).clamp(min=1e-4).sqrt()
        return {"mean": mean.round(decimals=4).tolist(), "std": std.round(decimals=4).tolist()}


def _targets(task: Task, parts: Sequence[Samples]) -> Tensor:
    """The first part decides what the classes or columns are."""
    first, *others = task.align([task.read_all(part) for part in parts])
    for targets, part in zip(others, parts[1:], strict=True):
        if targets.shape[1:] != first.shape[1:]:
            shapes = list(targets.shape[1:]), list(first.shape[1:])
            raise InputError(f"the targets of {part.source} are {shapes[0]}, not {shapes[1]}")
    return torch.cat([first, *others]) if others else first


def _output(key: str, distortion: Distortion | None, source: Layout) -> Layout:
    try:
        return source if distortion is None else distortion.output(*source)
    except ValueError as error:
        raise InputError(f"{key}: {first_line(error)}") from error
