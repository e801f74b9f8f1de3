"""Names and paths that were typed on another system."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

Listing = dict[str, list[str]]


def composed(name: str) -> str:
    """One spelling for the composed and decomposed accents of different systems."""
    return unicodedata.normalize("NFC", name).strip()


def listing(folder: Path) -> Listing:
    names: Listing = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        names.setdefault(composed(name).casefold(), []).append(name)
    return names


def locate(folder: Path, name: str, listing: Callable[[Path], Listing] = listing) -> Path:
    """Find a path that was typed on a system that ignores letter case and accent composition."""
    if os.path.exists(folder / name):
        return folder / name
    found = folder
    for part in Path(name).parts:
        matches = listing(found).get(composed(part).casefold(), [])
        found /= matches[0] if len(matches) == 1 else part
    return found


@functools.lru_cache(4096)
def plain_heading(heading: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", composed(heading).casefold())


def person_heading(headings: Iterable[str]) -> str | None:
    """The first heading such as `patient`, `Subject ID` or `participant_id`, if there is one."""
    pattern = r"(patient|subject|participant)(id|no|nr|number|name|code)?"
    return next((each for each in headings if re.fullmatch(pattern, plain_heading(each))), None)
