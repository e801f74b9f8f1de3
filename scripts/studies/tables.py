"""Markdown tables that compare our experiments' results with baselines and published results."""

from __future__ import annotations

import csv
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import fill_page, table
from stn._base.files import write_table
from studies.runs import SHIPPED, Result

SETS = {
    "r": "R",
    "rts": "RTS",
    "p": "P",
    "p_redrawn": "P redrawn (our reading)",
    "e": "E",
    "cluttered": "Cluttered",
}
# Test errors in percent from Jaderberg et al. 2015. Each tuple has one value per dataset, in the
# order of `SETS`. If the paper tried several transforms on a dataset, the lowest error is listed.
PAPER = {
    "fcn": (2.1, 5.2, 3.1, 3.1, 3.2, 13.2),
    "st_fcn": (1.1, 0.8, 1.4, 1.4, 2.4, 2.0),
    "cnn": (1.2, 0.8, 1.5, 1.5, 1.4, 3.5),
    "st_cnn": (0.7, 0.5, 0.8, 0.8, 1.1, 1.7),
}
# For each transform, two pairs of (our experiment's name, the paper's test error). The first pair
# is for projectively distorted digits ("P"). The second is for elastically deformed digits ("E").
TRANSFORMS = {
    "affine": (("st_cnn_p_affine", 0.8), ("st_cnn_e_affine", 1.2)),
    "projective": (("st_cnn_p", 0.8), ("st_cnn_e_projective", 1.3)),
    "tps": (("st_cnn_p_tps", 0.8), ("st_cnn_e", 1.1)),
}
BASELINES = {
    "st_fcn_rts": "fcn_rts",
    "st_cnn_rts": "cnn_rts",
    "st_cnn_p_redrawn": "cnn_p_redrawn",
    "st_cnn_cluttered": "cnn_cluttered",
    "recurrent_st_sequence": "cnn_sequence",
    "st_backbone_tinted": "backbone_tinted",
    "polar_r": "cnn_r_polar",
    "multi_st_addition": "cnn_addition",
    "ic_stn_p": "ic_stn_p_once",
    "st_3d_volume": "cnn_volume",
    "st_crnn_text": "crnn_text",
}
_COLUMNS = (
    *("experiment", "seed", "parameters", "train_samples", "val_error", "test_error"),
    *("test_samples", "test_error_before", "test_overlap"),
    *("multiply_adds", "window_overlap", "window_ink"),
)
Rows = list[list[str]]


class _Cells:
    """A formatter for table cells. Each value is the mean over the seeds of one experiment."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.results = results

    def runs(self, name: str) -> list[Result]:
        return [result for result in self.results if result["experiment"] == name]

    def mean(self, name: str, key: str, form: str, unit: float = 1) -> str:
        values = [float(row[key]) for row in self.runs(name) if row.get(key, "") != ""]
        return form.format(statistics.mean(values) / unit) if values else ""

    def error(self, name: str, published: float | None = None) -> str:
        """Format an experiment's mean test error ± its binomial standard error.

        The standard error is computed from the size of the test set. If `published` is given, it
        follows in parentheses. The text is in italics if our error is higher than `published`.
        """
        if not (rows := self.runs(name)):
            return "not run"
        error = statistics.mean(float(row["test_error"]) for row in rows)
        standard_error = math.sqrt(error * (100 - error) / int(rows[0]["test_samples"]))
        text = f"{error:.2f} ± {standard_error:.2f}"
        if published is None:
            return text
        return f"{text} ({published})" if error <= published else f"*{text} ({published})*"

    def size(self, name: str) -> str:
        return self.mean(name, "parameters", "{:,.0f}k", 1e3)

    def samples(self, name: str) -> str:
        return self.mean(name, "train_samples", "{:.2f}M", 1e6)

    def cost(self, name: str) -> str:
        return self.mean(name, "multiply_adds", "{:.1f}M", 1e6)

    def window(self, name: str) -> list[str]:
        return [self.mean(name, f"window_{key}", "{:.2f}") for key in ("overlap", "ink")]


def _main(cells: _Cells) -> Rows:
    rows = [["Model", *SETS.values()]]
    for model, published_errors in PAPER.items():
        pairs = zip(SETS, published_errors, strict=True)
        rows.append([f"`{model}`", *(cells.error(f"{model}_{name}", x) for name, x in pairs)])
    return rows


def _baselines(cells: _Cells) -> Rows:
    columns = {"Error": cells.error, "Multiply-adds": cells.cost, "Parameters": cells.size}
    rows = [["Experiment", *columns, "Overlap", "Ink"]]
    for name, baseline in BASELINES.items():
        for each, title in ((name, f"**`{name}`**"), (baseline, f"`{baseline}`")):
            rows.append([title, *(cell(each) for cell in columns.values()), *cells.window(each)])
    return rows


def _transforms(cells: _Cells) -> Rows:
    rows = [[name, *(cells.error(*pair) for pair in pairs)] for name, pairs in TRANSFORMS.items()]
    return [["Transform", "P", "E"], *rows]


def _weights(cells: _Cells) -> Rows:
    rows = [["Name", "Experiment", "Parameters", "Training samples", "Test error"]]
    for name, shipped in SHIPPED.items():
        for row in (row for row in cells.runs(name) if int(row["seed"]) == 0):
            error = f"{float(row['test_error']):.{4 if row.get('test_overlap') else 2}f}"
            rows.append([f"`{shipped}`", f"`{name}`", cells.size(name), cells.samples(name), error])
    return rows


def render(results: Sequence[Result]) -> dict[str, str]:
    parts = (_main, _baselines, _transforms, _weights)
    return {part.__name__.removeprefix("_"): table(part(_Cells(results))) for part in parts}


def publish(results: Sequence[Result], docs: Path) -> list[Result]:
    """Merge `results` into results.csv, update results.md, and return all the merged results."""
    path, earlier = docs / "results.csv", []
    if path.exists():
        earlier = list(csv.DictReader(path.read_text().splitlines()))
    by_run = {(row["experiment"], int(row["seed"])): row for row in (*earlier, *results)}
    merged = [by_run[key] for key in sorted(by_run)]
    write_table(path, [_COLUMNS, *([row.get(key, "") for key in _COLUMNS] for row in merged)])
    fill_page(docs / "results.md", render(merged))
    return merged
