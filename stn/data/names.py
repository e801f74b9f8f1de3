"""Matching names and paths despite differences in letter case and Unicode normalization."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from stn._base.files import PARTIAL_SUFFIX

FolderIndex = dict[str, list[str]]
_SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
    | {"lost+found", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
)


def normalized_name(name: str) -> str:
    """Normalize a name to Unicode NFC, and strip the whitespace around it.

    Operating systems differ in whether they store an accented letter as one code point or as two.
    """
    return unicodedata.normalize("NFC", name).strip()


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder in alphabetical order, without hidden, temporary and system files."""
    with os.scandir(folder) as entries:
        visible = [
            entry
            for entry in entries
            if not entry.name.startswith((".", "~$"))
            # Skip files that an stn command has not finished writing.
            and not entry.name.endswith(PARTIAL_SUFFIX)
            and entry.name.lower() not in _SYSTEM_NAMES
        ]
    return sorted(visible, key=lambda entry: (normalized_name(entry.name).casefold(), entry.name))


def index_folder(folder: Path) -> FolderIndex:
    """Map each normalized, case-folded name in a folder to the actual names that match it."""
    names: FolderIndex = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        names.setdefault(normalized_name(name).casefold(), []).append(name)
    return names


def locate(
    folder: Path, name: str, index_folder: Callable[[Path], FolderIndex] = index_folder
) -> Path:
    """Return the path of `name` in `folder`, ignoring letter case and Unicode normalization.

    An exact match is preferred. The returned path may not exist.
    """
    if os.path.exists(folder / name):
        return folder / name
    found = folder
    for part in Path(name).parts:
        matches = index_folder(found).get(normalized_name(part).casefold(), [])
        found /= matches[0] if len(matches) == 1 else part
    return found


@functools.lru_cache(4096)
def plain_heading(heading: str) -> str:
    """Return a column heading in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalized_name(heading).casefold())


def person_heading(headings: Iterable[str]) -> str | None:
    """Return the first column heading that suggests a column of person IDs, or None.

    Examples of such headings are `patient`, `Subject ID` and `participant_id`.
    """
    pattern = r"(patient|subject|participant)(id|no|nr|number|name|code)?"
    return next((name for name in headings if re.fullmatch(pattern, plain_heading(name))), None)
