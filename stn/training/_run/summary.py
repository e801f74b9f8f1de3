"""summary.json, and metrics as people read them."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import stn
from stn._base.errors import InputError
from stn._base.files import write_text
from stn._checkpoints.format import to_builtins
from stn._checkpoints.header import versions
from stn._checkpoints.migration import summary_up_to_date
from stn.backends import call_path
from stn.tasks import Task, _name_of
from stn.training._run.folder import SUMMARY

Summary = dict[str, Any]


def prefixed(split: str, metrics: Mapping[str, float]) -> Summary:
    """JSON has no NaN."""
    return {f"{split}_{k}": value if math.isfinite(value) else None for k, value in metrics.items()}


def setting(task: Task, device: torch.device) -> Summary:
    return {
        "task": _name_of(task),
        "headline": task.headline,
        "backend": stn.backend(device.type),
        "call_path": call_path(device).name,
        "versions": versions(),
    }


def write_summary(folder: Path, summary: Summary) -> None:
    write_text(folder / SUMMARY, json.dumps(to_builtins(summary), indent=2) + "\n")


def read_summary(folder: Path) -> Summary | None:
    """Of a finished training run."""
    if not (folder / SUMMARY).is_file():
        return None
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / SUMMARY} is damaged: {error}") from error
    for key in ("train_steps", "seed"):
        if not isinstance(summary, dict) or not isinstance(summary.get(key), int):
            raise InputError(f"{folder / SUMMARY} is damaged: it lacks '{key}'")
    return summary_up_to_date(summary)


def is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "macro_f1")) and "/" not in metric


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {value:{'.2%' if is_share(name) else '.4g'}}"
        for name, value in metrics.items()
        if name != "samples"
    )
