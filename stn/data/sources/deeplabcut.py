"""DeepLabCut's table of points, with heading rows for scorer, individual, body part and axis."""

import re
from pathlib import Path

from stn._base.errors import InputError
from stn.data.samples import Samples
from stn.data.sources.files import Entry, list_files
from stn.data.sources.table import read_rows
from stn.data.spec import Request


def recognizes(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(
            re.match(rb'(\xef\xbb\xbf)?"?scorer"?[,;\t].*\s+"?(bodyp|indiv)', file.read(2**20))
        )


def list_samples(path: Path, request: Request) -> Samples:
    rows = read_rows(path, request.spec)
    headings = {row[0]: row for _, row in rows[:4]}
    if not {"bodyparts", "coords"} <= headings.keys():
        raise InputError(f"{path}: expected heading rows that begin with bodyparts and coords")
    levels = [headings[key] for key in ("individuals", "bodyparts", "coords") if key in headings]
    names = ["_".join(parts) for parts in zip(*levels, strict=False)]
    places = [i for i, axis in enumerate(headings["coords"]) if axis in ("x", "y")]
    entries = []
    for line, row in rows[1 + len(levels) :]:
        # The path is one cell or three, and starts at the project, two folders above the table.
        name = "/".join(row[: min(places, default=1)]).replace("\\", "/")
        beside = Path(request.spec.image_dir or path.parent).expanduser() / Path(name).name
        tried = [path.parent / name, path.resolve().parent.parent.parent / name, beside]
        file = next(filter(Path.exists, tried), beside)
        cells = tuple(row[i] if i < len(row) else "" for i in places)
        entries.append(Entry(str(file), name, cells, line=line))
    return list_files(path, sorted(entries), [names[i] for i in places])
