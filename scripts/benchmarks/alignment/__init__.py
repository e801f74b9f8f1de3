"""Compare `align` with pystackreg and ANTs on public data, for docs/align-results.md."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from benchmarks import report
from benchmarks.alignment import sets


class Method(NamedTuple):
    title: str
    tool: str  # A function in run.py.
    option: str


STACKREG = [Method(f"pystackreg, `{x}`", "stackreg", x) for x in ("previous", "first", "mean")]
MOTION_CORRECTION = [Method("ANTs `motion_correction`", "ants_series", "BOLDRigid")]
BUILD_TEMPLATE = [Method("ANTs `build_template`", "ants_template", "SyN")]
RIGID, DEFORMABLE = (Method("Ours", "ours", x) for x in ("rigid", "deformable"))


class Row(NamedTuple):
    title: str
    name: str  # A function in sets.py and its numeric arguments, joined by hyphens.
    peers: Sequence[Method]
    ours: Method
    unit: str = ""


ROWS = (
    Row("200 frames, 200 photons", "microscopy-200-200", STACKREG, RIGID, "px"),
    Row("200 frames, 5 photons", "microscopy-5-200", STACKREG, RIGID, "px"),
    Row("20 frames, 200 photons", "microscopy-200-20", STACKREG, RIGID, "px"),
    Row("40 MRI volumes, from one", "mri-1-40", MOTION_CORRECTION, RIGID, "mm"),
    Row("40 MRI volumes, from ten", "mri-10-40", MOTION_CORRECTION, RIGID, "mm"),
    Row("20 brain slices", "slices-20", BUILD_TEMPLATE, DEFORMABLE),
)


def series_error(matrices: np.ndarray, positions: np.ndarray, spacing: Any) -> float:
    """Return the mean distance between the same point in two aligned frames, over all pairs.

    This does not depend on where a tool places its template.
    """
    inverse = np.linalg.inv(matrices)
    points = positions @ inverse[:, :-1, :-1].transpose(0, 2, 1) + inverse[:, None, :-1, -1]
    distances = [np.linalg.norm((points - each) * spacing, axis=-1).mean() for each in points]
    return float(np.sum(distances) / (len(points) - 1))


def overlap(indices: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the mean Dice score over all pairs of aligned subjects, and the fields' roughness."""
    aligned, roughness, scores = [], [], []
    for own, found in zip(labels, np.moveaxis(indices, -1, 1), strict=True):
        aligned.append(ndimage.map_coordinates(own, found, order=0).ravel())
        (a, b), (c, d) = (np.gradient(component) for component in found)
        roughness.append(np.log((a * d - b * c).ravel()[aligned[-1] > 0].clip(1e-9)).std())
    present = [np.bincount(own.ravel(), minlength=256) > 0 for own in labels]
    for i, j in itertools.combinations(range(len(labels)), 2):
        maps = aligned[i], aligned[j], aligned[i][aligned[i] == aligned[j]]
        first, second, both = (np.bincount(x, minlength=256) for x in maps)
        scores.append((2 * both / (first + second).clip(1))[present[i] & present[j]][1:].mean())
    return float(np.mean(scores)), float(np.mean(roughness))


def _prepared(name: str, data: Path, work: Path) -> Path:
    folder, (kind, *numbers) = work / name, name.split("-")
    if not (folder / "truth.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        getattr(sets, kind)(data, folder, *map(int, numbers))
    return folder


def _run(python: str, method: Method, folder: Path, unit: str) -> tuple[float, str, float]:
    """Run `method` on one thread. Return a loss, its description, and the CPU seconds.

    The peers' results are reused if they exist.
    """
    output = folder / f"{method.tool}-{method.option}.npz"
    if method.tool == "ours" or not output.exists():
        names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS")
        environment = os.environ | dict.fromkeys(names, "1") | {"ANTS_RANDOM_SEED": "1"}
        command = [python, Path(__file__).with_name("run.py"), *method[1:], folder, output]
        subprocess.run(list(map(str, command)), env=environment, check=True)
    found, truth = np.load(output), np.load(folder / "truth.npz")
    if "labels" in truth:
        dice, roughness = overlap(found["result"], truth["labels"])
        return -dice, f"Dice {dice:.3f}, roughness {roughness:.2f}", float(found["seconds"])
    error = series_error(found["result"], truth["positions"], truth["spacing"])
    return error, f"{error:.3f} {unit}", float(found["seconds"])


def measure(data: Path, work: Path, peers: str | None, pattern: str = "") -> str:
    """Run the rows whose titles match `pattern`, and return the results as a Markdown table.

    `data` holds the data sets, and `peers` is a Python interpreter with antspyx, pystackreg and
    tifffile installed. The inputs and the results are written to `work`. The speed-up is relative
    to the most accurate of the peer's settings.
    """
    lines = [["Input", "Method", "Error, or Dice", "CPU seconds", "Speed-up"]]
    for row in (row for row in ROWS if re.search(pattern, row.title)):
        folder, others = _prepared(row.name, data, work), []
        for method in row.peers if peers else ():
            others.append(_run(str(peers), method, folder, row.unit))
            lines.append([row.title, method.title, others[-1][1], f"{others[-1][2]:.3g}", ""])
        _, quality, seconds = _run(sys.executable, row.ours, folder, row.unit)
        speed_up = f"{min(others)[2] / seconds:.1f}x" if others else ""
        lines.append([row.title, row.ours.title, quality, f"{seconds:.3g}", speed_up])
    return report.table(lines)
