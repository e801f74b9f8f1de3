"""Finding the pictures that a table names, also by bare ids and in a folder of their own."""

import functools
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from stn._base.errors import InputError, list_briefly
from stn.data.names import Listing, composed, listing, locate
from stn.data.readers import reader_for

log = logging.getLogger(__name__)

_TRIED = 40  # names, to choose the folder by


def finder(file: Path, image_dir: str | None, names: Sequence[str]) -> Callable[[str, str], Path]:
    """A function from a name, and where it stands, to its file. That may not exist."""
    listed = functools.cache(listing)

    @functools.cache
    def by_stem(folder: Path) -> Listing:
        stems: Listing = {}
        for key, spellings in listed(folder).items():
            if reader_for(key):
                stems.setdefault(os.path.splitext(key.removesuffix(".gz"))[0], []).extend(spellings)
        return stems

    def candidates(folder: Path, name: str) -> list[Path]:
        path = locate(folder, name, listed)
        if os.path.isfile(path):
            return [path]
        return [
            path.parent / own
            for own in by_stem(path.parent).get(composed(path.name).casefold(), ())
        ]

    def holds(folder: Path) -> int:
        tried = names[:: max(1, len(names) // _TRIED)]
        return sum(bool(name and candidates(folder, name.replace("\\", "/"))) for name in tried)

    start = Path(image_dir).expanduser() if image_dir else file.parent
    if not image_dir and not holds(start):
        counts = {
            folder: holds(folder)
            for folder in sorted(start.iterdir())
            if os.access(folder, os.R_OK) and folder.is_dir()
        }
        best = [folder for folder, count in counts.items() if 0 < count == max(counts.values())]
        words = re.split(r"[\W_]", file.stem.casefold())
        best = [folder for folder in best if folder.name.casefold() in words] or best
        if len(best) > 1:
            raise InputError(
                f"the pictures that {file} names are in each of {list_briefly([f.name for f in best])}; "
                "choose with data.image_dir, data.val_image_dir or data.test_image_dir"
            )
        if best:
            log.info("The pictures of %s are in %s", file.name, start := best[0])

    def find(name: str, where: str) -> Path:
        found = candidates(start, name)
        if len(found) > 1:
            raise InputError(
                f"{where}: {name} may be {list_briefly(sorted(p.name for p in found))}"
            )
        return found[0] if found else locate(start, name, listed)

    return find
