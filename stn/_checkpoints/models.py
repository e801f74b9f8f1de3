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

# Describes a model with two keys: "name" (its name) and "options" (its constructor's arguments).
Description = dict[str, Any]

DATA_ARGUMENTS = ("in_channels", "image_size", "num_classes")


def factory_of(name: object) -> Callable[..., nn.Module]:
    """Return the class or function that builds the model called `name`."""
    if not isinstance(name, str):
        raise InputError(
            f"model.name must be a built-in model's name or package.module.Class, got {name!r}"
        )
    return stn.models._MODELS.find("model.name", name)


def describe_model(
    section: Mapping[str, Any], input_shape: Sequence[int], outputs: int
) -> Description:
    """Return the model's name and constructor arguments, from the config's `model` section.

    For a built-in model, the default values of its arguments are included. Its checkpoint then
    still loads correctly if a later release changes the defaults.
    """
    options = dict(section)
    name = options.pop("name", None)
    factory = factory_of(name)
    from_data = dict(
        zip(DATA_ARGUMENTS, (input_shape[0], list(input_shape[1:]), outputs), strict=True)
    )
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
    """Return the name and constructor arguments of a model that is already built.

    Only built-in models record their arguments. For other models, the options are empty.
    """
    if (known := vars(model).get("_description")) is not None:
        options = dict(known["options"])
        if dataclasses.is_dataclass(penalties := options.get("penalties")):
            options["penalties"] = vars(penalties)
        with contextlib.suppress(InputError):
            return {"name": known["name"], "options": to_builtins(options)}
    return {"name": dotted_name(type(model)), "options": {}}


def without_download(options: dict[str, Any]) -> dict[str, Any]:
    """Return a built-in model's options with `pretrained=False`, so no weights are downloaded.

    Use this when the weights will be loaded from a checkpoint.
    """
    return {**options, "pretrained": False} if options.get("pretrained") else options


def build_model(description: Description, make: Callable[..., Any] | None = None) -> nn.Module:
    """Build the model from the name and options in `description`.

    If `make` is given, it is called to build the model. Otherwise, the name selects the model. A
    name with a dot is imported as the user's own class. Any other name is a built-in model.
    """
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
