"""Finds built-in components by name, and a user's own components by import path."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from stn._base.checks import check_name, check_options, keyword_defaults
from stn._base.errors import InputError, unknown

T = TypeVar("T")


class Registry(Generic[T]):
    """A table of the classes or factory functions of one kind, such as all the models, by name.

    Each class or function is called a member. A member's options are its keyword-only parameters.
    """

    def __init__(self, kind: str, members: Mapping[str, Callable[..., T]]) -> None:
        self.kind, self.members = kind, members

    def __getitem__(self, name: str) -> Callable[..., T]:
        check_name(self.kind, name, self.members)
        return self.members[name]

    def names(self) -> list[str]:
        return list(self.members)

    def options(self, name: str) -> dict[str, Any]:
        return keyword_defaults(self[name])

    def create(self, name: str, /, *arguments: Any, **options: Any) -> T:
        check_options(name, options, self.options(name))
        return self[name](*arguments, **options)

    def find(self, key: str, name: object) -> Callable[..., T]:
        """Return the member called `name`, or import `name` if it is a path like `package.Name`.

        `key` is the config key that holds the name, and is used in error messages.
        """
        if "." in str(name):
            return import_callable(key, str(name))
        if str(name) not in self.members:
            raise unknown(key, name, self.members)
        return self.members[str(name)]


def is_dotted_name(value: object) -> bool:
    """Return whether `value` has the form of an import path, such as `package.module.Name`."""
    return isinstance(value, str) and "." in value and all(map(str.isidentifier, value.split(".")))


def import_callable(key: str, name: str) -> Callable[..., Any]:
    """Import the class or function `package.module.Name`. Errors mention the config key `key`."""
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


def dotted_name(factory: Callable[..., Any]) -> str:
    return f"{factory.__module__}.{factory.__name__}"
