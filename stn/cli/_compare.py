"""The `stn compare` command, which shows runs side by side, averaged over their seeds."""

import logging
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stn._base.errors import InputError, list_briefly
from stn._base.files import save_figure, write_table
from stn._base.outputs import Outputs
from stn._checkpoints.format import CHECKPOINTS, LAST, read_checkpoint
from stn.cli._compare_keys import CompareKeys
from stn.training._config.changes import NON_LEARNING_KEYS, settings_except
from stn.training._config.schema import Config
from stn.training._config.stored import CONFIG, read_run_config
from stn.training._run.folder import METRICS, SUMMARY, new_folder
from stn.training._run.metrics import read_metrics
from stn.training._run.summary import is_fraction, read_summary

log = logging.getLogger(__name__)

_TABLE, _PLOT = "compare.csv", "compare.png"


@dataclass
class _SeedGroup:
    """A group of runs whose settings differ only in the seed."""

    settings: Config
    runs: dict[Path, dict[str, Any]] = field(default_factory=dict)
    label: str = ""

    def values(self, metric: str) -> list[float]:
        return [
            summary[metric] for summary in self.runs.values() if summary.get(metric) is not None
        ]

    def mean_and_std(self, metric: str) -> tuple[float | None, float | None]:
        """Return a metric's mean and sample standard deviation. Each is None with too few runs."""
        values = self.values(metric)
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None


def compare(folders: list[str], keys: CompareKeys) -> None:
    outputs = Outputs(keys.overwrite)
    folder = Path(keys.output_dir).expanduser() if keys.output_dir else None
    if folder is not None:
        outputs.check([folder / _TABLE, folder / _PLOT])
    groups = _group_runs(_find_runs([Path(each).expanduser() for each in folders]))
    primary_metrics = dict.fromkeys(
        run["headline"] for group in groups for run in group.runs.values()
    )
    metrics = [f"{split}_{name}" for name in primary_metrics for split in ("test", "val")]
    metrics = [m for m in (*metrics, "train_seconds") if any(group.values(m) for group in groups)]

    rows = [["settings", "runs", *metrics]]
    for group in groups:
        cells = (_format_cell(metric, *group.mean_and_std(metric)) for metric in metrics)
        rows.append([group.label, str(len(group.runs)), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        log.info("%s", "  ".join(map(str.ljust, row, widths)).rstrip())

    folder = folder or new_folder("compare")
    heading = ["settings", "runs", *(f"{m}_{part}" for m in metrics for part in ("mean", "std"))]
    table = [
        [group.label, len(group.runs), *(value for m in metrics for value in group.mean_and_std(m))]
        for group in groups
    ]
    shown = [
        next((m for m in (f"test_{h}", f"val_{h}") if m in metrics), "train_seconds")
        for h in primary_metrics
    ]
    with outputs.writing(folder) as scratch:
        write_table(scratch / _TABLE, [heading, *table])
        _draw(groups, shown, scratch / _PLOT)
    log.info("± is the standard deviation over seeds. The table and a plot are in %s", folder)


def _find_runs(folders: list[Path]) -> dict[Path, dict[str, Any]]:
    summaries = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        for config in sorted(folder.resolve().rglob(CONFIG)):
            if (config.parent / CHECKPOINTS).is_dir() or (config.parent / METRICS).is_file():
                try:
                    summaries[config.parent] = _final_summary(config.parent)
                except InputError as error:
                    log.warning("%s, so that run is skipped", error)
    if unfinished := [str(run) for run, summary in summaries.items() if summary is None]:
        log.warning("Skipping unfinished runs: %s", list_briefly(unfinished))
    if len(unfinished) == len(summaries):
        raise InputError(f"there are no finished runs in {list_briefly(list(map(str, folders)))}")
    return {run: summary for run, summary in summaries.items() if summary is not None}


def _final_summary(run: Path) -> dict[str, Any] | None:
    """Return the run's summary, or None if the run is unfinished.

    A resumed run keeps its old summary while it trains further, and also counts as unfinished.
    """
    summary, last = read_summary(run), run / LAST
    if summary and last.is_file() and last.stat().st_mtime > (run / SUMMARY).stat().st_mtime:
        return summary if read_checkpoint(last)["global_step"] == summary["train_steps"] else None
    return summary


def _group_runs(runs: dict[Path, dict[str, Any]]) -> list[_SeedGroup]:
    groups: list[_SeedGroup] = []
    for run, summary in runs.items():
        settings = settings_except(read_run_config(run), [*NON_LEARNING_KEYS, "seed"])
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := _SeedGroup(settings))
        if summary["seed"] in [other["seed"] for other in group.runs.values()]:
            log.warning(
                "%s has the same settings and seed as another run, so the standard deviation of "
                "their group is underestimated",
                run,
            )
        group.runs[run] = summary
    for group in groups:
        distinguishing_keys = [
            key for key in group.settings if any(_differs(key, group, other) for other in groups)
        ]
        group.label = " ".join(
            f"{key.removesuffix('.name')}={group.settings[key]}"
            for key in distinguishing_keys or ["model.name"]
        )
    return groups


def _differs(key: str, group: _SeedGroup, other: _SeedGroup) -> bool:
    name = f"{key.partition('.')[0]}.name"
    same_kind = group.settings.get(name) == other.settings.get(name)
    # Label different models by their names only. Listing all their options would hide the names.
    if not same_kind and key.startswith("model.") and key != name:
        return False
    value = group.settings[key]
    return value != other.settings.get(key, None if same_kind else value)


def _format_cell(metric: str, mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "-"
    scale, form, unit = (100, ".2f", " %") if is_fraction(metric) else (1, ".4g", "")
    spread = "" if deviation is None else f" ± {deviation * scale:{form.replace('4', '2')}}"
    return f"{mean * scale:{form}}{spread}{unit}"


def _draw(groups: list[_SeedGroup], metrics: list[str], path: Path) -> None:
    """Save a figure with one row per metric, showing the final results and validation curves."""
    from matplotlib.figure import Figure

    height = max(4, 1 + 0.35 * len(groups)) * len(metrics)
    figure = Figure(figsize=(12, height), layout="constrained")
    for metric, panels in zip(
        metrics, figure.subplots(len(metrics), 2, squeeze=False), strict=True
    ):
        _draw_metric([group for group in groups if group.values(metric)], metric, *panels)
    save_figure(figure, path)


def _draw_metric(groups: list[_SeedGroup], metric: str, results: Any, curves: Any) -> None:
    val_metric = metric.replace("test_", "val_", 1)
    for index, group in enumerate(groups):
        color, (mean, deviation) = f"C{index}", group.mean_and_std(metric)
        values = group.values(metric)
        results.plot(values, [index] * len(values), ".", color=color, alpha=0.5)
        if mean is not None:
            results.errorbar(mean, index, xerr=deviation, fmt="D", color=color, capsize=4)
        by_step: dict[int, list[float]] = {}
        for run in group.runs:
            for row in read_metrics(run / METRICS):
                if val_metric in row:
                    by_step.setdefault(int(row["step"]), []).append(row[val_metric])
        steps = sorted(by_step)
        curves.plot(steps, [statistics.fmean(by_step[s]) for s in steps], ".-", color=color)
        low, high = ([pick(by_step[s]) for s in steps] for pick in (min, max))
        curves.fill_between(steps, low, high, color=color, alpha=0.2)
    labels = [group.label.replace(" ", "\n", 3)[:120] for group in groups]
    results.set_yticks(range(len(groups)), labels, fontsize=8, parse_math=False)
    results.set(
        xlabel=f"{metric}: runs, mean and standard deviation", ylim=(len(groups) - 0.5, -0.5)
    )
    curves.set(xlabel="step", ylabel=f"{val_metric}: mean and range")
