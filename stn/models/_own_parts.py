"""Building a model's transform or localizer from the model's options.

An option can name either a built-in implementation or a user-defined class or function.
"""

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

# Specifies a transform or localizer in one of three forms: (1) the name of a built-in one, (2) a
# user-defined class or function, or (3) the import path of such a class or function, as in
# "my_module.MyLocalizer".
Part = str | Callable[..., nn.Module]
Options = Mapping[str, Any] | None

# Only these model options can name code to import. The `allow` setting, which limits what a
# checkpoint may import, relies on this list being complete.
PART_KEYS = ("transform", "refine", "localizer")


def own_parts(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the entries of `options` that select a user-defined transform or localizer.

    The value of such an entry is an import path, such as "my_module.MyLocalizer".
    """
    return {key: options[key] for key in PART_KEYS if is_dotted_name(options.get(key))}


def is_own(part: object) -> bool:
    return is_dotted_name(part) or inspect.isclass(part) or inspect.isfunction(part)


def name_of(part: Any) -> Any:
    """Return the dotted name of `part` if it is a class or function. Otherwise, return `part`."""
    return dotted_name(part) if is_own(part) and callable(part) else part


def check_built_in(kind: str, name: object, known: Collection[str]) -> None:
    """Raise a ValueError if `name` is not in `known`.

    The message also explains how users can select their own class by its import path.
    """
    try:
        check_name(kind, name, known)
    except ValueError as error:
        example = f"my_module.My{kind.capitalize()}"
        raise ValueError(
            f"{error} For your own {kind}, give its dotted name, such as {example}."
        ) from None


def make_transform(part: Part, options: Options, channels: int, ndim: int) -> geometry.Transform:
    """Build a built-in or user-defined transform.

    `channels` is the number of input channels, and `ndim` is the number of spatial axes.
    """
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
            "spatial axes; add an ndim parameter to the class, and pass it to Transform.__init__"
        )
    return transform


@dataclass(frozen=True)
class OwnLocalizer:
    """Builds a user-defined localizer for inputs of shape (N, `channels`, *`size`)."""

    part: Part
    options: Options
    channels: int
    size: tuple[int, ...]

    def __call__(self) -> nn.Module:
        """Build the localizer, and run it once on zeros to check it and find its `out_features`.

        That forward pass also initializes any lazy layers, so the returned module has all its
        weights.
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
                f"localizer={name} must return features (N, F) or a feature map (N, F, *spatial), "
                f"got {got}"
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
    """Return a factory for the user-defined localizer that `part` specifies.

    If `part` is one of the names in `built_in`, return None instead.
    """
    if part is not None and is_own(part):
        return OwnLocalizer(part, options, channels, size)
    if part not in built_in:
        # Add "angle" to the choices that the error message lists. It is a valid localizer, but it
        # is not in `built_in`, because `stn.models.create` handles it before this function runs.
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
    """Call the user's class or function `part` with `options` as keyword arguments.

    `in_channels` and `ndim` are passed too, if `part` has parameters of those names.
    """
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
