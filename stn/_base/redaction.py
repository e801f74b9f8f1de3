"""Removing passwords and tokens from configs before they are written to shareable files."""

import re
from typing import Any

_SECRET = (
    r"(?:\w*_)?(?:password|passwd|secret|(?:api|access|secret|private)_?key|credentials?|webhook\w*)"
    r"|(?:(?:api|auth|access|bearer|bot|hf)_)?token|authorization"
)
_KEY = re.compile(_SECRET, re.IGNORECASE)
_OVERRIDE = re.compile(rf"((?:\A|,)[+\w.]*\.(?:{_SECRET})=).*", re.IGNORECASE | re.DOTALL)
_IN_SECTION = re.compile(rf"([{{,]\s*(?:{_SECRET})\s*:)[^,}}]*", re.IGNORECASE)
# This matches the "user:password@" part of a URL. The match extends to the last @, because
# passwords often contain an unescaped @. A login without a password is matched too, because the
# user name may be a token.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:\S*|[^/\s]*)@")
_IN_QUERY = re.compile(
    rf"([?&;](?:{_SECRET}|key|pwd|[\w-]*(?:sig|signature|token))=)[^&;\s]*", re.I
)


def without_secrets(value: Any) -> Any:
    """Return a copy of `value` without passwords, tokens and other secrets.

    `value` is a config, or a command-line override such as "logger.api_key=abc". The value of a
    secret setting is replaced with None in a dict, or with "null" in a string. In a URL, the user
    name, the password and the values of secret query parameters are removed.
    """
    if isinstance(value, dict):
        return {
            key: None
            if isinstance(item, str) and _KEY.fullmatch(str(key))
            else without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not isinstance(value, str):
        return value
    text = _IN_SECTION.sub(r"\1null", _OVERRIDE.sub(r"\1null", value))
    return _IN_QUERY.sub(r"\1", _LOGIN.sub("", text)) if "://" in text else text
