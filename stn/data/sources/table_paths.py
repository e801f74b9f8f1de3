"""Finding the images that a CSV file names, even if a name lacks its suffix or its folder."""

import functools
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from stn._base.errors import InputError, list_briefly
from stn.data.names import FolderIndex, index_folder, locate, normalized_name
from stn.data.readers import reader_for

log = logging.getLogger(__name__)

# About this many image names from a CSV file are looked up to find the folder of the images.
_NAMES_TO_TRY = 40


def make_path_finder(
    file: Path, image_dir: str | None, names: Sequence[str]
) -> Callable[[str, str], Path]:
    """Return a function `find(name, where)` that converts an image name in a CSV file to a path.

    `where` is the CSV file and line that contain the name, for error messages. `find` can return a
    path that does not exist. `names` lists the image names in `file`. If `image_dir` is None, these
    names are used to detect the folder that holds the images.
    """
    listed = functools.cache(index_folder)

    @functools.cache
    def by_stem(folder: Path) -> FolderIndex:
        stems: FolderIndex = {}
        for key, spellings in listed(folder).items():
            if reader_for(key):
                stems.setdefault(os.path.splitext(key.removesuffix(".gz"))[0], []).extend(spellings)
        return stems

    def candidates(folder: Path, name: str) -> list[Path]:
        path = locate(folder, name, listed)
        if os.path.isfile(path):
            return [path]
        return [
            path.parent / file_name
            for file_name in by_stem(path.parent).get(normalized_name(path.name).casefold(), ())
        ]

    def holds(folder: Path) -> int:
        tried = names[:: max(1, len(names) // _NAMES_TO_TRY)]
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
                f"the images listed in {file} were found in several folders: "
                f"{list_briefly([f.name for f in best])}; set data.image_dir, data.val_image_dir "
                "or data.test_image_dir to the correct folder"
            )
        if best:
            log.info("The images that %s lists were found in %s", file.name, start := best[0])

    def find(name: str, where: str) -> Path:
        found = candidates(start, name)
        if len(found) > 1:
            raise InputError(
                f"{where}: {name} may be {list_briefly(sorted(p.name for p in found))}; to say "
                "which of these files is meant, write its full name, including the extension"
            )
        return found[0] if found else locate(start, name, listed)

    return find
