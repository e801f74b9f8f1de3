"""Building the model that a config or a checkpoint describes."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

import stn.models
from stn._base.builtins import to_builtins
from stn._base.errors import InputError, first_line, unknown
from stn._base.registry import dotted_name

Description = dict[str, Any]  # a name, and options

FROM_DATA = ("in_channels", "image_size", "num_classes")


def factory_of(name: object) -> Callable[..., nn.Module]:
    if not isinstance(name, str):
        raise InputError(f"model.name must be a zoo model or package.module.Class, got {name!r}")
    return stn.models._MODELS.find("model.name", name)


def describe_model(
    section: Mapping[str, Any], input_shape: Sequence[int], outputs: int
) -> Description:
    """A name and every argument, so that a checkpoint doesn't depend on later defaults."""
    options = dict(section)
    name = options.pop("name", None)
    factory = factory_of(name)
    from_data = dict(zip(FROM_DATA, (input_shape[0], list(input_shape[1:]), outputs), strict=True))
    for key in options.keys() & from_data.keys():
        raise InputError(f"model.{key} comes from the data ({from_data[key]}) and cannot be set")
    defaults: Mapping[str, Any] = {}
    if "." in name:
        parameters = inspect.signature(factory).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        known = [*parameters, *(options if takes_any else ())]
        from_data = {key: value for key, value in from_data.items() if key in parameters}
    else:
        defaults = stn.models.options(name)
        known = list(defaults)
    for key in options:
        if key not in known:
            raise unknown("key", key, ["name", *known], "model.")
    return {"name": name, "options": to_builtins({**defaults, **options, **from_data})}


def description_of(model: nn.Module) -> Description:
    """Of a model that is built already. Only the zoo's remember their arguments."""
    if (known := vars(model).get("_description")) is not None:
        options = dict(known["options"])
        if dataclasses.is_dataclass(penalties := options.get("penalties")):
            options["penalties"] = vars(penalties)
        with contextlib.suppress(InputError):
            return {"name": known["name"], "options": to_builtins(options)}
    return {"name": dotted_name(type(model)), "options": {}}


def without_download(options: dict[str, Any]) -> dict[str, Any]:
    """A zoo model's options for when its weights are at hand, so that it fetches no others."""
    return {**options, "pretrained": False} if options.get("pretrained") else options


def build_model(description: Description, make: Callable[..., Any] | None = None) -> nn.Module:
    """`make` stands in for a class of the user's, which is otherwise imported by its name."""
    name, options = description["name"], dict(description["options"])
    if "image_size" in options:
        options["image_size"] = tuple(options["image_size"])
    if "." in name:
        make = make or factory_of(name)
    try:
        model = make(**options) if make else stn.models.create(name, **options)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"model {name}: {first_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model.name={name} must give an nn.Module, got {type(model).__name__}")
    return model
