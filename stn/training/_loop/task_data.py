"""Reads and splits the samples and targets for a task, and converts batches to model inputs."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.memory import require_memory
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.header import make_header, with_saved_range
from stn._checkpoints.migration import migrate_split_record
from stn._checkpoints.models import Description
from stn.data.augmentation import Augmentation, make_distortion
from stn.data.batches import BatchPlan, evaluation_plans
from stn.data.collect import CollectOptions, collect
from stn.data.collection import SampleCollection
from stn.data.distortions._base import Distortion, SampleForm
from stn.data.distortions._pixels import PixelAugmentation
from stn.data.loading import Batch, BatchLoader
from stn.data.preprocessing import batch_bytes, to_unit
from stn.data.seeding import seeded
from stn.data.sources import ListedSamples, list_samples
from stn.data.spec import DataSpec, Request
from stn.data.splits import Splitter, Stored
from stn.tasks import Task

# If the data has a distortion, this is the batch size for validation and testing. Each batch has
# its own random seed, so changing this size changes the distorted validation and test samples.
_DISTORTION_BLOCK = 128
_FOLDS = 4


class Prepared(NamedTuple):
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    seed: int


def list_task_samples(spec: DataSpec, task: Task, needs_groups: bool = True) -> ListedSamples:
    """List the samples and the label columns that `task` needs, without decoding any image."""
    request = Request(spec, spec.preprocessing, task.label_headings, task.all_columns, needs_groups)
    return list_samples(request)


class TaskData:
    """The samples and the targets of a data set, as read for one task.

    The constructor only reads the data. `for_training` and `for_scoring` also split it.

    Args:
        spec: The `data` section of the settings.
        task: The task, which converts labels to targets.
        stored: The `data` entry of a checkpoint. If given, the data is read in the same way as when
            that checkpoint was trained.
        listing: The result of `list_task_samples`, if the caller already has it.
    """

    splits: dict[str, Tensor]
    test_split = "test"

    def __init__(
        self,
        spec: DataSpec,
        task: Task,
        stored: Stored | None = None,
        listing: ListedSamples | None = None,
    ) -> None:
        self.spec, self.task = spec, task
        self.distortion = make_distortion("data.distortion", spec.distortion)
        self.augment = Augmentation(spec.augment)
        target, is_new = spec.preprocessing, stored is None
        if stored is not None:
            target, task.source_classes = with_saved_range(stored, target), stored["class_names"]
        scan_options = CollectOptions(
            spec.cache_mb, spec.batch_size, bool(spec.skip_unreadable), is_training=is_new
        )
        # Fix the seed, so that a data set with random transforms gives the same samples every time.
        with seeded(0):
            self.collection = collect(
                *(listing or list_task_samples(spec, task, is_new)), target, scan_options
            )
            self.targets = _targets(task, self.collection)
        self.distortion = self.distortion or task.default_distortion(self.collection.preprocessing)
        self.input_shape = self._input_shape()
        self.strata = task.strata(self.targets)
        fingerprint = self.collection.fingerprint(self.targets, task.source_classes)
        self._splitter = Splitter(self.collection, self.strata, fingerprint, self.spec)
        self._split_entry: Stored = {}

    @classmethod
    def for_training(
        cls,
        spec: DataSpec,
        task: Task,
        init: Stored | None = None,
        resumed: Stored | None = None,
        listing: ListedSamples | None = None,
    ) -> "TaskData":
        data = cls(spec, task, resumed, listing)
        if resumed:
            data.splits, data._split_entry = data._splitter.for_resuming(
                data._migrate_record(resumed)
            )
        else:
            data.splits, data._split_entry = data._splitter.for_training(
                init and data._migrate_record(init)
            )
        task.fit(data.targets, data.splits["train"])
        if (classes := data._output_form.classes) != len(task.source_classes):
            task.name_outputs(classes)  # the distortion creates new labels, such as sums of digits
        if spec.balance not in (None, "none") and len(data.strata.unique()) < 2:
            raise InputError(
                f"data.balance={spec.balance} needs classes, and this task has none; remove the "
                "setting data.balance"
            )
        return data

    @classmethod
    def for_scoring(
        cls, spec: DataSpec, task: Task, stored: Stored, split: str | None, same_root: bool = False
    ) -> "TaskData":
        # Turn off `data.augment`, because evaluation needs no augmentation. The setting comes from
        # the checkpoint, so applying it could import an untrusted class.
        data = cls(spec.model_copy(update={"augment": None}), task, stored)
        data.test_split, data.splits = data._splitter.for_scoring(
            data._migrate_record(stored), split, same_root
        )
        return data

    def _migrate_record(self, stored: Stored) -> Stored:
        return migrate_split_record(dict(stored), self.collection, self._splitter)

    def with_augmentation(self, augment: Any) -> "TaskData":
        """Return a copy with another `data.augment`. The copy shares the samples and the splits."""
        data = copy.copy(self)
        data.spec = self.spec.model_copy(update={"augment": augment})
        data.augment = Augmentation(augment)
        data.input_shape = data._input_shape()
        return data

    def folds(self, indices: Tensor) -> Tensor:
        """Return the cross-validation fold number of each sample in `indices`."""
        return self._splitter.folds(indices, _FOLDS)

    def batches_of(self, indices: Tensor, workers: int = 0) -> Iterator[Prepared]:
        """Yield batches of the samples in `indices`, on the CPU and without augmentation.

        The samples keep their order, unless the data has a distortion. `workers` is the number of
        processes that decode the images, if the images are not held in memory.
        """
        plans = [BatchPlan(block[:, None], 0) for block in indices.split(32)]
        # A distortion may combine several images into one sample. So if there is a distortion, let
        # `evaluation_plans` choose which images make up each sample.
        if self.distortion is not None:
            plans = evaluation_plans(indices, split="train", block=32, **self.sources)
        return self._fixed_batches(plans, augmented=False, workers=workers)

    def _input_shape(self) -> list[int]:
        fitted = self.collection.preprocessing
        assert fitted.channels is not None and fitted.image_size is not None
        given = SampleForm(fitted.channels, fitted.image_size, len(self.task.source_classes))
        for key, step in self.augment.steps.items():
            if _form_after(key, step, given) != given or step.sources > 1:
                raise InputError(
                    f"{key} must keep the channels, size and labels of samples; "
                    "move a transform that changes them to data.distortion"
                )
            if not isinstance(step, PixelAugmentation):
                self.task.check_distortion("data.augment", step)
        self._output_form = _form_after("data.distortion", self.distortion, given)
        self.task.check_distortion("data.distortion", self.distortion)
        shape = [self._output_form.channels, *self._output_form.size]
        batch = min(self.spec.batch_size, len(self.targets))
        require_memory(
            batch_bytes(batch, shape),
            f"a batch of {batch} samples of shape {shape}",
            "lower data.batch_size, data.image_size or the size of data.distortion",
        )
        return shape

    def header(self, model: Description, config: Mapping[str, Any]) -> Checkpoint:
        """Return the checkpoint metadata for a model that is trained on this data."""
        source = self.collection.preprocessing
        return make_header(model, self.task, self.input_shape, source, self._split_entry, config)

    @property
    def sources(self) -> dict[str, Any]:
        """A dict that describes which images the distortion needs for one sample.

        "sources" is the number of images. "distinct" says whether they must all be different.
        """
        if self.distortion is None:
            return {"sources": 1}
        return {"sources": self.distortion.sources, "distinct": self.distortion.distinct}

    def fixed_plans(self, split: str, **process: Any) -> list[BatchPlan]:
        block = self.spec.eval_batch_size if self.distortion is None else _DISTORTION_BLOCK
        indices = self.splits[split]
        return evaluation_plans(indices, split=split, block=block, **self.sources, **process)

    def loader(self, workers: int = 0) -> BatchLoader:
        return BatchLoader(self.collection, self.targets, self.task.read_all, workers)

    def prepare(self, batch: Batch, device: torch.device | str, training: bool) -> Prepared:
        """Move a raw batch to `device`, and convert it to model inputs and targets there."""
        if not len(batch.labels):
            return Prepared(*batch)
        # Draw the random numbers on the CPU, so that every type of device gets the same samples.
        generators = [torch.Generator().manual_seed(s) for s in self.seeds(batch, training)]
        targets = self.task.encode(batch.labels).to(device)
        pair = self.distort(batch.images.to(device), targets, generators)
        return Prepared(*pair, batch.indices, batch.seed)

    def seeds(self, batch: Batch, training: bool) -> list[int]:
        """Return the random seeds for one batch.

        The first seed is for `data.distortion`. If `training` is true, the list has a second seed,
        which is for `data.augment`.
        """
        return [batch.seed, batch.seed + 1] if training else [batch.seed]

    def distort(
        self, images: Tensor, targets: Tensor, generators: Sequence[torch.Generator]
    ) -> tuple[Tensor, Tensor]:
        """Scale the images to [0, 1], augment and distort them, and return inputs and targets.

        `generators[0]` is used for the distortion. The images are augmented only if there is a
        second generator, which is then used for the augmentation.
        """
        inputs = to_unit(images)
        if len(generators) > 1:
            inputs, targets = self.augment(inputs, targets, generators[1], self.task.follow)
        if self.distortion is not None:
            inputs, targets = self.distortion(inputs, targets, generators[0], self.task.follow)
        return inputs, targets

    def _fixed_batches(
        self, plans: Sequence[BatchPlan], augmented: bool, workers: int = 0
    ) -> Iterator[Prepared]:
        with closing(self.loader(workers)) as loader:
            for batch in loader.batches(plans):
                yield self.prepare(batch, "cpu", augmented)

    def preview(
        self, count: int, split: str = "val", augmented: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return up to `count` inputs and their targets on the CPU. The result is deterministic."""
        plan = self.fixed_plans(split)[0]
        if self.distortion is None or augmented:
            plan = BatchPlan(plan.indices[:count], plan.seed)
        prepared = next(self._fixed_batches([plan], augmented))
        return prepared.inputs[:count], prepared.targets[:count]

    def statistics(self) -> dict[str, list[float]]:
        """Return each channel's mean and standard deviation, over about 2,000 training inputs."""
        moments, count = torch.zeros(2, self.input_shape[0], dtype=torch.float64), 0
        for batch in self._fixed_batches(self.fixed_plans("train"), augmented=False):
            inputs = batch.inputs.flatten(2)
            moments += torch.stack([inputs.mean(2), inputs.square().mean(2)]).sum(1)
            if (count := count + len(inputs)) >= 2000:
                break
        mean, square = moments / count
        std = (square - mean**2).clamp(min=1e-4).sqrt()
        return {"mean": mean.round(decimals=4).tolist(), "std": std.round(decimals=4).tolist()}


def _targets(task: Task, collection: SampleCollection) -> Tensor:
    """Return the targets of the whole collection, concatenated over its parts.

    Each part is the data of one path setting, such as `data.root` or `data.test_root`. The first
    part determines the classes or the target columns.
    """
    parts = [part.samples for part in collection.parts]
    first, *others = task.align([task.read_all(part) for part in parts])
    for targets, part in zip(others, parts[1:], strict=True):
        if targets.shape[1:] != first.shape[1:]:
            shapes = list(targets.shape[1:]), list(first.shape[1:])
            raise InputError(
                f"the targets of {part.source} have shape {shapes[0]}, but those of "
                f"{parts[0].source} have shape {shapes[1]}; the shapes must be equal"
            )
    return torch.cat([first, *others]) if others else first


def _form_after(key: str, distortion: Distortion | None, source: SampleForm) -> SampleForm:
    try:
        return source if distortion is None else distortion.output(*source)
    except ValueError as error:
        raise InputError(f"{key}: {first_line(error)}") from error
