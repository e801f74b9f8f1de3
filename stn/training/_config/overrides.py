"""Rewrites command-line overrides into the syntax that Hydra expects."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

import stn.tasks
from stn._base.configs import builtin_configs
from stn._base.errors import InputError
from stn.training._config.catalog import GROUPS, config_files
from stn.training._config.schema import TEXT_KEYS

# The maximum nesting depth of a config file or a command-line override. The YAML and Hydra parsers
# are recursive, and overflow Python's stack at about 100 levels of nesting.
_MAX_DEPTH = 32


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def picks_group(override: str) -> bool:
    is_section = override.partition("=")[2].startswith("{")
    return key_of(override) in GROUPS and not is_section


def _tasks_without_config() -> set[str]:
    return {*stn.tasks.names()} - config_files(builtin_configs(), "task").keys()


def expand_own_classes(overrides: Sequence[str]) -> list[str]:
    """Expand `model=package.Class` to `model=custom model.name=package.Class`.

    `data=` and `task=` are expanded in the same way. `task=NAME` is also expanded if NAME is a
    registered task that has no config file.
    """
    expanded = []
    for override in overrides:
        key, value = key_of(override), override.partition("=")[2]
        is_class = re.fullmatch(r"\w+(\.\w+)+", value) and not value.endswith(".yaml")
        has_no_file = key == "task" and value in _tasks_without_config()
        if (key in ("model", "data", "task") and is_class) or has_no_file:
            expanded += [f"{key}=custom", f"{key}.name={value}"]
        else:
            expanded.append(override)
    return expanded


def normalize(override: str, sweep: bool = False) -> str:
    """Rewrite one override for Hydra: quote text values such as paths, and prefix keys with `++`.

    The prefix lets users set any key without typing `+`. This is safe, because the schema rejects
    unknown keys later.
    """
    key, (_, equals, value) = key_of(override), override.partition("=")
    brackets = ((mark in "[{(") - (mark in "]})") for mark in value)
    check_depth(f"the override of {key[:40]}", [*[1] * key.count("."), *brackets])
    if override.startswith("~"):
        return override
    if not equals:
        raise InputError(f"expected key=value, got '{override}'")
    if key in TEXT_KEYS or key in ("hydra.run.dir", "hydra.sweep.dir"):
        several = sweep and key != "output_dir" and not os.path.exists(value)
        # Escape `${`, except in the `hydra.*` keys, whose values may use ${...} interpolation.
        literal = escaped(value) if key in TEXT_KEYS else value
        value = ",".join(map(_quoted, literal.split(",") if several else [literal]))
    if key.startswith("hydra"):
        return f"{override.partition('=')[0]}={value}"
    if not picks_group(override):
        return f"++{key}={value}"
    if key == "logger" and value.startswith("["):
        raise InputError(
            "logger= takes one logger; to log to TensorBoard as well, add tensorboard=true"
        )
    if key in ("callbacks", "logger") and value in ("null", "false", "[]"):
        value = "none"
    return f"{key}={value.removesuffix('.yaml')}"


def escaped(value: Any) -> Any:
    """Escape `${` in a string, or in all strings of a list or dict, to prevent interpolation."""
    return _substitute(r"(\\*)\$\{", r"\1\1\\${", value)


def unescaped(value: Any) -> Any:
    return _substitute(r"(?<!\\)(\\*)\1\\\$\{", r"\1${", value)


def _substitute(pattern: str, replacement: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(pattern, replacement, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute(pattern, replacement, item) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


def check_depth(what: str, steps: Iterable[int]) -> None:
    """Raise an `InputError` if a value is nested too deeply.

    `steps` holds 1 for each list or section that opens, and -1 for each that closes.
    """
    if any(depth > _MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise InputError(f"{what} is nested more than {_MAX_DEPTH} levels deep")


def _quoted(value: str) -> str:
    if value == "null" or re.fullmatch(r"'.*'|\".*\"", value):
        return value
    return QuotedString(value, Quote.single).with_quotes()
