"""The callbacks and the logger that a config names by `_target_`."""

import importlib.util
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import hydra.utils
from lightning.pytorch import Callback, callbacks
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

from stn._base.errors import InputError, first_line, unknown
from stn._base.registry import import_callable
from stn._base.settings import check_arguments, check_keys
from stn.tasks import Task
from stn.training._config.overrides import escaped

Options = Mapping[str, Any]

_CLIENTS = {TensorBoardLogger: "tensorboard", MLFlowLogger: "mlflow", WandbLogger: "wandb"}
# They would be accepted, and then change nothing or spoil the run's checkpoints.
_UNSUITED = {
    callbacks.StochasticWeightAveraging: "acts after the best weights are kept; use callbacks=ema",
    callbacks.LearningRateFinder: "can't set the rate; sweep over optimizer.lr",
    callbacks.BatchSizeFinder: "can't set the batch size; set data.batch_size",
    callbacks.GradientAccumulationScheduler: "spoils the schedule; set a fixed accumulation",
    callbacks.BaseFinetuning: "regroups the optimizer; set optimizer.backbone_lr_scale",
    callbacks.ModelPruning: "renames the weights, so that the checkpoints would not open",
}


def check_target(key: str, options: Options, kind: type) -> Any:
    """What the section names, once its keys are known to fit."""
    if not isinstance(name := options.get("_target_"), str):
        raise InputError(
            f"{key} has no _target_; pick one with {key.partition('.')[0]}=NAME, "
            f"or set {key}._target_ to a class"
        )
    make = import_callable(f"{key}._target_", name)
    if isinstance(make, type) and not issubclass(make, kind):
        raise InputError(f"{key}._target_={name} is not a {kind.__name__} of lightning.pytorch")
    given = {
        k: value for k, value in options.items() if not k.startswith("_") and value is not None
    }
    parameters = inspect.signature(make).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        check_keys(given, parameters, f"{key}.")
    check_arguments(make, given, f"{key}.")
    for unsuited, reason in _UNSUITED.items():
        if _is(make, unsuited):
            raise InputError(f"{key}: in `stn train`, {unsuited.__name__} {reason}")
    for logger, client in _CLIENTS.items():
        if _is(make, logger) and importlib.util.find_spec(client) is None:
            raise InputError(f"logging to {client} needs that extra: pip install {client}")
    return make


def _is(make: Any, kind: type) -> bool:
    return isinstance(make, type) and issubclass(make, kind)


def instantiate(key: str, options: Options) -> Any:
    try:
        return hydra.utils.instantiate(escaped(dict(options)), _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise InputError(f"{key}: {first_line(error.__cause__ or error)}") from error


def check_callbacks(sections: Mapping[str, Options | None]) -> dict[str, Any]:
    """The class that each section names, once its keys are known to fit."""
    return {
        name: check_target(f"callbacks.{name}", options, Callback)
        for name, options in sections.items()
        if options is not None
    }


def make_callbacks(
    sections: Mapping[str, Options | None], task: Task, metrics: Collection[str]
) -> dict[str, Callback]:
    """`monitor: headline` means the task's. `metrics` are those that the run will log."""
    chosen = {name: dict(options) for name, options in sections.items() if options is not None}
    kinds = check_callbacks(sections).values()
    logs_more = not all(kind.__module__.startswith(("lightning.", "stn.")) for kind in kinds)
    for (name, options), kind in zip(chosen.items(), kinds, strict=True):
        headline = f"val_{task.headline}"
        if options.get("monitor") == "headline":
            options["monitor"] = headline
        if (monitor := options.get("monitor")) is None:
            continue
        if monitor not in metrics and not logs_more:
            raise unknown(f"callbacks.{name}.monitor", monitor, metrics)
        if options.get("mode") is None and "mode" in inspect.signature(kind).parameters:
            if monitor == headline or monitor.endswith("loss"):
                options["mode"] = "max" if monitor == headline and task.maximize else "min"
            elif "mode" in options:
                raise InputError(f"set callbacks.{name}.mode to min or max for {monitor}")
    return {name: instantiate(f"callbacks.{name}", options) for name, options in chosen.items()}
