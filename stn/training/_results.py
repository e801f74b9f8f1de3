"""Reading and writing a run's metrics.csv and summary.json."""

import csv
import json
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import stn
from stn.data._errors import InputError
from stn.data._files import write_text
from stn.training._run_folder import SUMMARY

_PACKAGES = ("torch", "torchvision", "lightning", "hydra-core", "numpy", "pillow")


def versions(packages: tuple[str, ...] = _PACKAGES) -> dict[str, str | None]:
    found: dict[str, str | None] = {"stn": stn.__version__, "python": platform.python_version()}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The filled cells of each row, less a last row that a kill or a full disk cut short."""
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    rows = csv.DictReader(text[: text.rfind("\n") + 1].splitlines())
    return [
        {key: cell for key, cell in row.items() if key and cell} for row in rows if row.get("step")
    ]


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any] | None:
    if not (folder / SUMMARY).is_file():
        return None
    try:
        return json.loads((folder / SUMMARY).read_bytes())
    except ValueError as error:
        raise InputError(f"{folder / SUMMARY} is damaged: {error}") from error


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {value:.2%}"
        if name.endswith("accuracy")
        else f"{name.replace('_', ' ')} {value:.4g}"
        for name, value in metrics.items()
        if name != "samples"
    )
