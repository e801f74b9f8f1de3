"""A data layout, for lines such as {"image": "a.png", "label": "cat"}. See CONTRIBUTING.md."""

import json

from stn._base.files import read_text
from stn.data.sources.files import Entry, list_files


def recognises(path):
    return path.suffix == ".jsonl"


def list_samples(path, request):  # request.spec has the keys under `data`
    entries = []
    for line, text in enumerate(read_text(path).splitlines(), start=1):
        row = json.loads(text)
        entries.append(
            Entry(str(path.parent / row["image"]), row["image"], row["label"], line=line)
        )
    return list_files(path, entries)
