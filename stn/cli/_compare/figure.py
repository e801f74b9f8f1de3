"""Draws compare.png, which shows each group's results beside its learning curves."""

import statistics
import textwrap
from pathlib import Path
from typing import Any

from stn._base.files import save_figure
from stn.cli._compare.formats import printable
from stn.cli._compare.runs import SeedGroup
from stn.cli._compare.table import metric_heading
from stn.training._run.summary import is_fraction


def draw(groups: list[SeedGroup], labels: list[str], metrics: list[str], path: Path) -> None:
    """Save a figure with one row of panels per metric."""
    from matplotlib.figure import Figure

    # The row of a test metric already shows the curves of its validation metric.
    shown = [m for m in metrics if m[:4] != "val_" or f"test_{m[4:]}" not in metrics]
    shown = shown or ["train_seconds"]
    labels = [textwrap.fill(printable(label), 48, max_lines=4) for label in labels]
    lines = max(label.count("\n") + 1 for label in labels)
    height = max(4, 1 + (0.2 + 0.15 * lines) * len(groups)) * len(shown)
    figure = Figure(figsize=(12, height), layout="constrained")
    panels = figure.subplots(len(shown), 2, squeeze=False)
    for metric, (results, curves) in zip(shown, panels, strict=True):
        _draw_results(results, groups, labels, metric)
        _draw_curves(curves, groups, f"val_{metric[5:]}" if metric[:5] == "test_" else metric)
    save_figure(figure, path)


def _draw_results(panel: Any, groups: list[SeedGroup], labels: list[str], metric: str) -> None:
    scale = 100 if is_fraction(metric) else 1
    for index, group in enumerate(groups):
        mean, deviation = group.mean_and_std(metric)
        if mean is not None:
            values, color = [scale * value for value in group.values(metric)], f"C{index}"
            panel.plot(values, [index] * len(values), ".", color=color, alpha=0.5)
            spread = deviation and scale * deviation
            panel.errorbar(scale * mean, index, xerr=spread, fmt="D", color=color, capsize=4)
    panel.set_yticks(range(len(groups)), labels, fontsize=9, parse_math=False)
    panel.set_ylim(len(groups) - 0.5, -0.5)
    title = printable(metric_heading(metric))
    panel.set_xlabel(f"{title}: runs, mean and standard deviation", parse_math=False)


def _draw_curves(panel: Any, groups: list[SeedGroup], metric: str) -> None:
    scale = 100 if is_fraction(metric) else 1
    for index, group in enumerate(groups):
        by_step: dict[float, list[float]] = {}
        for row in (row for run in group.runs for row in run.history if metric in row):
            by_step.setdefault(row["step"], []).append(scale * row[metric])
        if steps := sorted(by_step):
            mean, low, high = ([f(by_step[s]) for s in steps] for f in (statistics.mean, min, max))
            panel.plot(steps, mean, ".-", color=f"C{index}")
            panel.fill_between(steps, low, high, color=f"C{index}", alpha=0.2)
    panel.set_xlabel("Step")
    panel.set_ylabel(f"{printable(metric_heading(metric))}: mean and range", parse_math=False)
    panel.set_visible(bool(panel.lines))
