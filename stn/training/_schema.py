"""Which keys a config may have, what they may hold, and which may change on resume."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from stn.data._errors import InputError, some, unknown

Config = dict[str, Any]


class Rule(NamedTuple):
    expected: str
    holds: Callable[[Any], bool]

    def or_null(self) -> "Rule":
        return Rule(f"{self.expected} or null", lambda v: v is None or self.holds(v))


def _number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _one_of(*options: str) -> Rule:
    return Rule(f"one of {', '.join(options)}", lambda v: v in options)


FLAG = Rule("true or false", lambda v: isinstance(v, bool))
TEXT = Rule("text (quote it in a file)", lambda v: isinstance(v, str) and v != "")
COUNT = Rule("a positive integer", lambda v: type(v) is int and v > 0)
WHOLE = Rule("an integer from 0", lambda v: type(v) is int and v >= 0)
SEED = Rule("an integer from 0 to 2**32 - 1", lambda v: WHOLE.holds(v) and v < 2**32)
LIMIT = Rule("a positive integer or -1", lambda v: COUNT.holds(v) or v == -1).or_null()
POSITIVE = Rule("a positive number", lambda v: _number(v) and v > 0)
NOT_NEGATIVE = Rule("a number from 0", lambda v: _number(v) and v >= 0)
SHARE = Rule("a number from 0 to below 1", lambda v: _number(v) and 0 <= v < 1)
SIZE = Rule("a share below 1 or a count", lambda v: COUNT.holds(v) or (SHARE.holds(v) and v > 0))
SECTION = Rule("a section of keys", lambda v: isinstance(v, dict))
NAMED = Rule("a name, or a section with a name", lambda v: isinstance(v, str | dict)).or_null()
NAMES = Rule(
    "a name or a list of names",
    lambda v: isinstance(v, str) or (isinstance(v, list) and all(map(TEXT.holds, v))),
)
FREE = Rule("anything", lambda v: True)  # checked where it is used

DATA = {
    "name": FREE,
    "batch_size": COUNT,
    "eval_batch_size": COUNT,
    "num_workers": WHOLE,
    "val_size": SIZE,
    "test_size": SIZE,
    "split_seed": SEED,
    "limit": COUNT.or_null(),
    "distortion": NAMED,
    "augment": NAMED,
}
SOURCE = {
    "root": TEXT.or_null(),
    "labels": TEXT.or_null(),
    "download": FLAG,
    "skip_unreadable": FLAG,
    "mirrors": NAMES,
    "timeout": POSITIVE,
    "cache_mb": NOT_NEGATIVE,
    "options": SECTION.or_null(),
}
OPTIMIZER = {
    "name": FREE,
    "lr": POSITIVE,
    "localizer_lr_scale": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    "schedule": _one_of("one_cycle", "cosine", "step", "constant"),
    "warmup": SHARE,
}
_SECTIONS = {
    "loss": {"label_smoothing": SHARE, "penalty_weight": NOT_NEGATIVE},
    "save": {"every_seconds": POSITIVE.or_null(), "every_steps": COUNT.or_null()},
}
_OPENS_CHECKPOINT = {"checkpoint": TEXT, "allow": NAMES}
_COMMANDS = {
    "train": {
        **dict.fromkeys(["data", "model", "optimizer", "trainer", "loss", "save"], SECTION),
        **dict.fromkeys(["channels_last", "tensorboard", "pictures"], FLAG),
        "seed": SEED,
        "output_dir": TEXT.or_null(),
        "resume": TEXT.or_null(),
        "init": TEXT.or_null(),
        "compile": Rule("true, false or a backend", lambda v: isinstance(v, bool | str)),
    },
    "eval": {
        **_OPENS_CHECKPOINT,
        "trainer": SECTION,
        "split": _one_of("train", "val", "test", "all").or_null(),
        "output_dir": TEXT.or_null(),
        "mistakes": WHOLE,
        "seed": SEED,
    },
    "predict": {
        **_OPENS_CHECKPOINT,
        **dict.fromkeys(["output", "transforms", "straightened", "layout"], TEXT.or_null()),
        "input": TEXT,
        "skip_unreadable": FLAG,
        "batch_size": COUNT,
        "device": TEXT,
    },
    "export": {**_OPENS_CHECKPOINT, "output": TEXT, "opset": COUNT, "tolerance": POSITIVE},
}
# Accepted beside the keys above. An experiment is chosen, but leaves no key of that name.
_ALSO_KNOWN = {"train": ["experiment"], "eval": ["data"]}

# Their values are taken literally on the command line.
PATH_KEYS = ("data.root", "data.labels")
TEXT_KEYS = frozenset(
    [
        *PATH_KEYS,
        *("data.path_column", "data.label_column", "output_dir", "resume", "checkpoint"),
        *("init", "input", "output", "transforms", "straightened"),
    ]
)

# Settings that say where and how fast a run happens, and not what it learns.
INCIDENTAL = (
    *("output_dir", "resume", "tensorboard", "pictures", "compile", "save"),
    *("data.num_workers", "data.eval_batch_size", "data.cache_mb", "data.skip_unreadable"),
    *("data.download", "data.mirrors", "data.timeout"),
    *("trainer.accelerator", "trainer.strategy", "trainer.profiler"),
    *("trainer.log_every_n_steps", "trainer.enable_progress_bar"),
)
# The data and the number of processes are compared with the checkpoint instead.
_RESUMABLE = (
    *INCIDENTAL,
    *PATH_KEYS,
    *("trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
    *("trainer.devices", "trainer.num_nodes", "trainer.gradient_clip_val"),
    *("optimizer.lr", "optimizer.localizer_lr_scale", "optimizer.weight_decay"),
)


def check_section(
    section: Mapping[str, Any],
    required: Mapping[str, Rule],
    prefix: str = "",
    optional: Iterable[str] = (),
    optional_rules: Mapping[str, Rule] | None = None,
) -> None:
    known = {*required, *optional}
    for key in section:
        if key not in known:
            raise unknown("key", key, known, prefix)
    for key, rule in {**(optional_rules or {}), **required}.items():
        if key in section and rule.holds(section[key]):
            continue
        if key in required and section.get(key) is None and rule is not SECTION:
            raise InputError(f"{prefix}{key}= is required")
        if key in section or key in required:
            raise InputError(f"{prefix}{key} must be {rule.expected}, got {section.get(key)!r}")


def checked(config: Mapping[str, Any], command: str) -> Config:
    """A plain copy of a command's config. Model, data, optimizer and trainer check their own."""
    plain = to_builtins(config)
    if command == "train":
        plain.setdefault("init", None)
    for key in plain:
        if key not in _COMMANDS[command] and not (command == "eval" and key == "data"):
            raise _stray(key, plain, [*_COMMANDS[command], *_ALSO_KNOWN.get(command, ())])
    check_section(plain, _COMMANDS[command], optional=_ALSO_KNOWN.get(command, ()))
    for name in _SECTIONS.keys() & plain.keys():
        check_section(plain[name], _SECTIONS[name], f"{name}.")
    return plain


def _stray(key: str, config: Config, known: list[str]) -> InputError:
    if key == "experiment":
        return InputError("an experiment file must start with the line: # @package _global_")
    # `lr=` and `epochs=` are right in all but their section.
    for path in flatten(config):
        if "." in path and path.rpartition(".")[2] in (key, f"max_{key}"):
            return InputError(f"unknown key '{key}'; did you mean '{path}'?")
    return unknown("key", key, known)


def to_builtins(value: Any) -> Any:
    """Only these types survive `torch.load(weights_only=True)`."""
    if isinstance(value, Mapping):
        return {str(key): to_builtins(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [to_builtins(item) for item in value]
    raise InputError(f"a config holds numbers, text, lists and sections, not {value!r}")


def flatten(config: Mapping[str, Any], prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def without(flat: Config, keys: Iterable[str]) -> Config:
    """A flat config less the given keys and sections."""
    prefixes = tuple(f"{key}." for key in keys)
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(prefixes)}


def check_resumable(saved: Config, config: Config) -> None:
    old, new = (without(flatten(each), _RESUMABLE) for each in (saved, config))
    changes = [
        f"{key} from {old.get(key)} to {new.get(key)}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise InputError(
            f"a resumed run cannot change {some(changes, 3)}; resume= alone continues with the "
            "saved settings, of which the length and the learning rates may change"
        )
