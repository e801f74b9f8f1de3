"""The package's public exception and warning classes, and helpers for error messages."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """Raised when a file, a name or a setting that the user provided is invalid.

    The `stn` commands print its message without a traceback.
    """


class FallbackWarning(UserWarning):
    """Warns that native code is unavailable for a device, so a slower implementation is used."""


def unknown(kind: str, name: object, known: Iterable[str], prefix: str = "") -> InputError:
    """Return an error for a name that is not in `known`, suggesting the closest known name."""
    options, typed = sorted(known), str(name).lower()

    def similarity(option: str) -> tuple[float, int]:
        ratio = difflib.SequenceMatcher(None, option.lower(), typed).ratio()
        return ratio, sum(a == b for a, b in zip(option.lower(), typed, strict=False))

    nearest = max(options, key=similarity, default="")
    if similarity(nearest)[0] >= 0.55:
        return InputError(f"unknown {kind} '{prefix}{name}'; did you mean '{prefix}{nearest}'?")
    return InputError(f"unknown {kind} '{prefix}{name}'; expected one of: {', '.join(options)}")


def list_briefly(items: Sequence[str], limit: int = 10, separator: str = ", ") -> str:
    """Join the first `limit` items into a string that also says how many were omitted."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *rest])


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
