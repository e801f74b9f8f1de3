"""The `stn compare` command, which shows training runs side by side, averaged over seeds."""

import logging
from pathlib import Path

from stn._base.files import write_table, write_text
from stn._base.outputs import Outputs
from stn.cli._compare.figure import draw
from stn.cli._compare.formats import FORMATS
from stn.cli._compare.runs import choose_metrics, find_runs, group_by_settings
from stn.cli._compare.settings import find_differences
from stn.cli._compare.table import csv_rows, make_table
from stn.cli._compare_keys import CompareKeys
from stn.training._run.folder import new_folder

log = logging.getLogger(__name__)

_CSV, _PLOT = "compare.csv", "compare.png"


def compare(folders: list[str], keys: CompareKeys) -> None:
    render, document = FORMATS[keys.format]
    names = [name for name in (document, _CSV, _PLOT) if name]
    outputs = Outputs(keys.overwrite)
    folder = Path(keys.output_dir).expanduser() if keys.output_dir else None
    if folder is not None:
        outputs.check([folder / name for name in names])
    runs = find_runs([Path(each).expanduser() for each in folders])
    groups, metrics = group_by_settings(runs), choose_metrics(runs, keys.metric)
    differences = find_differences(groups)
    text = render(make_table(groups, differences, metrics))
    log.info("%s", text)

    folder = folder or new_folder("compare")
    with outputs.writing(folder) as scratch:
        if document:
            write_text(scratch / document, text)
        write_table(scratch / _CSV, csv_rows(groups, differences, metrics))
        draw(groups, differences.labels(), metrics, scratch / _PLOT)
    log.info("Wrote %s to %s", ", ".join(names), folder)
