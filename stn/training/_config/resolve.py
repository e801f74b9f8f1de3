"""The one rule for settings: what the user set, else what the data suggests, else the default.

A key is not set if its value is `auto`. A zoo model's option is also not set if it is absent.
"""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import stn.models
from stn._base.configs import defaults_in
from stn.training._config.schema import PATH_KEYS, Config, Train

AUTO = "auto"

# The keys that may be `auto`, with their defaults. Those of a model are in its signature.
_DEFAULTS: dict[str, Config] = {
    "data": {
        "test_size": defaults_in("data/_common")["test_size"],
        **dict.fromkeys(("image_size", "augment", "group", "group_column")),
    },
    "optimizer": {
        key: defaults_in("optimizer/adamw")[key]
        for key in ("name", "lr", "localizer_lr_scale", "backbone_lr_scale")
    },
    "trainer": {"max_epochs": 12, "check_val_every_n_epoch": 1},
    "save": {"keep": "best"},
}


def resolve(given: Mapping[str, Any], suggested: Mapping[str, Any] | None = None) -> Train:
    """Return the checked settings of a run.

    Args:
        given: what the user set, as `compose` returns it.
        suggested: values for some keys, in the layout of a config.
    """
    config, defaults = merge(given, suggested), merge(given)
    if not given.get("resume"):  # a resumed run keeps the list that it began with
        config["suggested"] = [
            f"{section}.{key}"
            for section, key in _open_keys(given)
            if config[section][key] != defaults[section][key]
        ]
    config.setdefault("suggested", [])
    data = config.get("data")
    for key in (key.removeprefix("data.") for key in PATH_KEYS) if isinstance(data, dict) else ():
        # So that the run can be resumed and evaluated from any folder.
        if isinstance(path := config["data"].get(key), str) and path:
            config["data"][key] = os.path.abspath(os.path.expanduser(path))
    return Train.parse(config)


def merge(given: Mapping[str, Any], suggested: Mapping[str, Any] | None = None) -> Config:
    """Return `given`, which may lack whole sections, with a value for each key that is not set."""
    config = copy.deepcopy(dict(given))
    for section, key in _open_keys(given):
        default = _defaults_of(given, section)[key]
        value = (suggested or {}).get(section, {}).get(key, default)
        if isinstance(default, dict) and isinstance(value, dict):
            own = config[section].get(key)
            value = default | value | (own if isinstance(own, dict) else {})
        config[section][key] = copy.deepcopy(value)
    return config


def preview(given: Mapping[str, Any], suggested: Mapping[str, Any]) -> Config:
    """The config for `--cfg`. For a user's files, `auto` stays, as they would have to be read."""
    config = merge(given, suggested)
    if isinstance(given.get("data"), dict) and given["data"].get("name") == "files":
        return {**given, "model": config["model"]}
    return config


def is_open(given: Mapping[str, Any], key: str) -> bool:
    """Whether the user has left this dotted key to a suggestion or to its default."""
    section, _, name = key.partition(".")
    return given.get(section, {}).get(name, AUTO if section == "model" else None) == AUTO


def _open_keys(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each as its section and its name. A model's section of penalties may be partly set."""
    for section in (*_DEFAULTS, "model"):
        if isinstance(own := given.get(section), dict):
            for key, default in _defaults_of(given, section).items():
                is_partly_set = isinstance(default, dict) and isinstance(own.get(key), dict)
                if is_partly_set or is_open(given, f"{section}.{key}"):
                    yield section, key


def _defaults_of(given: Mapping[str, Any], section: str) -> Config:
    if section != "model":
        return _DEFAULTS[section]
    name = given["model"].get("name")
    return stn.models._config_of(name) if name in stn.models.names() else {}
