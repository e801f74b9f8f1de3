"""Types for config values, and conversion of pydantic's errors to one line that names the key."""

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
    """Return a validator that replaces pydantic's error messages with `description`.

    `description` says what value is expected, such as "a positive integer".
    """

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
Text = Annotated[str, Field(min_length=1), expects("text (put it in quotes in a YAML file)")]
Count = Annotated[_Count, expects("a positive integer")]
NonNegativeInt = Annotated[_Whole, expects("an integer of at least 0")]
Seed = Annotated[_Whole, Field(lt=2**32), expects("an integer from 0 to 2**32 - 1")]
Limit = Annotated[_Count | Literal[-1], expects("a positive integer or -1")]
Positive = Annotated[_Number, Field(gt=0), expects("a positive number")]
NotNegative = Annotated[_Number, Field(ge=0), expects("a number of at least 0")]
ProperFraction = Annotated[
    _Number, Field(ge=0, lt=1), expects("a number of at least 0 and below 1")
]
Size = Annotated[
    _Count | Annotated[float, Field(gt=0, lt=1)], expects("a fraction below 1 or a count")
]
Batches = Annotated[_Whole | _Fraction, expects("a count, or a fraction from 0.0 to 1.0")]
Duration = Annotated[_Time, expects("DD:HH:MM:SS (in quotes in a YAML file), or {minutes: 30}")]
Interval = Annotated[
    _Count | Annotated[_Fraction, Field(gt=0)] | _Time,
    expects("a number of batches, a fraction of an epoch, or DD:HH:MM:SS"),
]
Options = Annotated[dict[str, Any], expects("a section of keys")]
Named = Annotated[str | dict[str, Any], expects("a name, or a section with a name")]
Names = Annotated[
    list[Text],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    expects("a name or a list of names"),
]
_as_heading = pydantic.BeforeValidator(lambda value: str(value) if type(value) is int else value)
Heading = Annotated[str, _as_heading, expects("a column name")]
Headings = Annotated[
    list[Heading],
    pydantic.BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    expects("a list of column names"),
]


class Section(pydantic.BaseModel):
    """A validated section of a config. Strings are never converted to numbers or booleans."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = sorted(
                error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"
            )
            raise _to_input_error(cls, problems[0], prefix) from None

    @property
    def others(self) -> dict[str, Any]:
        """The undeclared keys and their values, in a section that allows extra keys."""
        return dict(self.model_extra or {})


def _to_input_error(section: Any, problem: Any, prefix: str) -> InputError:
    *path, name = map(str, problem["loc"])
    key, got = prefix + ".".join([*path, name]), problem["input"]
    if problem["type"] == "extra_forbidden":
        for part in path:
            section = section.model_fields[part].annotation
        return _unknown_key_error(name, section, key.removesuffix(name))
    if problem["type"] == "missing" or (got is None and problem["type"] == "value_error"):
        return InputError(f"{key}= is required")
    if problem["type"] in ("model_type", "dict_type"):
        return InputError(f"{key} must be a section of keys, got {got!r}")
    expected = problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
    return InputError(f"{key} must be {expected}, got {got!r}")


def _unknown_key_error(name: str, section: type[Section], prefix: str) -> InputError:
    if name == "experiment":
        return InputError("an experiment file must start with the line: # @package _global_")
    # Suggest the full key if the user left out its section, as in `lr=` or `epochs=`.
    for key in keys_of(section, prefix):
        if key.rpartition(".")[2] in (name, f"max_{name}"):
            return InputError(f"unknown key '{prefix}{name}'; did you mean '{key}'?")
    return unknown("key", name, [*section.model_fields, *getattr(section, "groups", ())], prefix)


def keys_of(section: type[Section], prefix: str = "") -> list[str]:
    """Return the dotted name of every key in `section` and its nested sections."""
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


_TYPE_DESCRIPTIONS = {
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
    """Check the types of `options` against the annotations and defaults of `factory`.

    An option is checked only if its annotated type is bool, int, float, str, None or a union of
    these. `factory` is the class or function that will receive the options. A factory that is not
    from stn or Lightning may accept more types than its annotations say, so only its boolean
    options are checked.
    """
    parameters = inspect.signature(factory).parameters
    defaults = defaults or {name: each.default for name, each in parameters.items()}
    hints: dict[str, Any] = {}
    with contextlib.suppress(NameError, TypeError):
        hints = typing.get_type_hints(factory.__init__ if isinstance(factory, type) else factory)  # type: ignore[misc]
    strict = factory.__module__.partition(".")[0] in ("stn", "lightning")
    for key, value in options.items():
        hint = hints.get(key, bool if isinstance(defaults.get(key), bool) else Any)
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        kinds = set(typing.get_args(hint) if is_union else [hint])
        if not kinds <= _TYPE_DESCRIPTIONS.keys() or not (strict or kinds <= {bool, type(None)}):
            continue
        as_number = type(value) is int and (float in kinds or (bool in kinds and value in (0, 1)))
        if type(value) not in kinds and not as_number and not (value is None and bool in kinds):
            expected = " or ".join(
                words for kind, words in _TYPE_DESCRIPTIONS.items() if kind in kinds
            )
            raise InputError(f"{prefix}{key} must be {expected}, got {value!r}")
