"""The base class of all tasks."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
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
from stn.nn import Step

_MAX_TARGET_BYTES = 2**28  # A larger tensor of targets is kept in a temporary file, not in memory.


class Example(NamedTuple):
    """One evaluated sample. Its tensors are on the CPU and have no batch dimension.

    Attributes:
        position: The sample's index in `Results.names` and in the tensors of `Results.details`.
        input: The model's input, (C, H, W) or (C, D, H, W).
        output: The model's output.
        target: The encoded target.
    """

    position: int
    input: Tensor
    output: Tensor
    target: Tensor


class Results(NamedTuple):
    """The results of evaluating a model on a whole split.

    Attributes:
        names: The name of each sample.
        details: The tensors that `Task.details` returned, each with one row per sample.
        worst: The samples with the worst predictions, starting with the very worst. They are ranked
            by the error score `details["fault"]`.
    """

    names: list[str]
    details: dict[str, Tensor]
    worst: list[Example]


class Task(ABC):
    """The base class of tasks, which define the targets, loss and metrics of a problem.

    The only method that a subclass must implement is `loss`. The config keys under `task` are
    passed to its constructor.

    A target passes through several methods before it is compared with the model's output. First,
    `read` reads it. Then `follow` adjusts it to the resized image, and `encode` converts it for the
    loss. If the image is later warped by an augmentation or a distortion, `follow` adjusts the
    target again.

    Attributes:
        headline: The name of the primary metric. Its validation value selects the best checkpoint,
            and sweeps optimize it.
        maximize: Whether a higher value of the primary metric is better.
        label_smoothing: The amount of label smoothing in the training loss. It is noted in the
            figure of the learning curves, `curves.png`.
        output_size: The value that the model's constructor receives as `num_classes`.
        output_name: The name of an exported model's output.
        columns: The column headings for the rows that `predict` returns.
        class_names: The class name of each output, if the outputs are classes.
        source_classes: The class names of the data, before any distortion changes the labels.
        all_columns: Whether to read all columns of a CSV file as targets if `data.target_columns`
            is not set.
        label_headings: The headings to look for first when finding a CSV file's label column.
        stored: The names of further attributes to save in checkpoints and to attach to a loaded or
            exported model. Their values may be numbers, strings, lists and dicts.
        distortion_task: A task name, or None. Some distortions (synthetic changes to the data) also
            generate the targets for one task, which `distortion.task` names. This task accepts such
            a distortion if `distortion.task` equals `distortion_task`.
        report_files: The names of the files that `report` writes. Before evaluating, `stn eval`
            checks that it is allowed to create or overwrite these files.
        has_summary: Whether `stn train` and `stn eval` call the method `summarize`. If this is
            true, `stn train` first collects the results of the method `details` on the test split.

    Examples:
        >>> import torch
        >>> import stn
        >>> class AbsoluteError(stn.tasks.Task):
        ...     def loss(self, inputs, outputs, targets):
        ...         return (outputs - targets).abs().mean()
        >>> AbsoluteError().loss(torch.zeros(2, 1, 8, 8), torch.ones(2, 1), torch.zeros(2, 1))
        tensor(1.)
    """

    headline = "loss"
    maximize = False
    label_smoothing: float = 0.0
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
        """Create the task, and record its constructor's arguments."""
        task = super().__new__(cls)
        # Checkpoints save the constructor's arguments, so that the task can be built again.
        task._arguments = args, kwargs
        return task

    # Methods that read and prepare the targets.

    def read(self, sample: Sample) -> Any:
        """Read the target of one sample, before any resizing.

        Args:
            sample: The sample. The default implementation returns `sample.value`.

        Returns:
            The target, in any form that `torch.as_tensor` accepts.
        """
        return sample.value

    def read_all(self, samples: Samples) -> Tensor:
        """Read the targets of all samples, and adjust them to the resized images.

        If the task comes from a checkpoint, the attributes in `stored` are restored before this
        call.

        Args:
            samples: The N samples of one data folder, file or dataset.

        Returns:
            The targets, (N, ...).

        Raises:
            InputError: If a target can't be read, or if the targets differ in shape or dtype.
        """
        targets = None
        for index, sample in enumerate(samples):
            try:
                value = self.read(sample)
                target = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
                target = self.follow(target.detach()[None], sample.view, samples.input_size)[0]
            except (OSError, TypeError, ValueError) as error:
                raise InputError(f"{sample.where}: {first_line(error)}") from error
            if targets is None:
                targets = _allocate_targets(len(samples), target)
            if (target.shape, target.dtype) != (targets.shape[1:], targets.dtype):
                raise InputError(
                    f"{sample.where}: its target is {target.dtype} {list(target.shape)}, but the "
                    f"first target is {targets.dtype} {list(targets.shape[1:])}; all targets must "
                    "have the same dtype and shape"
                )
            targets[index] = target
        assert targets is not None
        return targets

    def align(self, parts: list[Tensor]) -> list[Tensor]:
        """Give the targets of separately read splits the same shape, for example by padding.

        Args:
            parts: The results of `read_all`, one for each folder or file, such as `data.root` and
                `data.test_root`.

        Returns:
            The tensors in the same order, with equal sizes in all dimensions except the first.
        """
        return parts

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        """Transform a batch of targets so that they still match their warped images.

        By default, the targets don't change, which is correct for class labels.

        Args:
            targets: The targets before the warp, (N, ...).
            mapping: The warp. The new images are `mapping.sample(images, size)`.
            size: The size of the new images in pixels, (H, W) or (D, H, W).

        Returns:
            The targets for the new images, (N, ...).
        """
        return targets

    def strata(self, targets: Tensor) -> Tensor:
        """Assign each sample to a stratum, such as its class, for stratified splitting.

        Args:
            targets: The targets of all samples, (N, ...).

        Returns:
            Integers of shape (N,). Each stratum makes up about the same fraction of every split.
        """
        return torch.zeros(len(targets), dtype=torch.int64)

    def fit(self, targets: Tensor, train: Tensor) -> None:  # noqa: B027
        """Compute any statistics that the task needs, such as a scaling, from the training targets.

        Keep the statistics in attributes, and add the attribute names to `stored`, so that
        checkpoints save them.

        Use only `targets[train]`, so that nothing is learned from validation or test samples.

        Args:
            targets: The targets of all splits, (N, ...).
            train: The indices of the training samples.
        """

    def encode(self, targets: Tensor) -> Tensor:
        """Convert a batch of targets to the form that `loss` expects.

        Args:
            targets: The targets, (N, ...), before they are moved to the device.

        Returns:
            The encoded targets, (N, ...).
        """
        return targets

    def default_distortion(self, fitted: Preprocessing) -> Distortion | None:
        """Return the distortion to use when the config sets no `data.distortion`.

        For example, registration returns a distortion that combines single images into pairs.

        Args:
            fitted: The preprocessing, with the image size and channels determined from the data.

        Returns:
            The distortion, or None to pass the samples to the model as they are.
        """
        return None

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        """Check that the targets remain correct under a distortion or augmentation.

        Args:
            key: The config key that set the distortion, such as "data.distortion".
            distortion: The distortion, or None if the key is not set.

        Raises:
            InputError: If the distortion would make the targets wrong.
        """
        if distortion is None or (key, distortion.task) == (
            "data.distortion",
            self.distortion_task,
        ):
            return
        if distortion.task != "classification":
            raise wrong_task_error(self, key, distortion.task)
        targets_move = type(self).follow is not Task.follow
        if distortion.sources > 1 or (targets_move and not isinstance(distortion, Warp)):
            raise InputError(
                f"{key} assembles each input from several images or patches, and the targets of "
                f"{type(self).__name__} can't follow such a change; choose one of the distortions "
                "`r`, `rts`, `p` or `e`"
            )

    # Methods for training and validation.

    def attach(self, model: nn.Module) -> None:  # noqa: B027
        """Give the task access to the model.

        Override this method if a loss or score needs the model itself, and not only its outputs.

        Args:
            model: The model that will be trained or evaluated.
        """

    def check(self, outputs: Any, targets: Tensor) -> None:  # noqa: B027
        """Check, before training, that the model and the data suit the task.

        Args:
            outputs: The model's outputs for one batch.
            targets: The encoded targets of that batch, (N, ...).

        Raises:
            InputError: If the model or the data is unsuitable. The default accepts everything.
        """

    def initialize(self, batches: Iterator[Tensor], preprocessing: Preprocessing) -> None:  # noqa: B027
        """Set starting weights of the attached model that depend on the data.

        `stn train` calls this once, after it has copied any weights from `init`. In a resumed run,
        the saved weights are loaded afterward.

        Args:
            batches: The training inputs in random order, on the CPU and without augmentation. A
                batch is read only when you ask for it.
            preprocessing: How the training images were read, for reading other files the same way.
        """

    def on_step_end(self, step: int, steps: int, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """Change the model between two optimizer steps, for example to follow a curriculum.

        All processes call this method. Change tensors in place, so that a CUDA graph sees the
        changes, and keep any state in the model's buffers, so that a resumed run has it.

        Args:
            step: The number of steps that are done.
            steps: The number of steps in the whole run.
            optimizer: The optimizer, whose state belongs to the model's current weights.
        """

    @abstractmethod
    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss that training minimizes.

        Args:
            inputs: The model's inputs, (N, C, H, W) or (N, C, D, H, W).
            outputs: The model's outputs, (N, ...).
            targets: The encoded targets, (N, ...).

        Returns:
            The loss of the batch, as a scalar tensor.
        """

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Compute per-sample scores for validation and testing.

        The trainer averages each score over the split, and passes the means to `metrics`.

        Args:
            inputs: The model's inputs, (N, C, H, W) or (N, C, D, H, W).
            outputs: The model's outputs, (N, ...).
            targets: The encoded targets, (N, ...).

        Returns:
            Tensors of shape (N, ...) by name. If there is no entry named "loss", the trainer
            creates that entry from the loss of the batch.
        """
        return {}

    def training_scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Compute per-sample scores for the training log. This runs at every step.

        Args:
            outputs: The model's outputs, (N, ...).
            targets: The encoded targets, (N, ...).

        Returns:
            Tensors with one number per sample, by name.
        """
        return {}

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Compute the metrics of a split from the means of its scores.

        Args:
            means: Each tensor of `scores` in float64, averaged over the samples of all processes.

        Returns:
            One number for each metric, by name.
        """
        return {name: mean.mean() for name, mean in means.items()}

    def on_validation_end(self, means: dict[str, Tensor], count: int) -> None:  # noqa: B027
        """Update the task after a validation, before a checkpoint is saved.

        For example, a classifier fits its softmax temperature here.

        Args:
            means: Each tensor of `scores`, averaged over the validation samples.
            count: The number of validation samples.
        """

    # Methods that save and restore the task.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Save in `checkpoint` everything that is needed to rebuild the task.

        Args:
            checkpoint: The checkpoint, which is changed in place.
        """
        args, kwargs = self._arguments
        names = inspect.signature(self.__init__).parameters  # type: ignore[misc]
        checkpoint["task_options"] = {}
        # If any argument can't be saved as plain data, no arguments are saved. The task then can't
        # be rebuilt, so the user must pass a task object as `allow=` when loading the checkpoint.
        with contextlib.suppress(InputError):
            checkpoint["task_options"] = to_builtins(dict(zip(names, args, strict=False)) | kwargs)
        checkpoint["task_state"] = to_builtins({name: getattr(self, name) for name in self.stored})
        checkpoint["class_names"] = to_builtins(self.class_names)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore what `on_save_checkpoint` saved, except the constructor's arguments.

        Args:
            checkpoint: The loaded checkpoint.

        Raises:
            InputError: If the checkpoint lacks an attribute that `stored` lists.
        """
        self.class_names = checkpoint["class_names"]
        self.source_classes = checkpoint["data"].get("class_names", ())
        for name in self.stored:
            if name not in checkpoint["task_state"]:
                raise InputError(
                    f"the checkpoint lacks the attribute '{name}', which its task lists in "
                    "`stored`; use the version of the task that wrote the checkpoint"
                )
            setattr(self, name, checkpoint["task_state"][name])

    # Methods for prediction, export and reports.

    def name_outputs(self, count: int) -> None:  # noqa: B027
        """Give the outputs default names, such as "0" and "1", if the data does not name them.

        Plain PyTorch data loaders provide no names. Names are also missing if a distortion creates
        new labels, such as sums of digits.

        Args:
            count: The number of outputs.
        """

    def finish(self, outputs: Tensor) -> Tensor:
        """Postprocess the network's outputs, for example to undo a scaling of the targets.

        Args:
            outputs: The network's raw outputs, (N, ...).

        Returns:
            The tensor that a loaded or exported model returns.
        """
        return outputs

    def deploy(self, network: nn.Module) -> nn.Module:
        """Build the model that `stn.load` returns and `stn export` writes.

        Args:
            network: The trained network.

        Returns:
            The model. By default, it runs the network and then `finish`.
        """
        return network if type(self).finish is Task.finish else Finished(network, self).eval()

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Convert a batch of outputs to the rows that `stn predict` writes.

        Args:
            inputs: The model's inputs, (N, C, H, W) or (N, C, D, H, W).
            outputs: The model's outputs, (N, ...).
            samples: The N samples of the batch.
            folder: The folder for any files that this method writes. It may not exist yet.

        Returns:
            One row per sample, with a value for each heading in `columns`.
        """
        return [[" ".join(f"{x:.7g}" for x in row.flatten())] for row in self.finish(outputs)]

    def alternatives(self, outputs: Tensor, count: int) -> list[list[Sequence[Any]]]:
        """Return the predictions that rank below the best one, for `top_k` in `stn predict`.

        Args:
            outputs: The model's outputs, (N, ...).
            count: The maximum number of alternatives per sample.

        Returns:
            For each sample, rows like those of `predict`, starting with the most likely.

        Raises:
            InputError: If the task has no alternative predictions, which is the default.
        """
        raise InputError("`top_k` needs a classifier with one label per sample; remove that option")

    def saved_warps(self, inputs: Tensor, steps: list[Step]) -> list[Step]:
        """Return the warps that `transforms=` and `straightened=` of `stn predict` save.

        Args:
            inputs: The model's inputs, (N, C, H, W) or (N, C, D, H, W).
            steps: What the model's spatial transformers did with those inputs.

        Returns:
            The steps whose mappings and outputs are saved. By default, they are `steps`.
        """
        return steps

    @staticmethod
    def backdrop(inputs: Tensor) -> Tensor | None:
        """Return background images for the figures that show how the model warps its inputs.

        For example, registration returns the fixed images, so that a misalignment is easy to see.

        Args:
            inputs: The model's inputs, (N, C, H, W) or (N, C, D, H, W).

        Returns:
            One background image per input, or None for no background.
        """
        return None

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Compute the per-sample values that `report` and `summarize` need.

        Args:
            inputs: The model's inputs, (N, C, H, W) or (N, C, D, H, W).
            outputs: The model's outputs, (N, ...).
            targets: The encoded targets, (N, ...).

        Returns:
            Tensors of shape (N, ...) by name. The entry "fault", of shape (N,), is an error score
            for ranking the predictions. Higher is worse, and -inf marks a correct prediction. By
            default, the score is each sample's loss.
        """
        singles = zip(inputs.split(1), outputs.split(1), targets.split(1), strict=True)
        return {"fault": torch.stack([self.loss(*single) for single in singles])}

    def summarize(self, results: Results, folder: Path | None) -> dict[str, Any]:
        """Compute additional entries for `summary.json`.

        Args:
            results: The results on the tested split.
            folder: The folder for figures, or None if no figures should be drawn. `stn train`
                passes its output folder if figures are enabled. `stn eval` always passes None,
                because it gets its figures from `report`.

        Returns:
            The entries by name. Each name gets the split's name as a prefix, such as `test_`.
        """
        return {}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write the report files of `stn eval`.

        Args:
            results: The results on the evaluated split.
            folder: The folder to write the files to.

        Returns:
            Additional entries for the report's summary.
        """
        faults = results.details["fault"]
        rows = [[results.names[at], float(faults[at])] for at, *_ in results.worst]
        write_table(folder / "mistakes.csv", [["sample", "loss"], *rows])
        return {}


class Finished(nn.Module):
    """A trained network followed by its task's postprocessing, such as undoing a scaling.

    Args:
        network: The trained network.
        task: The task whose `finish` method is applied to the network's outputs.
    """

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network, self.finish = network, task.finish

    def forward(self, images: Tensor) -> Tensor:
        """Run the network, and postprocess its outputs."""
        return self.finish(self.network(images))


def wrong_task_error(task: Task, key: str, made_for: str) -> InputError:
    """Return the error for a distortion that was made for a task other than `task`.

    `key` is the config key that selected the distortion. `made_for` names the distortion's task.
    """
    name = type(task).__name__.lower()
    return InputError(
        f"the task is {name}, but the data is made for {made_for}; change the task or {key}"
    )


def _allocate_targets(count: int, like: Tensor) -> Tensor:
    """Allocate a tensor of shape (count, *like.shape), memory-mapped to a file if it is large."""
    if count * like.nbytes <= _MAX_TARGET_BYTES:
        return like.new_empty(count, *like.shape)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, like.numpy().dtype, "w+", 0, (count, *like.shape)))


def require_outputs(what: str, outputs: Any, shape: Sequence[int]) -> None:
    """Raise `InputError` unless `outputs` is a tensor of shape (N, *shape).

    `what` names the expected outputs in the message, such as "logits".
    """
    actual = ["N", *outputs.shape[1:]] if isinstance(outputs, Tensor) else type(outputs).__name__
    if actual != ["N", *shape]:
        raise InputError(
            f"the data needs {what} of shape {['N', *shape]}; the model gives {actual}. Choose "
            "a model that suits the task and the data"
        )
