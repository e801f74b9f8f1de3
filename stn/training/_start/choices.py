"""The settings that suit photographs, for the keys that a config leaves `auto`.

They were compared on validation data alone, by the method of docs/photographs.md.
"""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import stn.models
from stn._base.configs import defaults_in
from stn.data.spec import AUTO, DataSpec
from stn.models._backbone import gives_maps, own_size
from stn.training._config.auto import Config, settled, with_usual_values
from stn.training._loop.task_data import TaskData

log = logging.getLogger(__name__)

_LARGEST_BACKBONE_SIDE = 224  # a larger one gains little, at a multiple of the time
_SAMPLES_TO_SEE = 50_000  # about two minutes of one core
_FEWEST_EPOCHS, _MOST_EPOCHS, _VALIDATIONS = 12, 240, 4
_FEWEST_TO_PICK_BY = 100  # validation pictures; an epoch picked by 25 was worse than the last
_FEWEST_STEPS = 200
_FINE_TUNING_EPOCHS = 4
_OF_THE_BACKBONE = (
    *("backbone", "pretrained", "freeze", "keep_statistics", "earlier_maps"),
    *("glimpses", "hidden", "dropout", "views"),
)


def is_pretrained(model: Mapping[str, Any]) -> bool:
    return model.get("name") == "st_backbone" and model.get("pretrained") is True


def backbone_size(model: Mapping[str, Any]) -> tuple[int, int] | None:
    """torchvision's ViTs take no other size than their own."""
    if not is_pretrained(model):
        return None
    side = own_size(backbone := str(model.get("backbone", "resnet18")))
    side = side if backbone.startswith("vit_") else min(side, _LARGEST_BACKBONE_SIDE)
    return side, side


def choose_settings(config: Config, data: TaskData) -> Config:
    """The config with no `auto` left."""
    choices: Config = {"data": dict(data.spec)}
    if data.are_photographs:
        goes_on = config.get("init") and config["model"]["name"] == "st_backbone"
        trained = goes_on or is_pretrained(config["model"])
        choices |= _for_backbone(config, data) if trained else _from_nothing(config, data)
    if settled(config, choices)["trainer"].get("max_epochs") == 0:
        choices["data"]["augment"] = None  # nothing will be trained
    chosen = with_usual_values(settled(config, choices))
    _say(chosen, usual=with_usual_values(settled(config, {"data": dict(DataSpec())})))
    return chosen


def _say(chosen: Config, usual: Config) -> None:
    for section in ("data", "model", "optimizer", "trainer"):
        if news := [key for key, value in chosen[section].items() if value != usual[section][key]]:
            shown = (f"{section}.{key}={_as_typed(chosen[section][key])}" for key in news)
            log.info("Chosen from the data: %s", " ".join(shown))
    if chosen["data"].get("test_size") == "val":
        log.info("The data's val split is the test set, and validation is cut from its train split")


def _as_typed(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _from_nothing(config: Config, data: TaskData) -> Config:
    if config.get("init"):
        return {}
    epochs = config["trainer"].get("max_epochs")
    if epochs == AUTO:
        count = len(data.splits["train"])
        epochs = min(max(round(_SAMPLES_TO_SEE / count), _FEWEST_EPOCHS), _MOST_EPOCHS)
        epochs = max(epochs, math.ceil(_FEWEST_STEPS / math.ceil(count / data.spec.batch_size)))
    trainer = {"max_epochs": epochs}
    # A small validation set would pick an early epoch by luck. Callbacks may count on every epoch.
    counts_epochs = config.get("callbacks") or config["trainer"].get("val_check_interval")
    if config["trainer"].get("max_epochs") == AUTO and not counts_epochs:
        validations = _VALIDATIONS if len(data.splits["val"]) >= _FEWEST_TO_PICK_BY else 1
        trainer["check_val_every_n_epoch"] = math.ceil(epochs / validations)
    model = {"normalize": "data", "widths": [16, 32, 64, 96], "average": True}
    optimizer: Config = {}
    if _is_left_alone(config["optimizer"]) and config["model"]["name"] in stn.models.names():
        optimizer |= {"name": "muon", "lr": 1e-2}
    given = config["model"]
    if given.get("transform") == AUTO and given["localizer"] != "heatmap" and not given["start"]:
        # Unbounded, it learns one crop for all pictures, and loses what lies outside.
        model |= {"transform": "attention", "bounds": 0.1, "padding_mode": "reflection"}
        model["glimpse_size"] = data.input_shape[1:]
        optimizer["localizer_lr_scale"] = 0.1
    return {"model": model, "optimizer": optimizer, "trainer": trainer}


def _is_left_alone(optimizer: Mapping[str, Any]) -> bool:
    """A rate, or another of AdamW's arguments, is meant for AdamW."""
    return optimizer["lr"] == AUTO and optimizer.keys() <= {*defaults_in("optimizer/adamw")}


def _for_backbone(config: Config, data: TaskData) -> Config:
    """The head is fitted before any step, and then a frozen backbone has nothing left to learn."""
    usual = stn.models._config_of("st_backbone")
    changed = {key: v for key, v in config["model"].items() if v != usual.get(key)}
    shapes_glimpses = any(
        key not in _OF_THE_BACKBONE and v != "angle" for key, v in changed.items()
    )
    choices: Config = {"model": {} if shapes_glimpses else {"glimpses": 0}}
    model = with_usual_values(settled(config, choices))["model"]
    asks_for_steps = (
        config["optimizer"]["lr"] != AUTO
        or config["data"].get("augment") not in (AUTO, None)
        or config["trainer"].get("max_steps", -1) != -1
    )
    if model["freeze"] and not (model["glimpses"] or model["hidden"] or asks_for_steps):
        choices["trainer"] = {"max_epochs": 0}
        size = tuple(data.input_shape[1:])
        choices["model"]["earlier_maps"] = gives_maps(model["backbone"], size)
    elif not model["freeze"]:
        choices["trainer"] = {"max_epochs": _FINE_TUNING_EPOCHS}
    if config["optimizer"]["lr"] == AUTO and model["hidden"] is None:
        choices["optimizer"] = {"lr": 5e-4, "backbone_lr_scale": 0.05}
        # The head was fitted to the backbone's own batch statistics. Those of the new pictures
        # give it other features, and so low a rate doesn't make up for that.
        choices["model"]["keep_statistics"] = True
    return choices
