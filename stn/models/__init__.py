"""The model zoo.

Models take float images (N, C, H, W) or volumes (N, C, D, H, W) in [0, 1]. A model's `task`
says what it returns; one without that attribute is a classifier.

- "classification": logits (N, classes).
- "sequence": logits (N, steps, classes).
- "registration": the moving image, aligned to the fixed one that follows it along the channels;
  or the field (N, ndim, *size) that aligns it.
- "text": logits (N, steps, classes) for CTC, with the blank first.
- "keypoints": normalized points (N, stages, points, 2); the last stage is the answer.
"""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from torch import nn

from stn._base.checks import SizeLike, as_size, check_count, check_name, check_options
from stn._base.registry import Registry
from stn.models import (
    _backbone,
    _crnn,
    _inverse_compositional,
    _jaderberg,
    _landmarks,
    _polar,
    _pyramid,
    _recurrent,
    _registration,
    _tutorial,
    _volume,
)
from stn.models._parts import LAYER_OPTIONS, Localizer, Traits
from stn.models._wrappers import Upright, Views
from stn.nn import Penalties

__all__ = ["create", "names", "options"]

# Each takes (in_channels, image_size, num_classes), then its options by keyword.
_MODELS = Registry[nn.Module](
    "model",
    {
        "tutorial": _tutorial.Tutorial,
        "fcn": _jaderberg.fcn,
        "cnn": _jaderberg.cnn,
        "st_fcn": _jaderberg.st_fcn,
        "st_cnn": _jaderberg.st_cnn,
        "multi_st": _jaderberg.multi_st,
        "ic_stn": _inverse_compositional.ic_stn,
        "polar": _polar.polar,
        "recurrent_st": _recurrent.RecurrentTransformer,
        "st_backbone": _backbone.GlimpseBackbone,
        "st_3d": _volume.st_3d,
        "registration": _registration.Registration,
        "pyramid": _pyramid.Pyramid,
        "st_crnn": _crnn.RectifiedReader,
        "st_keypoints": _landmarks.AlignedPoints,
    },
)


def names() -> list[str]:
    """The names that `create` takes."""
    return _MODELS.names()


def options(name: str) -> dict[str, Any]:
    """A model's options, with their defaults."""
    has_layer = "layer" in inspect.signature(_MODELS[name]).parameters
    traits = _traits_of(name)
    common: dict[str, Any] = {"normalize": None} if traits.normalize else {}
    common |= {"views": 1} if traits.views else {}
    own: dict[str, Any] = {"localizer": None} if traits.angle else {}
    for key, default in _MODELS.options(name).items():
        if isinstance(default, Localizer):
            own |= {option: getattr(default, field) for option, field in Localizer.KEYS.items()}
        else:
            own[key] = default
    return {**own, **(LAYER_OPTIONS if has_layer else {}), **common}


def _traits_of(name: str) -> Traits:
    return getattr(_MODELS[name], "traits", Traits())


def _config_of(name: str) -> dict[str, Any]:
    """The same as a config's section, in which single penalties and options can be set."""
    sections = {"transform_options": {}, "penalties": dataclasses.asdict(Penalties())}
    config: dict[str, Any] = {"name": name}
    for key, value in options(name).items():
        if key in sections:
            value = sections[key] | dict(value or {})
        config[key] = list(value) if isinstance(value, tuple) else value
    return config


def _task_of(name: str, settings: dict[str, Any]) -> str:
    """Return the model's task without building the model."""
    return "sequence" if settings.get("steps") else getattr(_MODELS[name], "task", "classification")


def create(
    name: str,
    in_channels: int = 1,
    image_size: SizeLike = 28,
    num_classes: int = 10,
    **settings: Any,
) -> nn.Module:
    """Build an untrained model.

    Args:
        name: one of `names`.
        in_channels: of the input. For `registration`, those of both images together.
        image_size: one number for a square (a cube for `st_3d`), or (H, W), or (D, H, W).
        num_classes: how many logits, or numbers, to return.
        settings: plain values for any of `options(name)`.
    """
    check_options(name, settings, options(name))
    size = as_size("image_size", image_size, _traits_of(name).ndim)
    check_count("in_channels", in_channels)
    check_count("num_classes", num_classes)
    own = {key: value for key, value in settings.items() if key not in ("normalize", "views")}
    finds_angle = own.get("localizer") == "angle"
    views = check_count("views", settings.get("views", 1))
    if (finds_angle or views > 1) and len(size) != 2:
        raise ValueError(
            f"localizer='angle' and views rotate 2D images, got an image_size of {size}"
        )
    if finds_angle or "localizer" not in _MODELS.options(name):
        check_name("localizer", own.pop("localizer", None) or "angle", ["angle"])
    if isinstance(localizer := _MODELS.options(name).get("localizer"), Localizer):
        chosen = {field: own.pop(key) for key, field in Localizer.KEYS.items() if key in own}
        own["localizer"] = dataclasses.replace(localizer, **chosen)
    model: Any = _MODELS[name](in_channels, size, num_classes, **own)
    if (setting := settings.get("normalize")) is not None:
        model.normalize_with(setting)
    if views > 1:
        model = Views(model, views)
    if finds_angle:
        model = Upright(model)
    # So that a checkpoint can say how to build it again, whoever trains it.
    given = {"in_channels": in_channels, "image_size": size, "num_classes": num_classes}
    description = {"name": name, "options": {**options(name), **settings, **given}}
    vars(model)["_description"] = description
    return model


def __dir__() -> list[str]:
    return __all__
