"""Parsing `key=value` arguments without Hydra, for the commands that have no config groups."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from stn._base.errors import InputError, unknown

_BRACKETED = r"\[[^\[\]]*\]"


def _as_list(value: Any) -> Any:
    """Split a string such as `a,b` or `[a,b]` into a list, and return other values unchanged.

    Brackets within an entry are kept with all that they enclose, as in the pattern `t[0-4].png`.
    """
    if not isinstance(value, str):
        return value
    outer = re.fullmatch(rf"\s*\[((?:{_BRACKETED}|[^\[\]])*)\]\s*", value)
    parts = re.findall(rf"(?:{_BRACKETED}|[^,])+", outer[1] if outer else value)
    return [entry for part in parts if (entry := part.strip(" '\""))]


def _as_files(value: Any) -> Any:
    """Split a list of files or patterns, unless the string is one file that looks like a list.

    That is so for an existing path with a comma in its name, and for `[file,1]`, which is how ANTs
    writes the inverse of a transform.
    """
    is_one_file = isinstance(value, str) and (
        os.path.exists(os.path.expanduser(value)) or re.fullmatch(r"\[[^\[\]]*,\s*[01]\s*\]", value)
    )
    return [value] if is_one_file else _as_list(value)


Text = Annotated[str, Field(min_length=1)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Files = Annotated[list[str], BeforeValidator(_as_files), Field(min_length=1)]
Names = Annotated[Sequence[str], BeforeValidator(_as_list)]
Numbers = Annotated[list[float], BeforeValidator(_as_list)]
Counts = Annotated[list[pydantic.PositiveInt], BeforeValidator(_as_list)]


class Keys(pydantic.BaseModel):
    """The base class for a command's `key=value` options and their defaults.

    The docstring of a subclass is printed as that command's `--help` text.
    """

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True)
    command: ClassVar[str]

    overwrite: bool = False

    @classmethod
    def read(cls, arguments: Sequence[str]) -> dict[str, Any]:
        """Parse `key=value` arguments into a dict with an entry for every key of the command.

        A key that is not given gets its default, or None if it has no default.
        """
        given: dict[str, str] = {}
        for argument in arguments:
            key, equals, text = argument.lstrip("+").partition("=")
            if not equals or key.startswith("-"):
                raise InputError(
                    f"stn {cls.command} does not take '{argument}'; write settings as "
                    f"key=value, and see `stn {cls.command} --help` for the keys"
                )
            if not text or key in given:
                raise InputError(f"{key}= is given twice" if text else f"{key}= has no value")
            given[key] = text[1:-1] if re.fullmatch(r"'.*'|\".*\"", text) else text
        cls._check_known(given)
        values = {}
        for key, field in cls.model_fields.items():
            if given.get(key, "null") == "null":
                values[key] = None if field.is_required() else field.get_default()
                continue
            adapter: Any = pydantic.TypeAdapter(field.rebuild_annotation())
            try:
                values[key] = adapter.validate_python(given[key])
            except pydantic.ValidationError as error:
                raise _wrong_value(key, given[key], error) from error
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values` and return them as an instance. A key set to None gets its default."""
        cls._check_known(values)
        try:
            return cls.model_validate({k: v for k, v in values.items() if v is not None})
        except pydantic.ValidationError as error:
            if missing := [f"{e['loc'][0]}=" for e in error.errors() if e["type"] == "missing"]:
                raise InputError(f"stn {cls.command} needs {' and '.join(missing)}") from error
            key = str(error.errors()[0]["loc"][0])
            raise _wrong_value(key, values[key], error) from error

    @classmethod
    def _check_known(cls, values: Mapping[str, Any]) -> None:
        for key in values:
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)


def _wrong_value(key: str, value: object, error: pydantic.ValidationError) -> InputError:
    return InputError(f"{key}={value}: {error.errors()[0]['msg'].replace('Input', 'it')}")
