"""From the settings to a run's task, data and model, and the checks that they fit each other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stn.models
from stn._base import devices
from stn._base.errors import InputError, first_line, unknown
from stn._base.memory import require_memory
from stn._base.settings import check_arguments
from stn._checkpoints.fine_tuning import take_weights
from stn._checkpoints.format import Checkpoint
from stn._checkpoints.models import (
    Description,
    build_model,
    describe_model,
    factory_of,
    without_download,
)
from stn._checkpoints.opening import open_checkpoint
from stn.data.sources import Listing
from stn.tasks import Task, _declared_by, _name_of
from stn.training._config.schema import Train
from stn.training._loop.sums import Sums
from stn.training._loop.task_choice import make_task
from stn.training._loop.task_data import TaskData


class Built(NamedTuple):
    model: nn.Module
    description: Description
    metrics: list[str]  # of a validation


def read_data(
    settings: Train, task: Task, resumed: Checkpoint | None = None, listing: Listing | None = None
) -> TaskData:
    """Read and split the data, as the run that is resumed or fine-tuned did, if there is one."""
    spec = settings.data
    if resumed is None:
        init = open_checkpoint(settings.init)["data"] if settings.init else None
        return TaskData.for_training(spec, task, init=init, listing=listing)
    if "value_range" in spec.model_fields_set:  # it may have come from the data
        spec = spec.model_copy(update={"value_range": resumed["preprocessing"]["value_range"]})
    return TaskData.for_training(spec, task, resumed=resumed["data"])


def make_model(settings: Train, data: TaskData, device: torch.device) -> Built:
    """Build the model for this data, check that it suits the task, and give it any `init`."""
    model, description = _build_model(settings, data, data.task.output_size)
    data.task.attach(model)
    metrics = _try_out(model, data, device.type == "cpu")
    if settings.channels_last:
        to_channels_last(model, device)
    if settings.init and not settings.resume:
        take_weights(model, open_checkpoint(settings.init), settings.init)
    return Built(model, description, metrics)


def choose_task(settings: Train, resumed: Checkpoint | None = None) -> Task:
    """The config's, or else the one that the model is registered for."""
    name, factory = str(settings.model.name), factory_of(settings.model.name)
    if resumed:  # what a run began with, it may finish with
        default = _declared_by(factory) if "." in resumed["task"] else resumed["task"]
        task = make_task(settings.task, settings.loss, default)
        task.on_load_checkpoint(resumed)
        return task
    in_zoo, options = name in stn.models.names(), settings.model.others
    check_arguments(factory, options, "model.", stn.models.options(name) if in_zoo else None)
    default = stn.models._task_of(name, options) if in_zoo else _declared_by(factory)
    return make_task(settings.task, settings.loss, default)


def to_channels_last(model: nn.Module, device: torch.device) -> None:
    """Such weights make the activations so too, which oneDNN and cuDNN run fastest."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and not devices.is_apple(device):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _build_model(settings: Train, data: TaskData, outputs: int) -> tuple[nn.Module, Description]:
    section = dict(settings.model)
    if section.get("normalize") == "data" and section["name"] in stn.models.names():
        section["normalize"] = data.statistics()
    description = describe_model(section, data.input_shape, outputs)
    name, options = description["name"], description["options"]
    if "." not in name:
        with torch.device("meta"):
            sketch = build_model({"name": name, "options": without_download(options)})
        count = sum(parameter.numel() for parameter in sketch.parameters())
        advice = "lower model.hidden, model.widths or data.image_size"
        require_memory(3 * 4 * count, f"model {name}, with {count:,} parameters,", advice)
    torch.manual_seed(settings.seed)
    model, task = build_model(description), _name_of(data.task)
    if settings.task.name is None and _declared_by(model) not in (task, "classification"):
        raise InputError(f"the model is made for {_declared_by(model)}; say so with task=")
    return model, description


def _try_out(model: nn.Module, data: TaskData, on_cpu: bool) -> list[str]:
    """Run two samples through the model and the task, which also sizes lazy layers."""
    task, (inputs, targets) = data.task, data.preview(2)
    if data.augment.steps:
        data.preview(2, "train", augmented=True)
    modes = [(module, module.training) for module in model.modules()]
    kept: dict[int, int] = {}  # for backward, in bytes by address

    def weigh(tensor: Tensor) -> Any:
        if tensor.layout == torch.strided and not isinstance(tensor._base, nn.Parameter):
            kept[tensor.data_ptr()] = 0 if isinstance(tensor, nn.Parameter) else tensor.nbytes
        return tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(weigh, lambda tensor: tensor):
            outputs = model.eval()(inputs)
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"the model cannot take inputs of shape {data.input_shape}: {first_line(error)}"
        ) from error
    for module, training in modes:
        module.training = training
    if on_cpu:
        batch = min(data.spec.batch_size, len(data.splits["train"]))
        needed = sum(kept.values()) * batch / len(inputs) / 2  # in mixed precision
        require_memory(
            needed, f"a step on {batch} samples", "lower data.batch_size or data.image_size"
        )
    with torch.no_grad():
        task.check(outputs, targets)
        sums = Sums()
        sums.add_evaluated(task, inputs, outputs, targets)
        metrics = list(dict.fromkeys(["loss", *task.metrics(sums.take(1)[1])]))
    if task.headline not in metrics:
        raise unknown("headline of the task", task.headline, metrics)
    return metrics
