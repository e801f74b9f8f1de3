"""Keys whose value is `auto`, which a run settles once it has seen its data."""

import copy
from collections.abc import Mapping
from typing import Any

import stn.models
from stn._base.configs import defaults_in
from stn.data.spec import AUTO

Config = dict[str, Any]

_KEYS = {
    "data": ("image_size", "augment", "test_size"),
    "model": (
        *("normalize", "widths", "average"),
        *("transform", "glimpse_size", "bounds", "padding_mode"),
        *("glimpses", "earlier_maps", "keep_statistics"),
    ),
    "optimizer": ("name", "lr", "localizer_lr_scale", "backbone_lr_scale"),
    "trainer": ("max_epochs", "check_val_every_n_epoch"),
}


def open_keys(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each as its section and its name. The options of a user's own model are its own affair."""
    sections = {name: config[name] for name in _KEYS if isinstance(config.get(name), Mapping)}
    if sections.get("model", {}).get("name") not in stn.models.names():
        sections.pop("model", None)
    return [(name, k) for name, own in sections.items() for k in _KEYS[name] if own.get(k) == AUTO]


def settled(config: Mapping[str, Any], choices: Mapping[str, Any]) -> Config:
    """With the values of `choices`, a config too, for the open keys that it has."""
    result = copy.deepcopy(dict(config))
    for section, key in open_keys(config):
        if key in choices.get(section, {}):
            result[section][key] = choices[section][key]
    return result


def with_usual_values(config: Mapping[str, Any]) -> Config:
    """Those of any other data, for all open keys but the data's own."""
    usual = {
        "optimizer": defaults_in("optimizer/adamw"),
        "trainer": {"check_val_every_n_epoch": 1, **defaults_in("trainer/default")},
    }
    if any(section == "model" for section, _ in open_keys(config)):
        usual["model"] = stn.models._config_of(config["model"]["name"])
    return settled(config, usual)


def as_in_run(config: Mapping[str, Any], saved: Mapping[str, Any]) -> Config:
    """A resumed run chooses nothing again."""
    had = {name: dict.fromkeys(keys) | saved.get(name, {}) for name, keys in _KEYS.items()}
    had["trainer"]["check_val_every_n_epoch"] = saved["trainer"].get("check_val_every_n_epoch", 1)
    return settled(config, had)
