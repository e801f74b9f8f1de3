"""The base class of tasks."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from stn._base.builtins import to_builtins
from stn._base.errors import InputError, first_line
from stn._base.files import write_table
from stn.data.distortions._base import Distortion, Warp
from stn.data.preprocessing import Preprocessing, Size
from stn.data.samples import Sample, Samples
from stn.geometry import Mapping

_MOST_HELD = 2**28  # bytes of targets; more go to a temporary file


class Example(NamedTuple):
    """One evaluated sample, on the CPU. `position` is its row in `Results`."""

    position: int
    input: Tensor
    output: Tensor
    target: Tensor


class Results(NamedTuple):
    """A whole split: each sample's name and `Task.details`, and the worst ones, worst first."""

    names: list[str]
    details: dict[str, Tensor]
    worst: list[Example]


class Task(ABC):
    """A kind of problem. Only `loss` must be written; the constructor takes `task.*`.

    Targets pass through `read`, `follow` (for the resizing), `encode` and `follow` (for any
    augmentation), and then meet the model's outputs.

    Attributes:
        headline: the validation metric that picks the best checkpoint, and that sweeps tune.
        maximize: whether more of it is better.
        output_size: what the model gets as `num_classes`.
        output_name: of an exported model's output.
        columns: the headings of what `predict` gives.
        class_names: what the outputs stand for, if they are classes.
        source_classes: the classes of the data, before any distortion.
        all_columns: whether a CSV file gives all its columns when the config names none.
        label_headings: the headings by which a CSV file's label column is found first.
        stored: the other attributes that checkpoints keep, and that a loaded or exported model
            carries. They hold numbers, text, lists and dicts.
        distortion_task: the `task` attribute of the distortions that make this task's targets.
        report_files: the files that `report` writes, so that they can be checked beforehand.
        has_summary: whether `stn train` collects `details` on the test split for `summarize`.
    """

    headline = "loss"
    maximize = False
    output_size = 1
    output_name = "outputs"
    columns: Sequence[str] = ("prediction",)
    class_names: Sequence[str] = ()
    source_classes: Sequence[str] = ()
    all_columns = False
    label_headings: Sequence[str] = ()
    stored: Sequence[str] = ()
    distortion_task: str | None = None
    report_files: Sequence[str] = ("mistakes.csv",)
    has_summary = False

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        task._arguments = args, kwargs  # so that a checkpoint can say how to build it again
        return task

    # Targets.

    def read(self, sample: Sample) -> Any:
        """One sample's target, as anything that `torch.as_tensor` takes, before any resizing."""
        return sample.value

    def read_all(self, samples: Samples) -> Tensor:
        """The targets of many samples, resized. What is `stored` has been restored by now."""
        targets = None
        for index, sample in enumerate(samples):
            try:
                value = self.read(sample)
                target = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
                target = self.follow(target.detach()[None], sample.view, samples.input_size)[0]
            except (OSError, TypeError, ValueError) as error:
                raise InputError(f"{sample.where}: {first_line(error)}") from error
            if targets is None:
                targets = _room_for(len(samples), target)
            if (target.shape, target.dtype) != (targets.shape[1:], targets.dtype):
                raise InputError(
                    f"{sample.where}: its target is {target.dtype} {list(target.shape)}, but the "
                    f"first is {targets.dtype} {list(targets.shape[1:])}"
                )
            targets[index] = target
        assert targets is not None
        return targets

    def align(self, parts: list[Tensor]) -> list[Tensor]:
        """The targets of splits that were read apart, brought to one shape if they may differ."""
        return parts

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        """A batch of targets, once their images have become `mapping.sample(images, size)`."""
        return targets

    def strata(self, targets: Tensor) -> Tensor:
        """A whole number for each sample. Splits hold those of each number in proportion."""
        return torch.zeros(len(targets), dtype=torch.int64)

    def fit(self, targets: Tensor, train: Tensor) -> None:  # noqa: B027
        """Learn what is `stored`, such as a scaling, from `targets[train]` and no others."""

    def encode(self, targets: Tensor) -> Tensor:
        """A batch of targets in the form that `loss` takes, on its way to the device."""
        return targets

    def default_distortion(self, fitted: Preprocessing) -> Distortion | None:
        """The distortion that makes inputs of the samples, if the config names none."""
        return None

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        """Raise unless the targets stay right under the distortion that `key` names."""
        if distortion is None or (key, distortion.task) == (
            "data.distortion",
            self.distortion_task,
        ):
            return
        if distortion.task != "classification":
            raise unsuited_data(self, key, distortion.task)
        moves = type(self).follow is not Task.follow
        if distortion.sources > 1 or (moves and not isinstance(distortion, Warp)):
            raise InputError(
                f"{key} puts samples together from parts, which the targets of "
                f"{type(self).__name__} can't follow; choose r, rts, p or e"
            )

    # Learning.

    def attach(self, model: nn.Module) -> None:  # noqa: B027
        """Meet the model, if the loss or the scores need more of it than its outputs."""

    def check(self, outputs: Any, targets: Tensor) -> None:  # noqa: B027
        """Raise `stn.InputError` unless the data and the model suit the task, before training."""

    @abstractmethod
    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """What training minimizes: one number for the batch."""

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Tensors (N, ...) with a row per sample. Without a "loss", that of the batch is added."""
        return {}

    def training_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """A number per sample for the training log. This runs at every step."""
        return {}

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Numbers from the scores' means over a whole split, on all processes, in float64."""
        return {name: mean.mean() for name, mean in means.items()}

    def on_validation_end(self, means: dict[str, Tensor], count: int) -> None:  # noqa: B027
        """Learn from the mean `scores` of `count` validation samples, before a checkpoint."""

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the entries from which the task can be built again."""
        args, kwargs = self._arguments
        names = inspect.signature(self.__init__).parameters  # type: ignore[misc]
        checkpoint["task_options"] = {}
        with contextlib.suppress(InputError):  # then it opens only with the task itself in `allow`
            checkpoint["task_options"] = to_builtins(dict(zip(names, args, strict=False)) | kwargs)
        checkpoint["task_state"] = to_builtins({name: getattr(self, name) for name in self.stored})
        checkpoint["class_names"] = to_builtins(self.class_names)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore what `on_save_checkpoint` has added, apart from the constructor's arguments."""
        self.class_names = checkpoint["class_names"]
        self.source_classes = checkpoint["data"].get("class_names", ())
        for name in self.stored:
            if name not in checkpoint["task_state"]:
                raise InputError(f"the checkpoint lacks the '{name}' that its task stores")
            setattr(self, name, checkpoint["task_state"][name])

    # Using the model.

    def name_outputs(self, count: int) -> None:  # noqa: B027
        """Number the outputs, where plain loaders or a distortion leave them without names."""

    def finish(self, outputs: Tensor) -> Tensor:
        """What a loaded or exported model returns in place of the network's outputs."""
        return outputs

    def deploy(self, network: nn.Module) -> nn.Module:
        """The model that `stn.load` and `stn export` give. By default it applies `finish`."""
        return network if type(self).finish is Task.finish else Finished(network, self).eval()

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """A row of `columns` for each sample. Files go to `folder`, which may not exist yet."""
        return [[" ".join(f"{x:.7g}" for x in row.flatten())] for row in self.finish(outputs)]

    def alternatives(self, outputs: Tensor, count: int) -> list[list[Sequence[Any]]]:
        """For `top_k`: up to `count` further rows of `columns` for each sample, likeliest first."""
        raise InputError("top_k= is for a classifier with one label for each sample")

    @staticmethod
    def backdrop(inputs: Tensor) -> Tensor | None:
        """What figures of a model's warps show behind its inputs, if anything."""
        return None

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What `report` needs of each sample. The worst have the highest "fault", above -inf."""
        singles = zip(inputs.split(1), outputs.split(1), targets.split(1), strict=True)
        return {"fault": torch.stack([self.loss(*single) for single in singles])}

    def summarize(self, results: Results, folder: Path | None) -> dict[str, Any]:
        """More entries for `summary.json`, which get the split's name in front.

        `stn train` passes its folder if figures are wanted. `stn eval` calls `report` for those.
        """
        return {}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write the files of `stn eval`, and return more entries for its summary."""
        faults = results.details["fault"]
        rows = [[results.names[at], float(faults[at])] for at, *_ in results.worst]
        write_table(folder / "mistakes.csv", [["sample", "loss"], *rows])
        return {}


class Finished(nn.Module):
    """A trained `network`, and the last step that its task adds, such as undoing a scaling."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network, self.finish = network, task.finish

    def forward(self, images: Tensor) -> Tensor:
        return self.finish(self.network(images))


def unsuited_data(task: Task, key: str, made_for: str) -> InputError:
    name = type(task).__name__.lower()
    return InputError(f"the task is {name}, but the data is made for {made_for}; see {key}")


def _room_for(count: int, like: Tensor) -> Tensor:
    if count * like.nbytes <= _MOST_HELD:
        return like.new_empty(count, *like.shape)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, like.numpy().dtype, "w+", 0, (count, *like.shape)))


def require_outputs(what: str, outputs: Any, shape: Sequence[int]) -> None:
    """Raise unless the model gives a tensor (N, *shape)."""
    got = ["N", *outputs.shape[1:]] if isinstance(outputs, Tensor) else type(outputs).__name__
    if got != ["N", *shape]:
        raise InputError(f"the data needs {what} of shape {['N', *shape]}; the model gives {got}")
