"""From a config to a run's task, data and model, and the checks that they fit each other."""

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
from stn._checkpoints.header import restore_state
from stn._checkpoints.models import (
    Description,
    build_model,
    describe_model,
    factory_of,
    without_download,
)
from stn._checkpoints.opening import open_checkpoint
from stn.models._backbone import GlimpseBackbone
from stn.models._parts import Model
from stn.nn import SpatialTransformer
from stn.tasks import Task, _declared_by, _name_of
from stn.training._config.auto import as_in_run
from stn.training._config.schema import Config, Train
from stn.training._loop.sums import Sums
from stn.training._loop.task_choice import make_task
from stn.training._loop.task_data import TaskData
from stn.training._start import head_start
from stn.training._start.choices import backbone_size, choose_settings, is_pretrained


class Parts(NamedTuple):
    config: Config  # with no `auto` left
    data: TaskData
    model: nn.Module
    description: Description
    metrics: list[str]  # of a validation
    has_head: bool = False  # fitted to a pretrained backbone, so that it answers before any step


def prepare(config: Config, device: torch.device, resumed: Checkpoint | None = None) -> Parts:
    """The task, then its data, which gives the size of the output, and then the model."""
    config = as_in_run(config, resumed["config"]) if resumed else config
    settings = Train.parse(config)
    init = open_checkpoint(settings.init) if settings.init and not resumed else None
    task = choose_task(settings, resumed)
    data = _read_data(settings, task, init, resumed)
    config = config if resumed else choose_settings(config, data)
    settings = Train.parse(config)
    model, description = _build_model(settings, data, task.output_size)
    task.attach(model)
    if (upright := _upright_of(model)) is not None:
        upright.requires_grad_(False).eval()  # it is taught apart from the rest
    metrics = _try_out(model, data, device.type == "cpu")
    if settings.channels_last:
        to_channels_last(model, device)
    if init:
        take_weights(model, init, str(settings.init))
    is_new = not resumed and not (init and init["model"]["options"].get("localizer") == "angle")
    if upright is not None and is_new:
        head_start.learn_upright(upright.localizer.requires_grad_(), data, settings.seed)  # type: ignore[arg-type]
        upright.requires_grad_(False)
    return Parts(config, data, model, description, metrics)


def with_head(parts: Parts, device: torch.device, features: Tensor | None = None) -> Parts:
    """Fits the last layer of a pretrained classifier, which any training then starts from."""
    model, data, section = parts.model, parts.data, parts.config["model"]
    is_trained = is_pretrained(section) or (parts.config.get("init") and section.get("freeze"))
    if not (isinstance(model, GlimpseBackbone) and is_trained and section.get("hidden") is None):
        return parts
    if not data.task._learns_one_class or data.distortion is not None:
        return parts
    head_start.fit_head(model.to(device), data, features)
    return parts._replace(has_head=True)


def _upright_of(model: nn.Module) -> SpatialTransformer | None:
    return model.upright if isinstance(model, Model) else None


def choose_task(settings: Train, resumed: Checkpoint | None = None) -> Task:
    """The config's, or else the one that the model is registered for."""
    name, factory = str(settings.model.name), factory_of(settings.model.name)
    if resumed:  # what a run began with, it may finish with
        default = _declared_by(factory) if "." in resumed["task"] else resumed["task"]
        task = make_task(settings.task, settings.loss, default)
        restore_state(task, resumed)
        return task
    in_zoo, options = name in stn.models.names(), settings.model.others
    check_arguments(factory, options, "model.", stn.models.options(name) if in_zoo else None)
    default = stn.models._task_of(name, options) if in_zoo else _declared_by(factory)
    return make_task(settings.task, settings.loss, default)


def _read_data(
    settings: Train, task: Task, init: Checkpoint | None, resumed: Checkpoint | None
) -> TaskData:
    if resumed is None:
        # A trained model goes on at its own size, and so does a pretrained backbone.
        size = tuple(init["input_shape"][1:]) if init else backbone_size(dict(settings.model))
        return TaskData.for_training(settings.data, task, init=init and init["data"], size=size)
    spec = settings.data
    if "value_range" in spec.model_fields_set:  # it may have come from the data
        spec = spec.model_copy(update={"value_range": resumed["preprocessing"]["value_range"]})
    return TaskData.for_training(spec, task, resumed=resumed["data"])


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
