"""The model zoo: ready-made networks that are created by name.

Models take float images (N, C, H, W) or volumes (N, C, D, H, W) with values in [0, 1]. A model's
`task` attribute says what the model returns. A model without that attribute is a classifier.

- "classification": logits of shape (N, classes).
- "sequence": logits of shape (N, steps, classes), for a fixed number of labels per image.
- "registration": the displacement field (N, ndim, *size) that aligns the moving image to the fixed
  image. The input holds the channels of the moving image, followed by those of the fixed image.
- "text": logits of shape (N, steps, classes) for a CTC loss. Class 0 is the blank.
- "keypoints": points of shape (N, stages, points, 2) in normalized coordinates. The last stage is
  the final prediction.
- "clustering": the distance to each cluster's prototype, of shape (N, clusters).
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
    _prototypes,
    _pyramid,
    _recurrent,
    _registration,
    _tutorial,
    _volume,
)
from stn.models._own_parts import PART_KEYS, name_of
from stn.models._parts import LAYER_OPTIONS, Localizer, Traits
from stn.models._wrappers import Upright, Views
from stn.nn import Penalties

__all__ = ["create", "names", "options"]

# Each entry is a class or function that builds a model. It is called with (in_channels, image_size,
# num_classes), followed by the model's options as keyword arguments.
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
        "registration": _registration.AffineDeformableNet,
        "pyramid": _pyramid.CoarseToFineNet,
        "st_crnn": _crnn.RectifiedReader,
        "st_keypoints": _landmarks.AlignedPoints,
        "prototypes": _prototypes.Prototypes,
    },
)


def names() -> list[str]:
    """Return the model names that `create` accepts.

    Examples:
        >>> import stn.models
        >>> "st_cnn" in stn.models.names()
        True
    """
    return _MODELS.names()


def options(name: str) -> dict[str, Any]:
    """Return the options that `create` accepts for a model.

    Args:
        name: One of the names that `names()` returns.

    Returns:
        A dict from the name of each option to its default value.

    Raises:
        ValueError: If `name` is unknown.

    Examples:
        >>> import stn.models
        >>> stn.models.options("st_cnn")["transform"]
        'affine'
    """
    has_layer = "layer" in inspect.signature(_MODELS[name]).parameters
    traits = _traits_of(name)
    common: dict[str, Any] = {"normalize": None} if traits.normalize else {}
    common |= {"views": 1} if traits.views else {}
    model_options: dict[str, Any] = {"localizer": None} if traits.angle else {}
    for key, default in _MODELS.options(name).items():
        if isinstance(default, Localizer):
            model_options |= {
                option: getattr(default, field) for option, field in Localizer.KEYS.items()
            }
        else:
            model_options[key] = default
    return {**model_options, **(LAYER_OPTIONS if has_layer else {}), **common}


def _traits_of(name: str) -> Traits:
    return getattr(_MODELS[name], "traits", Traits())


def _config_of(name: str) -> dict[str, Any]:
    """Return the model's name and default options as the `model` section of a config.

    `penalties`, `transform_options` and `localizer_options` are dicts even if their default is
    None, so that a command-line override can set a single entry in them.
    """
    sections: dict[str, dict[str, Any]] = {"transform_options": {}, "localizer_options": {}}
    sections["penalties"] = dataclasses.asdict(Penalties())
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
    """Create an untrained model.

    Args:
        name: One of the names that `names()` returns, such as "st_cnn".
        in_channels: The number of channels of the input. For a registration model, count the
            channels of both images.
        image_size: The size of the input in pixels, (H, W) or (D, H, W). One number means a square,
            or a cube for "st_3d".
        num_classes: The number of outputs. For classification, it is the number of classes. For
            regression, it is the number of values to predict.
        **settings: Values for any of the options that `options(name)` lists. Use plain numbers,
            strings, lists and dicts. `transform`, `refine` and `localizer` also accept your own
            class or its dotted name, which is imported. The class is called with the entries of
            `transform_options` or `localizer_options` as keyword arguments. It also receives `ndim`
            and `in_channels` if it has parameters of those names.

    Returns:
        The model, in training mode. It takes floats in [0, 1], of shape (N, in_channels,
        *image_size).

    Raises:
        ValueError: If the name or an option is unknown, or a value is invalid.
        OSError: If the weights of a pretrained backbone cannot be downloaded.

    Examples:
        >>> import torch
        >>> import stn.models
        >>> model = stn.models.create("st_cnn", 3, (48, 64), num_classes=5, transform="tps")
        >>> model(torch.rand(2, 3, 48, 64)).shape
        torch.Size([2, 5])
    """
    check_options(name, settings, options(name))
    size = as_size("image_size", image_size, _traits_of(name).ndim)
    check_count("in_channels", in_channels)
    check_count("num_classes", num_classes)
    model_options = {
        key: value for key, value in settings.items() if key not in ("normalize", "views")
    }
    rotates_upright = model_options.get("localizer") == "angle"
    views = check_count("views", settings.get("views", 1))
    if (rotates_upright or views > 1) and len(size) != 2:
        raise ValueError(
            f"the options localizer='angle' and views > 1 need 2D images, got image_size={size}"
        )
    if rotates_upright and not _traits_of(name).angle:
        raise ValueError(f"{name} does not support localizer='angle'; choose another localizer")
    if rotates_upright or "localizer" not in _MODELS.options(name):
        check_name("localizer", model_options.pop("localizer", None) or "angle", ["angle"])
    if isinstance(localizer := _MODELS.options(name).get("localizer"), Localizer):
        chosen = {
            field: model_options.pop(key)
            for key, field in Localizer.KEYS.items()
            if key in model_options
        }
        model_options["localizer"] = dataclasses.replace(localizer, **chosen)
    model: Any = _MODELS[name](in_channels, size, num_classes, **model_options)
    if (setting := settings.get("normalize")) is not None:
        model.normalize_with(setting)
    if views > 1:
        model = Views(model, views)
    if rotates_upright:
        model = Upright(model)
    # Store the arguments on the model, so that any training code can write a checkpoint from which
    # the model can be rebuilt.
    given = {"in_channels": in_channels, "image_size": size, "num_classes": num_classes}
    given |= {key: name_of(settings[key]) for key in PART_KEYS if key in settings}
    description = {"name": name, "options": {**options(name), **settings, **given}}
    vars(model)["_description"] = description
    return model


def __dir__() -> list[str]:
    return __all__
