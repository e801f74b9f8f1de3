"""Compare our registration with other tools on public data, for docs/registration-results.md."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from scipy import ndimage

from benchmarks import report
from benchmarks.registration import sets
from benchmarks.registration.pairs import ScanPair, between_subjects, hippocampi, rotated_pairs

Scores = dict[str, Any]


class Method(NamedTuple):
    title: str
    tool: str
    options: dict[str, Any]


def _ours(transform: str) -> Method:
    return Method(f"Ours, `{transform}`", "stn", {"transform": transform})


DEFAULT, RIGID = Method("Ours", "stn", {}), _ours("rigid")
SMOOTH = Method("Ours, `smoothness=2`", "stn", {"smoothness": 2})
SYN = Method("ANTs `SyN`", "ants", {"type_of_transform": "SyN"})
ANTS_RIGID = Method("ANTs `Rigid`", "ants", {"type_of_transform": "Rigid"})
SIFT, STACKREG = Method("SIFT + RANSAC", "sift", {}), Method("pystackreg", "stackreg", {})


class Row(NamedTuple):
    title: str
    pairs: str
    # The registration methods to compare. The speed-up of each stn method is computed relative to
    # the last non-stn method that ran before it.
    methods: Sequence[Method]
    unit: str = "px"
    tolerance: float = 3.0  # A registration counts as correct if its mean error is at most this.


ROWS = (
    Row("Photographs", "photographs", (SIFT, DEFAULT, _ours("projective"))),
    Row("Tiles", "tiles", (SIFT, RIGID)),
    Row("Retina", "retina", (DEFAULT,)),
    Row("Frames, 200 photons", "frames-200", (STACKREG, RIGID)),
    Row("Frames, 5 photons", "frames-5", (STACKREG, RIGID)),
    Row("Brain slices", "slices", (SYN, DEFAULT)),
    Row("Brain slices, two contrasts", "slices-contrasts", (SYN, DEFAULT)),
    Row("Liver", "liver", (SYN, DEFAULT), "mm"),
    Row("Brains", "volumes", (SYN, DEFAULT, SMOOTH)),
    Row("Heart", "heart", (SYN, DEFAULT)),
    Row("Histology", "histology", (SYN, DEFAULT), tolerance=15),
    Row("Brains at 2 mm, two contrasts", "volumes-contrasts", (SYN, DEFAULT)),
    Row("Small volumes", "volumes-small", (SYN, DEFAULT)),
    Row("Slabs", "slabs", (ANTS_RIGID, RIGID), "mm"),
    Row("Rotated brains, two contrasts", "turned", (RIGID,), "mm"),
    Row("Unrelated images", "unrelated", (DEFAULT,)),
)


def _write_brains(name: str, data: Path, folder: Path) -> None:
    source, count = (data / "2D", 20) if name.startswith("slices") else (data / "3D", 4)
    subjects = sorted(source.glob("OASIS_*"))
    if len(subjects) < count:
        raise SystemExit(f"{source} must hold at least {count} folders named OASIS_*")
    subjects = subjects[-count:] if name.startswith("slices") else subjects[:count]
    if name == "turned":
        rotated_pairs(subjects, folder)
    elif name == "volumes-small":
        hippocampi(subjects, folder)
    else:
        contrasts, half_size = 1 + name.endswith("contrasts"), name == "volumes-contrasts"
        between_subjects(subjects, folder, contrasts=contrasts, half_size=half_size)


def _pairs(name: str, data: Path, work: Path) -> list[ScanPair]:
    folder, (kind, *numbers) = work / name, name.split("-")
    if not (folder / "complete").exists():
        if kind in ("slices", "volumes", "turned"):
            _write_brains(name, data, folder)
        else:
            getattr(sets, kind)(data, folder, *map(int, numbers))
        if not folder.exists():
            raise SystemExit(f"{data} has no data for {name}; see docs/registration-results.md")
        (folder / "complete").touch()
    return [ScanPair(path.parent) for path in sorted(folder.glob("*/truth.npz"))]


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


def _scores(pair: ScanPair, name: str) -> Scores:
    truth, moving_indices = np.load(pair.folder / "truth.npz"), np.load(pair.folder / f"{name}.npy")
    scores = json.loads((pair.folder / f"{name}.json").read_text())
    if "fixed_labels" in truth:
        labels = truth["fixed_labels"]
        return scores | {
            "dice": _dice(labels, truth["moving_labels"], moving_indices),
            "roughness": np.log(_jacobian(moving_indices)[labels > 0].clip(1e-9)).std(),
        }
    if "points" not in truth:  # The two images are unrelated, so any alignment is wrong.
        return scores | {"error": np.inf}
    found = [
        ndimage.map_coordinates(axis, truth["points"].T, order=1, mode="nearest")
        for axis in np.moveaxis(moving_indices, -1, 0)
    ]
    moving: Any = nibabel.load(pair.folder / "moving.nii")
    errors = (np.transpose(found) - truth["targets"]) * moving.header.get_zooms()
    return scores | {"error": np.linalg.norm(errors, axis=1).mean()}


def _run(python: str, method: Method, pairs: Sequence[ScanPair], count: int = 1) -> list[Scores]:
    """Register each pair with `method`, limited to `count` CPU threads, and return the scores.

    Tools other than stn skip the pairs for which they already have saved results.
    """
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS")
    environment = os.environ | dict.fromkeys(threads, str(count)) | {"ANTS_RANDOM_SEED": "1"}
    tool, options = method.tool, json.dumps(method.options)
    pending = [p.folder for p in pairs if tool == "stn" or not (p.folder / f"{tool}.json").exists()]
    # Large pairs each get their own process, so that the peak memory is that of one registration.
    is_large = (pairs[0].folder / "fixed.nii").stat().st_size > 2**24
    for folders in [[folder] for folder in pending] if is_large or not pending else [pending]:
        command = [python, Path(__file__).with_name("run.py"), tool, options, tool, *folders]
        subprocess.run(list(map(str, command)), env=environment, check=True)
    return [_scores(pair, tool) for pair in pairs]


def _quality(row: Row, scores: Sequence[Scores]) -> list[str]:
    if "dice" in scores[0]:
        dice, roughness = (np.mean([each[key] for each in scores]) for key in ("dice", "roughness"))
        return ["", f"Dice {dice:.3f}, roughness {roughness:.2f}"]
    errors = np.array([each["error"] for each in scores])
    summary = f"{np.mean(errors):.3g} / {np.median(errors):.3g} {row.unit}"
    right = f"{(errors <= row.tolerance).sum()} of {len(errors)}"
    return [right, summary if np.isfinite(errors).any() else ""]


def _failure_check(outcomes: Sequence[tuple[bool, bool]]) -> str:
    """Report how many wrong registrations stn failed to flag, and how many correct ones it flagged.

    Each outcome is a pair `(is_right, is_flagged)`.
    """
    wrong, right = ([flag for is_right, flag in outcomes if is_right == x] for x in (False, True))
    return (
        f"Of our {len(wrong)} wrong results, {wrong.count(False)} are not flagged as failures. "
        f"Of our {len(right)} right results, {right.count(True)} are flagged."
    )


def _second_thread(pairs: Sequence[ScanPair]) -> str:
    """Compare the wall times on one and two threads, taking the better of two alternating runs."""
    runs = [_run(sys.executable, DEFAULT, pairs, count) for count in (1, 2, 1, 2)]
    seconds = np.array([[each["wall"] for each in scores] for scores in runs])
    one, two = seconds.reshape(2, 2, -1).min(0).mean(1)
    return (
        f"One pair of brains takes {one:.2f} s on one thread and {two:.2f} s on two, which is "
        f"{one / two:.2f} times as fast."
    )


def measure(data: Path, work: Path, peers: str | None, rows: Sequence[Row] = ROWS) -> str:
    """Run the registration benchmark, and return the results in Markdown.

    `data` holds the data sets, and `peers` is a Python interpreter with antspyx and pystackreg
    installed. The image pairs and the results are written to `work`.
    """
    heading = ["Right", "Mean / median error, or Dice", "Flagged", "CPU seconds", "Speed-up"]
    lines, outcomes = [["Pairs", "Method", *heading, "Peak GB"]], []
    for row in rows:
        pairs, peer_seconds = _pairs(row.pairs, data, work), None
        for method in row.methods:
            python = sys.executable if method.tool in ("stn", "sift") else peers
            if python is None:
                continue
            scores = _run(python, method, pairs)
            seconds, flagged, speed_up = np.mean([each["cpu"] for each in scores]), "", ""
            if method.tool == "stn":
                flagged = str(sum(bool(each["failure"]) for each in scores))
                speed_up = f"{peer_seconds / seconds:.1f}x" if peer_seconds else ""
                scored = [each for each in scores if "error" in each]
                outcomes += [(x["error"] <= row.tolerance, bool(x["failure"])) for x in scored]
            else:
                peer_seconds = seconds
            memory = f"{max(each['megabytes'] for each in scores) / 1000:.2f}"
            cost = [f"{seconds:.3g}", speed_up, memory]
            lines.append([row.title, method.title, *_quality(row, scores), flagged, *cost])
            print(*lines[-1], sep="  ", flush=True)
    parts = [report.table(lines), _failure_check(outcomes)]
    if any(row.pairs == "volumes" for row in rows):
        parts.append(_second_thread(_pairs("volumes", data, work)))
    return "\n\n".join(parts)
