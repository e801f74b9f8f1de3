"""Building the transform or localizer that a model's option names, which may be the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stn import geometry
from stn._base.checks import check_name
from stn._base.errors import first_line
from stn._base.registry import dotted_name, import_callable, is_dotted_name

# A built-in name, the dotted name of the user's class or function, or that class or function.
Part = str | Callable[..., nn.Module]
Options = Mapping[str, Any] | None

# Only these options of a model can name code to import. The checks of `allow` rely on this list.
PART_KEYS = ("transform", "refine", "localizer")


def own_parts(options: Mapping[str, Any]) -> dict[str, str]:
    """Return those of a model's options that hold the dotted name of a transform or localizer."""
    return {key: options[key] for key in PART_KEYS if is_dotted_name(options.get(key))}


def is_own(part: object) -> bool:
    return is_dotted_name(part) or inspect.isclass(part) or inspect.isfunction(part)


def name_of(part: Any) -> Any:
    """Return the dotted name of a class or function, and any other value unchanged."""
    return dotted_name(part) if is_own(part) and callable(part) else part


def check_built_in(kind: str, name: object, known: Collection[str]) -> None:
    """Raise a ValueError that lists the choices, including a dotted name, if `name` is unknown."""
    try:
        check_name(kind, name, known)
    except ValueError as error:
        example = f"my_module.My{kind.capitalize()}"
        raise ValueError(
            f"{error} For your own {kind}, give its dotted name, such as {example}."
        ) from None


def make_transform(part: Part, options: Options, channels: int, ndim: int) -> geometry.Transform:
    """Build a built-in transform or the user's own, for inputs with these channels and axes."""
    if not is_own(part):
        check_built_in("transform", part, geometry.names())
        return geometry.create(str(part), ndim, **_as_dict("transform", options))
    transform = _build("transform", part, options, channels, ndim)
    if not isinstance(transform, geometry.Transform):
        raise ValueError(
            f"transform={name_of(part)} must give a stn.geometry.Transform, got "
            f"{type(transform).__name__}"
        )
    if transform.ndim != ndim:
        raise ValueError(
            f"transform={name_of(part)} has ndim={transform.ndim}, but the input has {ndim} "
            "spatial axes; give it a parameter named ndim, and pass that to Transform.__init__"
        )
    return transform


@dataclass(frozen=True)
class OwnLocalizer:
    """A factory for the user's localizer, for inputs with these channels and this size."""

    part: Part
    options: Options
    channels: int
    size: tuple[int, ...]

    def __call__(self) -> nn.Module:
        """Build the localizer, and set its `out_features` from a trial run.

        The trial run also initializes lazy layers, so the model is complete when it is returned.
        """
        name, shape = name_of(self.part), (self.channels, *self.size)
        network = _build("localizer", self.part, self.options, self.channels, len(self.size))
        if not isinstance(network, nn.Module):
            raise ValueError(
                f"localizer={name} must give an nn.Module, got {type(network).__name__}"
            )
        modes = {module: module.training for module in network.modules()}
        try:
            with torch.no_grad():
                features = network.eval()(torch.zeros(2, *shape))
        except RuntimeError as error:
            raise ValueError(
                f"localizer={name} cannot take inputs of shape {shape}: {first_line(error)}"
            ) from error
        for module, training in modes.items():
            module.training = training
        if not isinstance(features, Tensor) or features.dim() < 2:
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(
                f"localizer={name} must return features (N, F) or a map (N, F, *spatial), got {got}"
            )
        if not hasattr(network, "out_features"):
            network.out_features = features.shape[1]  # type: ignore[assignment]
        return network


def own_localizer(
    part: Part | None,
    options: Options,
    channels: int,
    size: tuple[int, ...],
    built_in: Collection[str | None] = (None,),
) -> OwnLocalizer | None:
    """Return a factory for the user's localizer, or None if `part` is one of `built_in`."""
    if part is not None and is_own(part):
        return OwnLocalizer(part, options, channels, size)
    if part not in built_in:
        # `create` handles "angle" itself. It is listed here so that the error message names it.
        check_built_in("localizer", part, [*filter(None, built_in), "angle"])
    if _as_dict("localizer", options):
        raise ValueError(
            f"localizer_options={options} is only for your own localizer; remove it, or set "
            "localizer to a dotted name, such as my_module.MyLocalizer"
        )
    return None


def _as_dict(kind: str, options: Options) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise ValueError(f"{kind}_options must be a dict of options, got {options!r}")
    return dict(options or {})


def _build(kind: str, part: Part, options: Options, channels: int, ndim: int) -> object:
    """Call the user's class or function with its options, and the input's facts that it takes."""
    factory = import_callable(kind, part) if isinstance(part, str) else part
    parameters = inspect.signature(factory).parameters
    from_input = {"in_channels": channels, "ndim": ndim}
    given = _as_dict(kind, options)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for key in given:
        if key in from_input and key in parameters:
            raise ValueError(
                f"{kind}_options.{key} comes from the input ({from_input[key]}) and cannot be set"
            )
        if not takes_any:
            check_name(
                f"{name_of(part)} option", key, [p for p in parameters if p not in from_input]
            )
    given |= {key: value for key, value in from_input.items() if key in parameters}
    try:
        inspect.signature(factory).bind(**given)
    except TypeError as error:
        raise ValueError(f"{kind}={name_of(part)} is {error}; set it in {kind}_options") from None
    return factory(**given)
