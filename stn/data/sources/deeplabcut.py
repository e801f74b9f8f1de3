"""DeepLabCut's CSV file of keypoints.

The file has one header row for each of these: the scorer (the annotator), the individual
(optional), the body part and the coordinate axis.
"""

import re
from pathlib import Path

from stn._base.errors import InputError
from stn.data.samples import Samples
from stn.data.sources.files import Entry, list_files
from stn.data.sources.table import read_rows
from stn.data.spec import Request


def recognizes(path: Path) -> bool:
    """Return whether a file starts with DeepLabCut's header rows."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(
            re.match(rb'(\xef\xbb\xbf)?"?scorer"?[,;\t].*\s+"?(bodyp|indiv)', file.read(2**20))
        )


def list_samples(path: Path, request: Request) -> Samples:
    """List the images of a DeepLabCut CSV file, with their keypoint coordinates as targets."""
    rows = read_rows(path, request.spec)
    headings = {row[0]: row for _, row in rows[:4]}
    if not {"bodyparts", "coords"} <= headings.keys():
        raise InputError(
            f"{path}: expected heading rows that begin with 'bodyparts' and 'coords', as "
            "DeepLabCut writes them"
        )
    levels = [headings[key] for key in ("individuals", "bodyparts", "coords") if key in headings]
    names = ["_".join(parts) for parts in zip(*levels, strict=False)]
    positions = [i for i, axis in enumerate(headings["coords"]) if axis in ("x", "y")]
    entries = []
    for line, row in rows[1 + len(levels) :]:
        # The image path is in the first cell of the row, or is split over the first three cells. It
        # is normally relative to DeepLabCut's project folder, two levels above the CSV file's
        # folder. Also try the CSV file's folder, and finally `image_dir` if that is set.
        name = "/".join(row[: min(positions, default=1)]).replace("\\", "/")
        fallback = Path(request.spec.image_dir or path.parent).expanduser() / Path(name).name
        tried = [path.parent / name, path.resolve().parent.parent.parent / name, fallback]
        file = next(filter(Path.exists, tried), fallback)
        cells = tuple(row[i] if i < len(row) else "" for i in positions)
        entries.append(Entry(str(file), name, cells, line=line))
    return list_files(path, sorted(entries), [names[i] for i in positions])
