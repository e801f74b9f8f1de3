"""An example of adding a data set file format (a "layout"): JSON Lines. See CONTRIBUTING.md.

Each line describes one sample, such as {"image": "a.png", "label": "cat"}.
"""

import json
from pathlib import Path

from stn._base.files import read_text
from stn.data.samples import Samples
from stn.data.sources.files import Entry, list_files
from stn.data.spec import Request


def recognizes(path: Path) -> bool:
    return path.suffix == ".jsonl"


def list_samples(path: Path, request: Request) -> Samples:
    """Return one sample for each line of the JSON Lines file.

    Your own version of this function can do more. It can read the `data` settings from
    `request.spec`. It can also give each `Entry` a `split` and a `group`.
    """
    entries = []
    for line, text in enumerate(read_text(path).splitlines(), start=1):
        row = json.loads(text)
        entries.append(
            Entry(str(path.parent / row["image"]), row["image"], row["label"], line=line)
        )
    return list_files(path, entries)
