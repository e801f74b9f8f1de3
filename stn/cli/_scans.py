"""From the command line to `stn register` and `stn apply`."""

import inspect
from collections.abc import Sequence
from typing import Any

import pydantic
import torch

from stn._base.errors import InputError, unknown
from stn.cli._scan_keys import ApplyKeys, Keys, RegisterKeys


def run(command: str, arguments: Sequence[str]) -> int:
    kind = RegisterKeys if command == "register" else ApplyKeys
    if not arguments or {"-h", "--help"} & set(arguments):
        print(inspect.getdoc(kind))
        return 0
    keys: Any = _parsed(command, kind, arguments)
    # Imported here so that help and a misspelt key wait for nothing.
    from stn.cli import _apply, _register

    try:
        return _register.register(keys) if command == "register" else _apply.apply(keys)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError from error
        raise


def _parsed(command: str, kind: type[Keys], arguments: Sequence[str]) -> Keys:
    given: dict[str, str] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or key.startswith("-"):
            raise InputError(
                f"stn {command} does not take '{argument}'; settings are written key=value, "
                f"and `stn {command} --help` lists them"
            )
        if key not in kind.model_fields:
            raise unknown("key", key, kind.model_fields)
        if not value or key in given:
            raise InputError(f"{key}= is given twice" if value else f"{key}= has no value")
        given[key] = value
    try:
        return kind.model_validate({key: text for key, text in given.items() if text != "null"})
    except pydantic.ValidationError as error:
        if missing := [f"{e['loc'][0]}=" for e in error.errors() if e["type"] == "missing"]:
            raise InputError(f"stn {command} needs {' and '.join(missing)}") from error
        key, cause = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        raise InputError(f"{key}={given[key]}: {cause.replace('Input', 'it')}") from error
