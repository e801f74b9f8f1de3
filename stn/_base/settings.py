"""The kinds of value that keys hold, and pydantic's complaints as one line that names the key."""

import contextlib
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from stn._base.errors import InputError, unknown


def expects(description: str) -> pydantic.WrapValidator:
    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(description) from None

    return pydantic.WrapValidator(validate)


_Number = Annotated[float, Field(allow_inf_nan=False)]
_Whole = Annotated[int, Field(ge=0, lt=2**63)]
_Count = Annotated[_Whole, Field(gt=0)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Time = Annotated[str, Field(pattern=r"^\d+:\d+:\d+:\d+$")] | dict[str, float]

Flag = Annotated[bool, expects("true or false")]
Text = Annotated[str, Field(min_length=1), expects("text (quote it in a file)")]
Count = Annotated[_Count, expects("a positive integer")]
NonNegativeInt = Annotated[_Whole, expects("an integer from 0")]
Seed = Annotated[_Whole, Field(lt=2**32), expects("an integer from 0 to 2**32 - 1")]
Limit = Annotated[_Count | Literal[-1], expects("a positive integer or -1")]
Positive = Annotated[_Number, Field(gt=0), expects("a positive number")]
NotNegative = Annotated[_Number, Field(ge=0), expects("a number from 0")]
ProperFraction = Annotated[_Number, Field(ge=0, lt=1), expects("a number from 0 to below 1")]
Size = Annotated[
    _Count | Annotated[float, Field(gt=0, lt=1)], expects("a share below 1 or a count")
]
Batches = Annotated[_Whole | _Fraction, expects("a count, or a share from 0.0 to 1.0")]
Duration = Annotated[_Time, expects("DD:HH:MM:SS (quote it in a file), or {minutes: 30}")]
Interval = Annotated[
    _Count | Annotated[_Fraction, Field(gt=0)] | _Time,
    expects("a count of batches, a share of an epoch, or DD:HH:MM:SS"),
]
Options = Annotated[dict[str, Any], expects("a section of keys")]
Named = Annotated[str | dict[str, Any], expects("a name, or a section with a name")]
Names = Annotated[
    list[Text],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    expects("a name or a list of names"),
]
_as_heading = pydantic.BeforeValidator(lambda value: str(value) if type(value) is int else value)
Heading = Annotated[str, _as_heading, expects("a column's heading")]
Headings = Annotated[
    list[Heading],
    pydantic.BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    expects("a list of columns' headings"),
]


class Section(pydantic.BaseModel):
    """Checked settings. Text is never taken for a number or a flag."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            raise _worded(cls, faults[0], prefix) from None

    @property
    def others(self) -> dict[str, Any]:
        """The keys that an open section passes on."""
        return dict(self.model_extra or {})


def _worded(section: Any, fault: Any, prefix: str) -> InputError:
    *path, name = map(str, fault["loc"])
    key, got = prefix + ".".join([*path, name]), fault["input"]
    if fault["type"] == "extra_forbidden":
        for part in path:
            section = section.model_fields[part].annotation
        return _stray(name, section, key.removesuffix(name))
    if fault["type"] == "missing" or (got is None and fault["type"] == "value_error"):
        return InputError(f"{key}= is required")
    if fault["type"] in ("model_type", "dict_type"):
        return InputError(f"{key} must be a section of keys, got {got!r}")
    expected = fault["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
    return InputError(f"{key} must be {expected}, got {got!r}")


def _stray(name: str, section: type[Section], prefix: str) -> InputError:
    if name == "experiment":
        return InputError("an experiment file must start with the line: # @package _global_")
    # `lr=` and `epochs=` are right in all but their section.
    for key in keys_of(section, prefix):
        if key.rpartition(".")[2] in (name, f"max_{name}"):
            return InputError(f"unknown key '{prefix}{name}'; did you mean '{key}'?")
    return unknown("key", name, [*section.model_fields, *getattr(section, "groups", ())], prefix)


def keys_of(section: type[Section], prefix: str = "") -> list[str]:
    """Every dotted key."""
    keys = []
    for name, field in section.model_fields.items():
        inner = field.annotation
        nested = isinstance(inner, type) and issubclass(inner, Section)
        keys += keys_of(inner, f"{prefix}{name}.") if nested else [prefix + name]  # type: ignore[arg-type]
    return keys


def check_keys(given: Iterable[str], known: Iterable[str], prefix: str) -> None:
    known = set(known)
    for key in given:
        if key not in known:
            raise unknown("key", key, known, prefix)


_PLAIN = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    type(None): "null",
}


def check_arguments(
    factory: Callable[..., Any],
    options: Mapping[str, Any],
    prefix: str,
    defaults: Mapping[str, Any] | None = None,
) -> None:
    """Check options by the annotations and defaults of what takes them, where those are plain.

    Code from elsewhere may be looser than it says, so of that only the flags are checked.
    """
    parameters = inspect.signature(factory).parameters
    defaults = defaults or {name: each.default for name, each in parameters.items()}
    hints: dict[str, Any] = {}
    with contextlib.suppress(NameError, TypeError):
        hints = typing.get_type_hints(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    strict = factory.__module__.partition(".")[0] in ("stn", "lightning")
    for key, value in options.items():
        hint = hints.get(key, bool if isinstance(defaults.get(key), bool) else Any)
        either = typing.get_origin(hint) in (typing.Union, types.UnionType)
        kinds = set(typing.get_args(hint) if either else [hint])
        if not kinds <= _PLAIN.keys() or not (strict or kinds <= {bool, type(None)}):
            continue
        as_number = type(value) is int and (float in kinds or (bool in kinds and value in (0, 1)))
        if type(value) not in kinds and not as_number and not (value is None and bool in kinds):
            expected = " or ".join(words for kind, words in _PLAIN.items() if kind in kinds)
            raise InputError(f"{prefix}{key} must be {expected}, got {value!r}")
