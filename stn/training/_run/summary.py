"""Reads and writes summary.json, and formats metrics for display."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import stn
from stn._base.builtins import to_builtins
from stn._base.errors import InputError
from stn._base.files import write_text
from stn._base.statistics import wilson_interval
from stn._checkpoints.header import versions
from stn._checkpoints.migration import migrate_summary
from stn.backends import call_path
from stn.tasks import Task, _registered_name
from stn.training._run.folder import SUMMARY

Summary = dict[str, Any]


def prefixed(split: str, metrics: Mapping[str, float]) -> Summary:
    """Return the metrics with the split's name as a prefix, such as "test_loss".

    NaN and infinity are replaced with None, because JSON can't represent them.
    """
    return {f"{split}_{k}": value if math.isfinite(value) else None for k, value in metrics.items()}


def describe_setup(task: Task, device: torch.device) -> Summary:
    return {
        "task": _registered_name(task),
        "headline": task.headline,
        "backend": stn.backend(device.type),
        "call_path": call_path(device).name,
        "versions": versions(),
    }


def write_summary(folder: Path, summary: Summary) -> None:
    write_text(folder / SUMMARY, json.dumps(to_builtins(summary), indent=2) + "\n")


def read_summary(folder: Path) -> Summary | None:
    """Return the summary of a finished training run, or None if the folder has no summary."""
    if not (folder / SUMMARY).is_file():
        return None
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / SUMMARY} is damaged: {error}") from error
    for key in ("train_steps", "seed"):
        if not isinstance(summary, dict) or not isinstance(summary.get(key), int):
            raise InputError(f"{folder / SUMMARY} is damaged: it lacks '{key}'")
    return migrate_summary(summary)


def is_fraction(metric: str) -> bool:
    return metric.endswith(("accuracy", "macro_f1")) and "/" not in metric


def format_percentage(fraction: float, count: int, *, with_interval: bool = False) -> str:
    """Format a fraction of `count` samples as a percentage, optionally with a 95% interval.

    The larger `count` is, the more decimal places are shown. A fraction below 1 is never rounded to
    100%.
    """
    digits = (count > 300) + (count > 3000)
    while fraction < 1 - 1e-7 and round(100 * fraction, digits) == 100:
        digits += 1
    text = f"{fraction:.{digits}%}"
    if not with_interval:
        return text
    low, high = wilson_interval(fraction, count)
    # The number of correct samples may not be an integer, because a sample such as a sequence can
    # be partly correct. In that case, the returned string omits the number of correct samples.
    is_whole = abs(fraction * count - round(fraction * count)) < 1e-6
    correct = f"{round(fraction * count):,} " if is_whole else ""
    return f"{text} ({correct}of {count:,}; 95% interval {100 * low:.{digits}f}-{high:.{digits}%})"


def format_metrics(metrics: Mapping[str, float], *, with_interval: bool = True) -> str:
    count = int(metrics.get("samples", 1))

    def shown(name: str, value: float) -> str:
        if not (is_fraction(name) and 0 <= value <= 1):
            return f"{value:.4g}"
        return format_percentage(value, count, with_interval=with_interval and name == "accuracy")

    named = ((name, value) for name, value in metrics.items() if name != "samples")
    return ", ".join(f"{name.replace('_', ' ')} {shown(name, value)}" for name, value in named)
