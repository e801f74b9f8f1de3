"""The settings that the data suggests. Each function is pure, and returns a partial config.

`given` is always what the user set. A suggestion for a key that is set there has no effect.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import stn.models
from stn._automation import backbones
from stn._base.configs import defaults_in
from stn.training._config.resolve import AUTO, is_open
from stn.training._config.schema import Config

Given = Mapping[str, Any]

_SAMPLES_TO_SEE = 50_000  # about a minute on two cores
_FEWEST_EPOCHS, _MOST_EPOCHS = 12, 240
_FEWEST_STEPS = 200
_VALIDATIONS = 10
_FEWEST_TO_PICK_BY = 100  # validation images; an epoch picked by 25 was worse than the last epoch
_FINE_TUNING_EPOCHS = 4
# The options of `st_backbone` that don't describe its transformer.
_BACKBONE_OPTIONS = (
    *("name", "backbone", "pretrained", "freeze", "keep_statistics", "earlier_maps"),
    *("glimpses", "hidden", "dropout", "views"),
)


class ImageFacts(NamedTuple):
    """What is known about classes of image files once they have been read and split."""

    size: tuple[int, ...]
    training_samples: int
    validation_samples: int
    batch_size: int


def suggested_before_reading(given: Given) -> Config:
    """For the bundled digits: a small network that is quick to straighten them."""
    data, model = (given.get(section) for section in ("data", "model"))
    if not (given.get("recipe") and isinstance(data, dict) and data.get("name") == "mnist_sample"):
        return {}
    options: Config = {}
    name = model.get("name") if isinstance(model, dict) else None
    if name in ("cnn", "st_cnn"):
        options["widths"] = [16, 32]
    if name == "st_cnn":
        options |= {"transform": "similarity", "start": 0.7, "glimpse_size": 20}
        options["localizer_widths"] = [16, 32, 64]
        # The first teaches the angle. The second keeps the angle that all digits share upright.
        options["penalties"] = {"equivariance": 3.0, "identity": 0.05}
    return {"model": options, "trainer": {"max_epochs": 7}}


def suggested_for_images(given: Given, facts: ImageFacts) -> Config:
    """The model, the optimizer and the length. They were compared on held-out training images."""
    model = given["model"]
    if not given.get("recipe"):
        return {}
    if backbones.is_pretrained(model) or (given.get("init") and model["name"] == "st_backbone"):
        return _for_trained_backbone(given, facts)
    return {} if given.get("init") else _for_new_network(given, facts)


def _for_new_network(given: Given, facts: ImageFacts) -> Config:
    model, optimizer = given["model"], given["optimizer"]
    suggested: Config = {"model": {}, "optimizer": {}, **_length(given, facts)}
    # A learning rate that the user set, or another of AdamW's arguments, is meant for AdamW.
    has_adamw_options = optimizer.keys() - defaults_in("optimizer/adamw").keys()
    is_unset = is_open(given, "optimizer.name") and is_open(given, "optimizer.lr")
    if is_unset and not has_adamw_options and model["name"] in stn.models.names():
        suggested["optimizer"] |= {"name": "muon", "lr": 1e-2}
    if model["name"] in ("cnn", "st_cnn"):
        suggested["model"] |= {"normalize": "data", "widths": [16, 32, 64, 96], "average": True}
    places_window = model.get("localizer") == "heatmap" or model.get("start")
    if model["name"] == "st_cnn" and is_open(given, "model.transform") and not places_window:
        # Without bounds, it learns one crop for all images, and loses what lies outside that.
        suggested["model"] |= {"transform": "attention", "bounds": 0.1}
        suggested["model"] |= {"padding_mode": "reflection", "glimpse_size": list(facts.size)}
        suggested["optimizer"]["localizer_lr_scale"] = 0.1
    return suggested


def _length(given: Given, facts: ImageFacts) -> Config:
    if not is_open(given, "trainer.max_epochs"):
        return {}
    epochs = round(_SAMPLES_TO_SEE / facts.training_samples)
    epochs = min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)
    steps_per_epoch = math.ceil(facts.training_samples / facts.batch_size)
    epochs = max(epochs, math.ceil(_FEWEST_STEPS / steps_per_epoch))
    suggested: Config = {"trainer": {"max_epochs": epochs}}
    # Callbacks such as early stopping count on a validation after every epoch, and on its choice.
    if not (given.get("callbacks") or given["trainer"].get("val_check_interval")):
        suggested["trainer"]["check_val_every_n_epoch"] = math.ceil(epochs / _VALIDATIONS)
        if facts.validation_samples < _FEWEST_TO_PICK_BY:
            suggested["save"] = {"keep": "last"}
    return suggested


def _for_trained_backbone(given: Given, facts: ImageFacts) -> Config:
    """The head is fitted before any step, and then a frozen backbone has nothing left to learn."""
    own = {key: value for key, value in given["model"].items() if value != AUTO}
    transformer_options = own.keys() - {*_BACKBONE_OPTIONS}
    if own.get("localizer") == "angle":  # which wraps the model, and is no part of its transformer
        transformer_options -= {"localizer"}
    options: Config = {} if transformer_options else {"glimpses": 0}
    model = stn.models.options("st_backbone") | options | own
    suggested: Config = {"model": options}
    asks_for_steps = (
        not is_open(given, "optimizer.lr")
        or given["data"].get("augment") not in (AUTO, None)
        or given["trainer"].get("max_steps") not in (None, -1)
    )
    if not model["freeze"]:
        suggested["trainer"] = {"max_epochs": _FINE_TUNING_EPOCHS}
    elif not (model["glimpses"] or model["hidden"] or asks_for_steps):
        suggested["trainer"] = {"max_epochs": 0}
        options["earlier_maps"] = backbones.gives_maps(model["backbone"], facts.size)
    if is_open(given, "optimizer.lr") and model["hidden"] is None:
        suggested["optimizer"] = {"lr": 5e-4, "backbone_lr_scale": 0.05}
        # The head was fitted to the backbone's own batch statistics. Those of the new images
        # would give it other features, and so low a learning rate doesn't make up for that.
        options["keep_statistics"] = True
    return suggested
