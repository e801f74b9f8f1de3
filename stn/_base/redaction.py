"""Keeping passwords and tokens out of the files that people share."""

import re
from typing import Any

_SECRET = (
    r"(?:\w*_)?(?:password|passwd|secret|(?:api|access|secret|private)_?key|credentials?|webhook\w*)"
    r"|(?:(?:api|auth|access|bearer|bot|hf)_)?token|authorization"
)
_KEY = re.compile(_SECRET, re.IGNORECASE)
_OVERRIDE = re.compile(rf"((?:\A|,)[+\w.]*\.(?:{_SECRET})=).*", re.IGNORECASE | re.DOTALL)
_IN_SECTION = re.compile(rf"([{{,]\s*(?:{_SECRET})\s*:)[^,}}]*", re.IGNORECASE)
# Up to the last @, since people leave those in passwords unescaped. A token may stand as the user.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:\S*|[^/\s]*)@")
_IN_QUERY = re.compile(
    rf"([?&;](?:{_SECRET}|key|pwd|[\w-]*(?:sig|signature|token))=)[^&;\s]*", re.I
)


def without_secrets(value: Any) -> Any:
    """A config, or an override's text, with secrets unset and logins cut from URLs."""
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
