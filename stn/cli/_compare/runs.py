"""Finds the finished runs, reads their metrics, and groups those that differ only in the seed."""

import logging
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from stn._base.errors import InputError, list_briefly, unknown
from stn._checkpoints.format import CHECKPOINTS, LAST, read_checkpoint
from stn.training._config.changes import BOOKKEEPING_KEYS, NON_LEARNING_KEYS, settings_except
from stn.training._config.schema import Config
from stn.training._config.stored import CONFIG, read_run_config
from stn.training._run.folder import METRICS, SUMMARY
from stn.training._run.metrics import Row, read_metrics
from stn.training._run.summary import Summary, read_summary

log = logging.getLogger(__name__)


@dataclass
class Run:
    """A finished training run."""

    folder: Path
    config: Config
    summary: Summary

    @cached_property
    def history(self) -> list[Row]:
        return read_metrics(self.folder / METRICS)

    @cached_property
    def metrics(self) -> dict[str, float | None]:
        """The metrics of the run's best checkpoint. A non-finite value becomes None.

        A metric that is not in the summary is read from metrics.csv. The value is then the last one
        that was logged at or before the checkpoint's step.
        """
        step = self.summary.get("best_step", math.inf)
        logged = {k: v for row in self.history if row["step"] <= step for k, v in row.items()}
        return {
            name: value if value is not None and math.isfinite(value) else None
            for name, value in (logged | self.summary).items()
            if value is None or type(value) in (int, float)
        }


@dataclass
class SeedGroup:
    """A group of runs whose settings differ only in the seed."""

    settings: Config  # Keys look like "optimizer.lr". Settings that are None are left out.
    runs: list[Run] = field(default_factory=list)

    @property
    def seeds(self) -> int:
        return len({run.summary["seed"] for run in self.runs})

    def values(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run.metrics.get(metric)) is not None]

    def mean_and_std(self, metric: str) -> tuple[float | None, float | None]:
        """Return a metric's mean and sample standard deviation over the runs.

        The mean is None if no run has a value. The standard deviation is None if fewer than two do.
        """
        values = self.values(metric)
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None


def find_runs(folders: list[Path]) -> list[Run]:
    """Return the finished training runs in `folders` and their subfolders.

    The runs follow the order of `folders`. Within one folder, they are sorted by path.
    """
    summaries = {}
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        for run in sorted((path.parent for path in folder.resolve().rglob(CONFIG)), key=_by_number):
            if (run / CHECKPOINTS).is_dir() or (run / METRICS).is_file():
                try:
                    summaries[run] = _final_summary(run)
                except InputError as error:
                    log.warning("%s, so that run is skipped", error)
    if unfinished := [str(run) for run, summary in summaries.items() if summary is None]:
        log.warning("Skipping unfinished runs: %s", list_briefly(unfinished))
    if len(unfinished) == len(summaries):
        raise InputError(f"there are no finished runs in {list_briefly(list(map(str, folders)))}")
    return [
        Run(run, read_run_config(run), summary) for run, summary in summaries.items() if summary
    ]


def _by_number(path: Path) -> list[str | int]:
    """Return a sort key that compares the numbers in a path by value, so that 3 precedes 10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _final_summary(run: Path) -> Summary | None:
    """Return the run's summary, or None if the run is unfinished.

    When a finished run is resumed, its old summary stays on disk until training ends again. Such a
    run also counts as unfinished.
    """
    summary, last = read_summary(run), run / LAST
    if summary and last.is_file() and last.stat().st_mtime > (run / SUMMARY).stat().st_mtime:
        return summary if read_checkpoint(last)["global_step"] == summary["train_steps"] else None
    return summary


def group_by_settings(runs: list[Run]) -> list[SeedGroup]:
    """Group the runs that differ only in their seed.

    The groups are ordered by the position of their first run in `runs`.

    Settings that don't affect learning, such as `compile`, are normally ignored. But a sweep may
    vary such a setting to compare speeds, and a group would then contain the same seed twice. In
    that case, the runs are grouped by those settings too.
    """
    groups = _group(runs, NON_LEARNING_KEYS)
    if any(group.seeds < len(group.runs) for group in groups):
        groups = _group(runs, BOOKKEEPING_KEYS)
    for group in groups:
        if group.seeds < len(group.runs):
            log.warning(
                "Some of the runs %s have the same settings and seed, so the standard deviation "
                "across seeds is underestimated",
                list_briefly([str(run.folder) for run in group.runs]),
            )
    return groups


def _group(runs: list[Run], ignored: Sequence[str]) -> list[SeedGroup]:
    groups: list[SeedGroup] = []
    for run in runs:
        settings = settings_except(run.config, [*ignored, "seed"])
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := SeedGroup(settings))
        group.runs.append(run)
    return groups


def choose_metrics(runs: list[Run], names: Sequence[str]) -> list[str]:
    """Return the full names of the metrics to compare.

    If `names` is empty, each run's primary metric is used. A name without a split, such as "loss",
    stands for both "test_loss" and "val_loss".
    """
    known = {name for run in runs for name in run.metrics}
    metrics = []
    for name in names or [run.summary["headline"] for run in runs]:
        of_splits = [each for each in (f"test_{name}", f"val_{name}") if each in known]
        if names and not of_splits and name not in known:
            raise unknown("metric", name, known)
        metrics += of_splits or ([name] if names else [])
    return list(dict.fromkeys(metrics))
