"""The `stn register` command, which aligns two scans and writes the results to a folder."""

import dataclasses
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
from stn.cli._keys import RegisterKeys
from stn.registration import Alignment, Scan, _alignment, _files, _measures
from stn.registration._loading import files_of
from stn.registration._overlay import draw_overlay
from stn.registration._planes import identity_steps
from stn.registration._scan import in_world_of

log = logging.getLogger(__name__)

_SUMMARY, _FIGURE = "summary.json", "before_after.png"
_SUFFIXES = (".nii.gz", ".png", ".tif", ".npy")
_INPUTS = ("fixed", "moving", "fixed_labels", "moving_labels", "fixed_mask", "moving_mask")


def register(keys: RegisterKeys) -> int:
    paths = {name: path for name in _INPUTS if (path := getattr(keys, name))}
    if keys.fixed_labels and not keys.moving_labels:
        raise InputError("fixed_labels is only used to compute Dice, which needs moving_labels too")
    if keys.transform == "deformable" and importlib.util.find_spec("nibabel") is None:
        raise InputError(
            "a deformation is saved as a NIfTI file, which needs nibabel; run: pip install nibabel"
        )
    outputs = Outputs(keys.overwrite, _inputs(keys, paths.values()))
    stems = ["warped", "warped_labels"] if keys.moving_labels else ["warped"]
    warped = [stem + suffix for stem in stems for suffix in _SUFFIXES]
    names = [_SUMMARY, _FIGURE, *_alignment.FILES, *warped]
    outputs.check(keys.output_dir / name for name in names)
    # Remove an old transform file of the other format, which could be mistaken for the new result.
    with outputs.writing(keys.output_dir, outdated=_alignment.FILES) as scratch:
        scans = {
            name: registration.read_scan(path, labels="_" in name, form=keys.form)
            for name, path in paths.items()
        }
        for side in ("fixed", "moving"):
            if (name := f"{side}_labels") in scans:
                scans[name] = in_world_of(scans[side]._grid, scans[name], name, side)
                # Validate the label map now, so that a wrong file fails before the slow fit.
                _measures.label_numbers(name, scans[name])
        started = time.perf_counter()
        alignment = _run_registration(keys, scans)
        seconds = time.perf_counter() - started
        log.info("Fitted in %.1f s; writing the results", seconds)
        summary = {
            **{name: str(path) for name, path in paths.items()},
            "seconds": round(seconds, 3),
            **_write_results(scratch, alignment, scans),
            "smoothness": keys.smoothness,
            "checkpoint": keys.checkpoint,
            "version": stn.__version__,
        }
        write_text(scratch / _SUMMARY, json.dumps(summary, indent=2) + "\n")
        written = files_in(scratch)
    for name in (stem + suffix for stem in ("warped", "warped_labels") for suffix in _SUFFIXES):
        if name not in written and (keys.output_dir / name).exists():
            log.info("%s already existed, and is not a result of this registration", name)
    _log_summary(summary, keys.output_dir)
    return 1 if summary["failure"] else 0


def _inputs(keys: RegisterKeys, scans: Iterable[Path]) -> list[Path]:
    """Return all the files that the command reads, so that none of them is overwritten."""
    inputs = [*scans, *(files_of(keys.start) if keys.start else ())]
    if keys.checkpoint:  # A run folder has its own summary.json, which must not be replaced.
        inputs += [Path(keys.checkpoint), Path(keys.checkpoint, _SUMMARY)]
    return inputs


def _run_registration(keys: RegisterKeys, scans: dict[str, Scan]) -> Alignment:
    fixed = scans["fixed"]
    try:
        fixed = Scan._from_parts(
            fixed.values.to(torch.device(keys.device)), fixed._grid, fixed._storage
        )
    except (RuntimeError, AssertionError) as error:  # A CPU-only torch raises AssertionError.
        raise InputError(f"device={keys.device} can't be used: {first_line(error)}") from error
    with warnings.catch_warnings():
        # `_log_summary` reports the failure, so the warning would repeat it.
        warnings.filterwarnings("ignore", "the registration has probably failed")
        return registration.register(
            fixed,
            scans["moving"],
            keys.transform,
            keys.metric,
            fixed_mask=scans.get("fixed_mask"),
            moving_mask=scans.get("moving_mask"),
            start=keys.start,
            smoothness=keys.smoothness,
            checkpoint=keys.checkpoint,
            refine=keys.refine,
            allow=keys.allow,
            progress=keys.progress,
        )


def _write_results(folder: Path, alignment: Alignment, scans: dict[str, Scan]) -> dict[str, Any]:
    """Write every result file except the summary, and return the entries for the summary."""
    assert alignment.report
    fixed, moving = scans["fixed"], scans["moving"]
    unaligned = Alignment(identity_steps(fixed._grid, moving._grid), fixed._grid, moving._grid)
    warped, jacobian = alignment.apply(moving), alignment.jacobian()
    _save(warped, folder, "warped")
    alignment._write(folder)
    draw_overlay(folder / _FIGURE, fixed, unaligned.apply(moving), warped, jacobian)
    report = dataclasses.asdict(alignment.report)
    summary = {
        "status": "failed" if report["failure"] else "aligned",
        "similarity": {when: report.pop(when) for when in ("before", "after")},
        **report,
        "matrix": alignment.matrix.tolist(),
        "jacobian": _measures.jacobian_range(jacobian),
    }
    if labels := scans.get("moving_labels"):
        warped_labels = alignment.apply(labels)
        _save(warped_labels, folder, "warped_labels")
        if target := scans.get("fixed_labels"):
            summary["dice"] = _measures.dice_table(
                target, labels, unaligned.apply(labels), warped_labels
            )
    return summary


def _save(scan: Scan, folder: Path, stem: str) -> None:
    possible = _files.supported_suffixes(scan.values, scan._grid, scan._storage)
    preferred = _SUFFIXES[1:] if scan._grid.world == "pixels" else _SUFFIXES
    scan.save(folder / (stem + next(suffix for suffix in preferred if suffix in possible)))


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
