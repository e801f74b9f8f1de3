"""The error and the warning that users may catch, and helpers that word them."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """A file, name or setting is wrong. Commands print the message without a traceback."""


class FallbackWarning(UserWarning):
    """Native code should have served a device, but something slower has to."""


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


def list_briefly(items: Sequence[str], limit: int = 10, separator: str = ", ") -> str:
    """The first few items, and how many were left out."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
