"""Builds the tables of `stn compare`: a rounded one to display, and an exact one for a CSV file."""

import math
from typing import Any, NamedTuple

from stn.cli._compare.runs import SeedGroup
from stn.cli._compare.settings import Differences, heading, short_names
from stn.training._run.summary import is_fraction

_MISSING = "-"
_SECONDS = "train_seconds"


class Table(NamedTuple):
    """A table of unescaped text. Each output format escapes the text in its own way."""

    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # The number of text columns on the left. The other columns hold numbers.
    notes: list[str]


def metric_heading(metric: str) -> str:
    if metric == _SECONDS:
        return "Training time (s)"
    return heading(metric) + (" (%)" if is_fraction(metric) else "")


def make_table(groups: list[SeedGroup], differences: Differences, metrics: list[str]) -> Table:
    columns, metrics = differences.columns, _with_costs(metrics)
    headings = [*map(heading, short_names(list(columns))), "Seeds", *map(metric_heading, metrics)]
    rows = [
        [
            *(_MISSING if value is None else value for value in settings),
            str(group.seeds),
            *(_format_cell(group, metric) for metric in metrics),
        ]
        for group, *settings in zip(groups, *columns.values(), strict=True)
    ]
    notes = [
        f"With {owner}: {' '.join(f'{key}={value}' for key, value in settings.items())}"
        for owner, settings in differences.specific.items()
    ]
    if any(len(group.runs) > 1 for group in groups):
        notes.append("Results are the mean ± the sample standard deviation over the seeds.")
    return Table(headings, rows, len(columns), notes)


def csv_rows(groups: list[SeedGroup], differences: Differences, metrics: list[str]) -> list[Any]:
    """Return the rows of compare.csv, one for each group of runs that differ only in their seed.

    The file has a column for every config key whose value is not the same in all groups.
    """
    metrics, labels = _with_costs(metrics), differences.labels(full_keys=True)
    keys = [
        key
        for key in dict.fromkeys(key for group in groups for key in group.settings)
        if any(group.settings.get(key) != groups[0].settings.get(key) for group in groups)
    ]
    results = [f"{metric}_{part}" for metric in metrics for part in ("mean", "std")]
    rows: list[Any] = [["settings", "runs", *results, "seeds", *keys]]
    for group, label in zip(groups, labels, strict=True):
        values = [value for metric in metrics for value in group.mean_and_std(metric)]
        rows.append([label, len(group.runs), *values, group.seeds, *map(group.settings.get, keys)])
    return rows


def _with_costs(metrics: list[str]) -> list[str]:
    return list(dict.fromkeys([*metrics, _SECONDS, "parameters"]))


def _format_cell(group: SeedGroup, metric: str) -> str:
    """Format a metric as "mean ± std" over the training runs in `group`.

    If some runs lack the metric, append the number of runs that have it, as in "(n=2)".
    """
    values, (mean, deviation) = group.values(metric), group.mean_and_std(metric)
    if mean is None:
        return _MISSING
    if is_fraction(metric):
        scale, form = 100, ".2f"
    elif all(isinstance(value, int) for value in values):
        scale, form, deviation = 1, ",.1f" if deviation else ",.0f", deviation or None
    elif metric == _SECONDS:
        scale, form = 1, ",.1f"
    else:  # Show four significant digits.
        exponent = math.floor(math.log10(max(abs(mean), deviation or 0) or 1))
        scale, form = 1, f",.{max(3 - exponent, 0)}f" if -5 < exponent < 9 else ".3e"
    spread = "" if deviation is None else f" ± {deviation * scale:{form}}"
    count = f" (n={len(values)})" if len(values) < len(group.runs) else ""
    return f"{mean * scale:{form}}{spread}{count}"
