"""Compare our registration with ANTs on real brain scans, for docs/registration-results.md."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.registration.pairs import ScanPair, between_subjects, rotated_pairs

SMOOTH = {"smoothness": 2}


class Row(NamedTuple):
    title: str
    pairs: str
    ants: str  # The `type_of_transform` argument for ANTs.
    ours: Sequence[dict[str, Any]]  # The options of our `register`, one dict per table row.


ROWS = (
    Row("2D", "slices", "SyN", ({}, SMOOTH)),
    Row("3D", "volumes", "SyN", ({}, SMOOTH)),
    Row("2D, two contrasts", "slices-contrasts", "SyN", ({},)),
    Row("3D at 2 mm, two contrasts", "volumes-contrasts", "SyN", ({},)),
    Row("2D, affine", "slices", "Affine", ({"transform": "affine"},)),
    Row("3D, rigid, two contrasts", "turned", "Rigid", ({"transform": "rigid"},)),
)


def _pairs(name: str, data: Path, work: Path) -> list[ScanPair]:
    if written := sorted((work / name).glob("*/truth.npz")):
        return [ScanPair(path.parent) for path in written]
    folder, count = (data / "2D", 20) if name.startswith("slices") else (data / "3D", 4)
    subjects = sorted(folder.glob("OASIS_*"))
    if len(subjects) < count:
        raise SystemExit(f"{folder} must hold at least {count} folders named OASIS_*")
    subjects = subjects[-count:] if name.startswith("slices") else subjects[:count]
    if name == "turned":
        return rotated_pairs(subjects, work / name)
    contrasts, half_size = 1 + name.endswith("contrasts"), name == "volumes-contrasts"
    return between_subjects(subjects, work / name, contrasts=contrasts, half_size=half_size)


def _dice(fixed: np.ndarray, moving: np.ndarray, moving_indices: np.ndarray) -> float:
    """Return the mean Dice coefficient over the labels that are present in both label maps.

    `moving_indices` gives the matching position in `moving` for each voxel of `fixed`.
    """
    nearest = np.rint(moving_indices).astype(np.int32)
    inside = ((nearest >= 0) & (nearest < moving.shape)).all(-1)
    warped = np.zeros_like(moving, shape=fixed.shape)
    warped[inside] = moving[tuple(nearest[inside].T)]
    maps = [x.astype(np.uint8).ravel() for x in (fixed, moving, warped, fixed[fixed == warped])]
    in_fixed, in_moving, in_warped, in_both = (np.bincount(x, minlength=256)[1:] for x in maps)
    shared = (in_fixed > 0) & (in_moving > 0)
    return float(np.mean(2 * in_both[shared] / (in_fixed + in_warped)[shared]))


def _jacobian(moving_indices: np.ndarray) -> np.ndarray:
    u, v, *w = (np.gradient(component) for component in np.moveaxis(moving_indices, -1, 0))
    if not w:
        return u[0] * v[1] - u[1] * v[0]
    terms = [u[i] * (v[i - 2] * w[0][i - 1] - v[i - 1] * w[0][i - 2]) for i in range(3)]
    return terms[0] + terms[1] + terms[2]


def _scores(pair: ScanPair, name: str) -> dict[str, float]:
    truth, moving_indices = np.load(pair.folder / "truth.npz"), np.load(pair.folder / f"{name}.npy")
    scores = json.loads((pair.folder / f"{name}.json").read_text())
    if "turn" in truth:
        voxels = np.argwhere(truth["brain"])
        errors = moving_indices[tuple(voxels.T)] - (voxels @ truth["turn"].T + truth["shift"])
        return scores | {"error": np.linalg.norm(errors, axis=1).mean()}
    labels, jacobian = truth["fixed_labels"], _jacobian(moving_indices)
    return scores | {
        "dice": _dice(labels, truth["moving_labels"], moving_indices),
        "roughness": np.log(jacobian[labels > 0].clip(1e-9)).std(),
        "folded": (jacobian <= 0).mean(),
    }


def _run(
    python: str, tool: str, options: dict[str, Any], name: str, pairs: Sequence[ScanPair]
) -> dict[str, float]:
    """Register the pairs on one thread, and return the mean scores and the peak memory.

    Saved results of ANTs are reused, because its runs take minutes.
    """
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS")
    environment = os.environ | dict.fromkeys(threads, "1") | {"ANTS_RANDOM_SEED": "1"}
    pending = [p.folder for p in pairs if tool == "stn" or not (p.folder / f"{name}.json").exists()]
    # All 2D pairs run in one process. Each 3D pair gets its own, to measure its own peak memory.
    for folders in [pending] if len(pairs) > 4 and pending else [[folder] for folder in pending]:
        command = [python, Path(__file__).with_name("run.py"), tool, json.dumps(options), name]
        subprocess.run([*map(str, command), *folders], env=environment, check=True)
    scores = [_scores(pair, name) for pair in pairs]
    means = {key: float(np.mean([each[key] for each in scores])) for key in scores[0]}
    return means | {"megabytes": max(each["megabytes"] for each in scores)}


def _cells(scores: dict[str, float], ants_scores: dict[str, float] | None) -> list[str]:
    if "error" in scores:
        quality = [f"{scores['error']:.3f} mm", "", ""]
    else:
        quality = [f"{scores['dice']:.3f}", f"{scores['roughness']:.2f}", f"{scores['folded']:.3%}"]
    speed = f"{ants_scores['cpu'] / scores['cpu']:.1f}x" if ants_scores else ""
    return [*quality, f"{scores['cpu']:.3g}", speed, f"{scores['megabytes'] / 1000:.2f}"]


def _lines(row: Row, pairs: Sequence[ScanPair], ants: str | None) -> Iterator[list[str]]:
    ants_scores = None
    if ants:
        ants_scores = _run(ants, "ants", {"type_of_transform": row.ants}, f"ants-{row.ants}", pairs)
        yield [row.title, f"ANTs `{row.ants}`", *_cells(ants_scores, None)]
    for options in row.ours:
        label = ", ".join(f"`{key}={value}`" for key, value in options.items()) or "defaults"
        scores = _run(sys.executable, "stn", options, "stn", pairs)
        yield [row.title, f"Ours, {label}", *_cells(scores, ants_scores)]


def measure(data: Path, work: Path, ants: str | None, rows: Sequence[Row] = ROWS) -> str:
    """Run the registration benchmark, and return the results as a Markdown table.

    `data` is the folder of OASIS scans, and `ants` is a Python interpreter with antspyx installed.
    The image pairs and the results are written to `work`.
    """
    heading = ["Dice or error", "Roughness", "Folded", "CPU seconds", "Speed-up", "Peak GB"]
    lines = [["Pairs", "Method", *heading]]
    for row in rows:
        for line in _lines(row, _pairs(row.pairs, data, work), ants):
            print(*line, sep="  ", flush=True)
            lines.append(line)
    return report.table(lines)
