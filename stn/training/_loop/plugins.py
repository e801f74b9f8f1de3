"""Checks and creates the callbacks and the logger that a config names with `_target_`."""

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

_LOGGER_PACKAGES = {TensorBoardLogger: "tensorboard", MLFlowLogger: "mlflow", WandbLogger: "wandb"}
# Lightning would accept these callbacks, but they would have no effect or would break the run's
# checkpoints. Each text completes an error message that starts with the callback's name.
_UNSUPPORTED_CALLBACKS = {
    callbacks.StochasticWeightAveraging: (
        "would average the weights only after the best checkpoint is saved; use callbacks=ema"
    ),
    callbacks.LearningRateFinder: "can't set the learning rate; sweep over optimizer.lr",
    callbacks.BatchSizeFinder: "can't set the batch size; set data.batch_size",
    callbacks.GradientAccumulationScheduler: (
        "would break the learning rate schedule; set trainer.accumulate_grad_batches"
    ),
    callbacks.BaseFinetuning: (
        "would change the optimizer's parameter groups; set optimizer.backbone_lr_scale"
    ),
    callbacks.ModelPruning: "would rename the weights, so the checkpoints could not be loaded",
}


def check_target(key: str, options: Options, kind: type) -> Any:
    """Return the class that `options["_target_"]` names, and check that it accepts `options`.

    `key` is the name of the config section, for error messages. `kind` is the required base class.
    """
    if not isinstance(name := options.get("_target_"), str):
        raise InputError(
            f"{key} has no _target_; pick one with {key.partition('.')[0]}=NAME, "
            f"or set {key}._target_ to the import path of a class"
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
    for unsupported, reason in _UNSUPPORTED_CALLBACKS.items():
        if _is_subclass(make, unsupported):
            raise InputError(f"{key}: in `stn train`, {unsupported.__name__} {reason}")
    for logger, package in _LOGGER_PACKAGES.items():
        if _is_subclass(make, logger) and importlib.util.find_spec(package) is None:
            raise InputError(
                f"logging to {package} needs an optional package: pip install {package}"
            )
    return make


def _is_subclass(make: Any, kind: type) -> bool:
    return isinstance(make, type) and issubclass(make, kind)


def instantiate(key: str, options: Options) -> Any:
    try:
        return hydra.utils.instantiate(escaped(dict(options)), _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise InputError(f"{key}: {first_line(error.__cause__ or error)}") from error


def check_callbacks(sections: Mapping[str, Options | None]) -> dict[str, Any]:
    """Check each callback's options, and return a dict from its name in the config to its class."""
    return {
        name: check_target(f"callbacks.{name}", options, Callback)
        for name, options in sections.items()
        if options is not None
    }


def make_callbacks(
    sections: Mapping[str, Options | None], task: Task, metrics: Collection[str]
) -> dict[str, Callback]:
    """Create the callbacks that the config describes, and return a dict from name to callback.

    The option `monitor: headline` stands for the task's primary metric on the validation split.
    `metrics` lists the names of the values that the run will log. A callback can monitor any of
    them.
    """
    chosen = {name: dict(options) for name, options in sections.items() if options is not None}
    kinds = check_callbacks(sections).values()
    has_custom_callback = not all(
        kind.__module__.startswith(("lightning.", "stn.")) for kind in kinds
    )
    for (name, options), kind in zip(chosen.items(), kinds, strict=True):
        primary_metric = f"val_{task.headline}"
        if options.get("monitor") == "headline":
            options["monitor"] = primary_metric
        if (monitor := options.get("monitor")) is None:
            continue
        if monitor not in metrics and not has_custom_callback:
            raise unknown(f"callbacks.{name}.monitor", monitor, metrics)
        if options.get("mode") is None and "mode" in inspect.signature(kind).parameters:
            if monitor == primary_metric or monitor.endswith("loss"):
                options["mode"] = "max" if monitor == primary_metric and task.maximize else "min"
            elif "mode" in options:
                raise InputError(
                    f"set callbacks.{name}.mode to 'min' if a lower {monitor} is better, or to "
                    "'max' if a higher one is better"
                )
    return {name: instantiate(f"callbacks.{name}", options) for name, options in chosen.items()}
