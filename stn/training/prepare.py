"""Builds a run's task, data and model from the settings, and checks that they are compatible."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stn.models
from stn._base import devices
from stn._base.errors import InputError, first_line, unknown
from stn._base.memory import require_memory
from stn._base.settings import check_arguments
from stn._checkpoints.fine_tuning import copy_matching_weights
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.models import (
    Description,
    build_model,
    describe_model,
    factory_of,
    without_download,
)
from stn._checkpoints.opening import open_checkpoint
from stn.data.sources import ListedSamples
from stn.models._own_parts import own_parts
from stn.tasks import Task, _registered_name, _task_name_of
from stn.training._config.schema import Train
from stn.training._loop.sums import Sums
from stn.training._loop.task_choice import make_task
from stn.training._loop.task_data import TaskData


class BuiltModel(NamedTuple):
    """A new model, and the description that checkpoints store for rebuilding the model."""

    model: nn.Module
    description: Description
    metrics: list[str]  # the names of the metrics that each validation reports


def read_data(
    settings: Train,
    task: Task,
    resumed: Checkpoint | None = None,
    listing: ListedSamples | None = None,
) -> TaskData:
    """Read the data and split it.

    When training resumes or fine-tunes from a checkpoint, the data is split according to the
    checkpoint's record of the earlier splits.
    """
    spec = settings.data
    if resumed is None:
        init = open_checkpoint(settings.init)["data"] if settings.init else None
        return TaskData.for_training(spec, task, init=init, listing=listing)
    # Take the range of pixel values from the checkpoint instead of the config, because the original
    # run may have inferred that range from the data.
    if "value_range" in spec.model_fields_set:
        spec = spec.model_copy(update={"value_range": resumed["preprocessing"]["value_range"]})
    return TaskData.for_training(spec, task, resumed=resumed["data"])


def make_model(settings: Train, data: TaskData, device: torch.device) -> BuiltModel:
    """Build the model for this data and check that it suits the task.

    If the settings name a checkpoint in `init`, the model starts from that checkpoint's weights.
    """
    model, description = _build_model(settings, data, data.task.output_size)
    data.task.attach(model)
    metrics = _dry_run(model, data, device.type == "cpu")
    if settings.channels_last:
        to_channels_last(model, device)
    if settings.init and not settings.resume:
        copy_matching_weights(model, open_checkpoint(settings.init), settings.init)
    data.task.initialize(_shuffled_inputs(data, settings.seed), data.collection.preprocessing)
    return BuiltModel(model, description, metrics)


def choose_task(settings: Train, resumed: Checkpoint | None = None) -> Task:
    """Return the task that the config names. If it names none, return the model's default task."""
    name, factory = str(settings.model.name), factory_of(settings.model.name)
    if resumed:  # a resumed run keeps the task that it started with
        default = _task_name_of(factory) if "." in resumed["task"] else resumed["task"]
        task = make_task(settings.task, settings.loss, default)
        task.on_load_checkpoint(resumed)
        return task
    in_zoo, options = name in stn.models.names(), settings.model.others
    check_arguments(factory, options, "model.", stn.models.options(name) if in_zoo else None)
    default = stn.models._task_of(name, options) if in_zoo else _task_name_of(factory)
    return make_task(settings.task, settings.loss, default)


def to_channels_last(model: nn.Module, device: torch.device) -> None:
    """Convert the weights of 2D convolutions to channels-last layout, except on Apple GPUs.

    The activations then get the same layout, which is the fastest one for oneDNN and cuDNN.
    """
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and not devices.is_apple(device):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _shuffled_inputs(data: TaskData, seed: int) -> Iterator[Tensor]:
    train = data.splits["train"]
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    yield from (batch.inputs for batch in data.batches_of(train[order]))


def _build_model(settings: Train, data: TaskData, outputs: int) -> tuple[nn.Module, Description]:
    section = dict(settings.model)
    if section.get("normalize") == "data" and section["name"] in stn.models.names():
        section["normalize"] = data.statistics()
    description = describe_model(section, data.input_shape, outputs)
    name, options = description["name"], description["options"]
    # Build the model on the meta device first, to check that it fits in memory. Skip this check if
    # the model includes the user's own code, which might not work on the meta device.
    if "." not in name and not own_parts(options):
        with torch.device("meta"):
            meta_model = build_model({"name": name, "options": without_download(options)})
        count = sum(parameter.numel() for parameter in meta_model.parameters())
        advice = "lower model.hidden, model.widths or data.image_size"
        require_memory(3 * 4 * count, f"model {name}, with {count:,} parameters,", advice)
    torch.manual_seed(settings.seed)
    model, task = build_model(description), _registered_name(data.task)
    if settings.task.name is None and _task_name_of(model) not in (task, "classification"):
        raise InputError(
            f"the model is made for {_task_name_of(model)}, but the task is {task}; add "
            f"task={_task_name_of(model)} to use the model's task"
        )
    return model, description


def _dry_run(model: nn.Module, data: TaskData, on_cpu: bool) -> list[str]:
    """Run two samples through the model and the task, and return the names of the metrics.

    This finds incompatible settings before training starts, and it also initializes lazy layers.
    """
    task, (inputs, targets) = data.task, data.preview(2)
    if data.augment.steps:
        data.preview(2, "train", augmented=True)
    modes = [(module, module.training) for module in model.modules()]
    # Maps the address of each tensor that is saved for the backward pass to its size in bytes.
    saved_bytes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Any:
        if tensor.layout == torch.strided and not isinstance(tensor._base, nn.Parameter):
            saved_bytes[tensor.data_ptr()] = (
                0 if isinstance(tensor, nn.Parameter) else tensor.nbytes
            )
        return tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            outputs = model.eval()(inputs)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"the model cannot take inputs of shape {data.input_shape}: {first_line(error)}"
        ) from error
    for module, training in modes:
        module.training = training
    if on_cpu:
        batch = min(data.spec.batch_size, len(data.splits["train"]))
        # Estimate the memory for the tensors that a full batch saves for the backward pass. They
        # may be half as large in mixed precision, so divide by 2 to get a lower bound.
        needed = sum(saved_bytes.values()) * batch / len(inputs) / 2
        require_memory(
            needed, f"a step on {batch} samples", "lower data.batch_size or data.image_size"
        )
    with torch.no_grad():
        task.check(outputs, targets)
        sums = Sums()
        sums.add_evaluated(task, inputs, outputs, targets)
        metrics = list(dict.fromkeys(["loss", *task.metrics(sums.take(1)[1])]))
    if task.headline not in metrics:
        raise unknown("primary metric (task.headline)", task.headline, metrics)
    return metrics
