"""Finds the settings in which groups of runs differ, and gives them readable names."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import stn.models
from stn.cli._compare.runs import SeedGroup
from stn.training._config.changes import settings_except
from stn.training._config.schema import PATH_KEYS

_WORDS = {"lr": "learning rate", "val": "validation"}
_WORDS |= {word.lower(): word for word in ("F1", "MAE", "MSE", "RMSE", "R2")}


class Differences(NamedTuple):
    """The settings that are not the same in all the compared groups of training runs.

    Attributes:
        columns: Maps each config key whose value differs between the groups to a list with each
            group's value, as text. The list holds None for a group that has no value for the key.
        specific: The settings that only some models, data sets or optimizers have, and that have
            the same value in every group that has them. They are shown in a note instead of a
            column. This dict maps a description such as "model=st_cnn" to those settings.
    """

    columns: dict[str, list[str | None]]
    specific: dict[str, dict[str, str]]

    def labels(self, *, full_keys: bool = False) -> list[str]:
        """Return one label per group of runs, with the settings that differ as `key=value`."""
        keys = list(self.columns)
        names = [_without_name(key) for key in keys] if full_keys else short_names(keys)
        return [
            " ".join(
                f"{n}={value}" for n, value in zip(names, row, strict=True) if value is not None
            )
            or "default"
            for row in zip(*self.columns.values(), strict=True)
        ]


def find_differences(groups: list[SeedGroup]) -> Differences:
    columns, specific = {}, dict[str, dict[str, str]]()
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    # Put the `model.*` settings first, because they matter most in the comparison table.
    for key in sorted(keys, key=lambda key: not key.startswith("model.")):
        holders = [group for group in groups if key in group.settings]
        value, section = holders[0].settings[key], key.partition(".")[0]
        kinds = list(dict.fromkeys(group.settings.get(f"{section}.name") for group in holders))
        # A key may have its default value in one model and be unset in another model. Do not report
        # that as a difference, because the different model names already imply it.
        is_default = all(_is_default(key, value, kind) for kind in kinds)
        compared = [
            group
            for group in groups
            if group.settings.get(f"{section}.name") in kinds
            or (not is_default and _has_option(group, key))
        ]
        if any(group.settings.get(key) != value for group in compared):
            columns[key] = _column(key, groups)
        elif len(holders) < len(groups) and not is_default:
            owner = f"{section}={', '.join(map(str, kinds))}"
            specific.setdefault(owner, {})[key.partition(".")[2]] = _as_text(value)
    return Differences(columns or {"model.name": _column("model.name", groups)}, specific)


def _has_option(group: SeedGroup, key: str) -> bool:
    """Return whether the group's config has the option `key`, even if its value is None.

    Only the first two components of `key` are checked: `model.penalties.scale` counts as present if
    the config has `model.penalties`.
    """
    section, _, option = key.partition(".")
    values = group.runs[0].config.get(section)
    return isinstance(values, Mapping) and option.partition(".")[0] in values


def _is_default(key: str, value: Any, model: Any) -> bool:
    """Return whether `model` is a built-in model, and `value` is its default for `key`."""
    if not key.startswith("model.") or model not in stn.models.names():
        return False
    return settings_except({"model": stn.models._config_of(model)}, ()).get(key) == value


def _column(key: str, groups: list[SeedGroup]) -> list[str | None]:
    cells = [_as_text(g.settings[key]) if key in g.settings else None for g in groups]
    if key not in PATH_KEYS:
        return cells
    # The paths are absolute. Shorten them by removing the parent folders that all of them share.
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(cell)) for cell in cells if cell])
    return [cell and os.path.relpath(cell, shared) for cell in cells]


def _as_text(value: Any) -> str:
    """Format a value as it would be typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_text(item)}" for key, item in value.items()) + "}"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _without_name(key: str) -> str:
    return key.removesuffix(".name").removesuffix("._target_")


def short_names(keys: list[str]) -> list[str]:
    """Shorten each key by removing its section, so that `optimizer.lr` becomes `lr`.

    Keys that would get the same short name are left unchanged.
    """
    short = [_without_name(key).split(".", 1)[-1] for key in keys]
    return [name if short.count(name) == 1 else key for name, key in zip(short, keys, strict=True)]


def heading(name: str) -> str:
    """Convert the name of a setting or metric to words, as in "Validation macro F1"."""
    words = " ".join(_WORDS.get(word, word) for word in name.replace(".", "_").split("_") if word)
    return words[:1].upper() + words[1:]
