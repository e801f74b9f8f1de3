"""Resolves each setting to the user's value, a value suggested for the data, or the default.

The user's value takes priority. If the user left a key unset, the suggested value is used. If there
is no suggestion either, the default is used. A key counts as unset if its value is `auto`. An
option of a built-in model also counts as unset if it is absent.
"""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import stn.models
from stn._base.configs import defaults_in
from stn.training._config.schema import PATH_KEYS, Config, Train

AUTO = "auto"

# The keys that may be set to `auto`, with their defaults. The `model` section is not listed here,
# because its defaults come from the signature of the model's constructor.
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
    """Return the validated settings of a run.

    Args:
        given: The user's config, as `compose` returns it.
        suggested: A partial config with suggested values, which are used for unset keys only.
    """
    config, defaults = merge(given, suggested), merge(given)
    # Record in `config["suggested"]` the keys whose suggested value replaced the default. Skip this
    # for a resumed run, which keeps the list from its saved config.
    if not given.get("resume"):
        config["suggested"] = [
            f"{section}.{key}"
            for section, key in _unset_keys(given)
            if config[section][key] != defaults[section][key]
        ]
    config.setdefault("suggested", [])
    data = config.get("data")
    for key in (key.removeprefix("data.") for key in PATH_KEYS) if isinstance(data, dict) else ():
        # Make the paths absolute, so that the run can be resumed and evaluated from any folder.
        if isinstance(path := config["data"].get(key), str) and path:
            config["data"][key] = os.path.abspath(os.path.expanduser(path))
    return Train.parse(config)


def merge(given: Mapping[str, Any], suggested: Mapping[str, Any] | None = None) -> Config:
    """Return a copy of `given` in which each unset key has its suggested or its default value.

    Sections that are absent from `given` stay absent.
    """
    config = copy.deepcopy(dict(given))
    for section, key in _unset_keys(given):
        default = _defaults_of(given, section)[key]
        value = (suggested or {}).get(section, {}).get(key, default)
        if isinstance(default, dict) and isinstance(value, dict):
            user_value = config[section].get(key)
            value = default | value | (user_value if isinstance(user_value, dict) else {})
        config[section][key] = copy.deepcopy(value)
    return config


def preview(given: Mapping[str, Any], suggested: Mapping[str, Any]) -> Config:
    """Return the config that `--cfg` prints.

    If the data is the user's own files, only the `model` section is resolved. `auto` values in the
    other sections are left as they are, because resolving them would require reading the files.
    """
    config = merge(given, suggested)
    if isinstance(given.get("data"), dict) and given["data"].get("name") == "files":
        return {**given, "model": config["model"]}
    return config


def is_unset(given: Mapping[str, Any], key: str) -> bool:
    """Return whether the user left a key unset. `key` is a path such as "data.image_size".

    A key is unset if its value is `auto`. A key of the `model` section is also unset if it is
    absent.
    """
    section, _, name = key.partition(".")
    return given.get(section, {}).get(name, AUTO if section == "model" else None) == AUTO


def _unset_keys(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the section and the name of each key that the user left unset.

    If both the default and the user's value are dicts, as for `model.penalties`, the key is always
    yielded, because the user may have set only some of its entries.
    """
    for section in (*_DEFAULTS, "model"):
        if isinstance(user_value := given.get(section), dict):
            for key, default in _defaults_of(given, section).items():
                is_partly_set = isinstance(default, dict) and isinstance(user_value.get(key), dict)
                if is_partly_set or is_unset(given, f"{section}.{key}"):
                    yield section, key


def _defaults_of(given: Mapping[str, Any], section: str) -> Config:
    if section != "model":
        return _DEFAULTS[section]
    name = given["model"].get("name")
    return stn.models._config_of(name) if name in stn.models.names() else {}
