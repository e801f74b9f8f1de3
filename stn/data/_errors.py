"""The error for input that its user can mend, and helpers that word it."""

import difflib
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any


class InputError(ValueError):
    """A file, name or setting is wrong. Commands print the message without a traceback."""


def unknown(kind: str, name: object, known: Iterable[str], prefix: str = "") -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    options, typed = sorted(known), str(name).lower()

    def likeness(option: str) -> tuple[float, int]:
        ratio = difflib.SequenceMatcher(None, option.lower(), typed).ratio()
        return ratio, sum(a == b for a, b in zip(option.lower(), typed, strict=False))

    nearest = max(options, key=likeness, default="")
    if likeness(nearest)[0] >= 0.55:
        return InputError(f"unknown {kind} '{prefix}{name}'; did you mean '{prefix}{nearest}'?")
    return InputError(f"unknown {kind} '{prefix}{name}'; expected one of: {', '.join(options)}")


def some(items: Sequence[str], limit: int = 10, separator: str = ", ") -> str:
    """The first few items, and how many were left out."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def import_callable(key: str, name: str) -> Callable[..., Any]:
    """The class or function that the config key `key` names as `package.module.Name`."""
    module, _, attribute = name.rpartition(".")
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{key}={name} must be a name such as my_package.my_module.Name")
    try:
        namespace = importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{key}={name} cannot be imported ({error}); install your package, or put its "
            "folder on PYTHONPATH"
        ) from error
    found = getattr(namespace, attribute, None)
    if not callable(found):
        public = [entry for entry in dir(namespace) if not entry.startswith("_")]
        raise unknown(key, attribute, public, prefix=f"{module}.")
    return found
