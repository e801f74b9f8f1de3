"""The `stn register` command, which aligns two scans and writes the results to a folder."""

import importlib.util
import json
import logging
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import stn
from stn import registration
from stn._base.errors import InputError, first_line
from stn._base.files import write_text
from stn._base.outputs import Outputs, files_in
from stn.cli import _points
from stn.cli._keys import RegisterKeys
from stn.registration import Alignment, Scan, _alignment, _files, _measures, _values
from stn.registration._loading import files_of
from stn.registration._sampling import check_fill
from stn.registration._scan import in_one_world

log = logging.getLogger(__name__)

_SUMMARY, _FIGURE = "summary.json", "before_after.png"
_STEMS = ("warped", "warped_labels", "uncertainty")
_SUFFIXES = (".nii.gz", ".png", ".tif", ".npy", ".nrrd")
_INPUTS = ("fixed", "moving", "fixed_labels", "moving_labels", "fixed_mask", "moving_mask")


def register(keys: RegisterKeys) -> int:
    paths = {name: path for name in _INPUTS if (path := getattr(keys, name))}
    if keys.fixed_labels and not keys.moving_labels:
        raise InputError("fixed_labels is only used to compute Dice, which needs moving_labels too")
    if (
        keys.transform in ("projective", "deformable")
        and importlib.util.find_spec("nibabel") is None
    ):
        raise InputError(
            f"a {keys.transform} transform is saved as a NIfTI file, which needs nibabel; run: "
            "pip install nibabel"
        )
    outputs = Outputs(keys.overwrite, _inputs(keys, paths.values()))
    stems = [stem for stem in _STEMS if keys.moving_labels or stem != "warped_labels"]
    warped = [stem + suffix for stem in stems for suffix in _SUFFIXES]
    names = [_SUMMARY, _FIGURE, *_alignment.FILES, *warped]
    outputs.check(keys.output_dir / name for name in names)
    # The transform is saved as either a matrix file or a field file. Remove an old file of the
    # other kind, because it could be mistaken for the new result.
    with outputs.writing(keys.output_dir, outdated=_alignment.FILES) as scratch:
        scans = {
            name: registration.read_scan(path, labels="_" in name, form=keys.form)
            for name, path in paths.items()
        }
        scans["fixed"], scans["moving"] = in_one_world(scans["fixed"], scans["moving"])
        _check_before_fit(keys, scans)
        started = time.perf_counter()
        alignment = _run_registration(keys, scans)
        seconds = time.perf_counter() - started
        log.info("Fitted in %.1f s; writing the results", seconds)
        summary = {
            **{name: str(path) for name, path in paths.items()},
            "seconds": round(seconds, 3),
            **_write_results(scratch, alignment, scans, keys.fill),
            "smoothness": keys.smoothness,
            "checkpoint": keys.checkpoint,
            "version": stn.__version__,
        }
        write_text(scratch / _SUMMARY, json.dumps(summary, indent=2) + "\n")
        written = files_in(scratch)
    for name in (stem + suffix for stem in _STEMS for suffix in _SUFFIXES):
        if name not in written and (keys.output_dir / name).exists():
            log.info("%s already existed, and is not a result of this registration", name)
    _log_summary(summary, keys.output_dir)
    return 1 if summary["failure"] else 0


def _inputs(keys: RegisterKeys, scans: Iterable[Path]) -> list[Path]:
    """Return all the files that the command reads, so that none of them is overwritten."""
    inputs = [*scans, *(files_of(keys.start) if keys.start else ())]
    inputs += filter(None, (keys.fixed_points, keys.moving_points))
    # `checkpoint` may be the output folder of a training run. Count that folder's summary.json as
    # an input too, so that this command's summary.json does not replace it.
    if keys.checkpoint:
        inputs += [Path(keys.checkpoint), Path(keys.checkpoint, _SUMMARY)]
    return inputs


def _check_before_fit(keys: RegisterKeys, scans: dict[str, Scan]) -> None:
    """Check `fill`, the label maps and the masks now, so that no mistake wastes the slow fit."""
    check_fill(keys.fill, scans["moving"])
    for name, scan in scans.items():
        if name.endswith("_labels"):
            _measures.checked_labels(name, scan, scans[name.removesuffix("_labels")]._grid)
        if name.endswith("_mask") or (name.endswith("_labels") and keys.fixed_labels):
            _values.check_background(name, scan.values, scan.ndim, scan._storage)


def _run_registration(keys: RegisterKeys, scans: dict[str, Scan]) -> Alignment:
    fixed = scans["fixed"]
    try:
        # Convert float64 to float32 before moving to the device, because Apple GPUs have no
        # float64. The fit runs in float32 in any case.
        values = fixed.values.float() if fixed.values.dtype == torch.float64 else fixed.values
        fixed = Scan._from_parts(values.to(torch.device(keys.device)), fixed._grid, fixed._storage)
    except (RuntimeError, AssertionError) as error:  # A CPU-only torch raises AssertionError.
        raise InputError(f"device={keys.device} can't be used: {first_line(error)}") from error
    fixed_points, moving_points = (
        path and _points.read_landmarks(path, scans[side]._grid)
        for side, path in (("fixed", keys.fixed_points), ("moving", keys.moving_points))
    )
    with warnings.catch_warnings():
        # Hide the warning about a failed registration, because `_log_summary` reports the failure.
        warnings.filterwarnings("ignore", "the registration has probably failed")
        return registration.register(
            fixed,
            scans["moving"],
            keys.transform,
            keys.metric,
            fixed_mask=scans.get("fixed_mask"),
            moving_mask=scans.get("moving_mask"),
            fixed_points=fixed_points,
            moving_points=moving_points,
            start=keys.start,
            smoothness=keys.smoothness,
            checkpoint=keys.checkpoint,
            refine=keys.refine,
            allow=keys.allow,
            progress=keys.progress,
        )


def _write_results(
    folder: Path, alignment: Alignment, scans: dict[str, Scan], fill: float | None
) -> dict[str, Any]:
    """Write every result file except the summary, and return the entries for the summary."""
    _save(alignment.apply(scans["moving"], False, fill=fill), folder, "warped")
    if "moving_labels" in scans:
        _save(alignment.apply(scans["moving_labels"]), folder, "warped_labels")
    _save(alignment.uncertainty(), folder, "uncertainty")
    alignment._write(folder)
    alignment.save_overlay(folder / _FIGURE, scans["fixed"], scans["moving"])
    if "fixed_labels" not in scans:
        return alignment.evaluate()
    return alignment.evaluate(
        fixed_labels=scans["fixed_labels"], moving_labels=scans["moving_labels"]
    )


def _save(scan: Scan, folder: Path, stem: str) -> None:
    scan.save(folder / (stem + _files.usual_suffix(scan.values, scan._grid, scan._storage)))


def _log_summary(summary: dict[str, Any], folder: Path) -> None:
    log.info("Transform   %(transform)s (metric: %(metric)s)", summary)
    log.info("Similarity  %(before).3f before, %(after).3f after", summary["similarity"])
    jacobian = summary["jacobian"]
    folds = f"{jacobian['folded']:.3%} of the voxels fold" if jacobian["folded"] else "no folds"
    log.info("Jacobian    %.2f to %.2f, %s", jacobian["min"], jacobian["max"], folds)
    if (dice := summary.get("dice")) and dice["labels"]:
        scores = dice["before"], dice["after"], len(dice["labels"])
        log.info("Dice        %.3f before, %.3f after, over %d labels", *scores)
    elif dice:
        log.warning("Warning: the two label maps have no label in common, so Dice is not reported")
    log.info("The results are in %s; check the alignment in %s", folder, _FIGURE)
    if summary["failure"]:
        log.error("error: the registration has probably failed: %s", summary["failure"])
