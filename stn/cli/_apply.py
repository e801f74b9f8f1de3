"""The `stn apply` command, which applies a saved alignment to a scan or to points."""

import logging
from pathlib import Path

from stn._base.errors import InputError
from stn._base.outputs import Outputs
from stn.cli import _points
from stn.cli._keys import ApplyKeys
from stn.registration import Alignment, Scan, load_alignment, read_scan
from stn.registration._loading import files_of, folder_of
from stn.registration._sets.applying import (
    alignment_of_frame,
    ask_for_a_frame,
    load_set,
    open_series,
)
from stn.registration._sets.store import AlignmentStore
from stn.registration._values import might_be_label_map

log = logging.getLogger(__name__)


def apply(keys: ApplyKeys) -> int:
    inputs = [keys.input, *files_of(keys.alignment), *filter(None, (keys.fixed, keys.moving))]
    outputs = Outputs(keys.overwrite, inputs)
    outputs.check([keys.output])
    is_table = keys.input.suffix.lower() in _points.SUFFIXES
    source_suffix, target_suffix = keys.input.suffix.lower(), keys.output.suffix.lower()
    if is_table and not (target_suffix == ".csv" or target_suffix == source_suffix == ".fcsv"):
        raise InputError(
            f"points are written as CSV, so output must end in .csv, got {keys.output}"
        )
    if keys.lps and not is_table:
        raise InputError(
            f"lps=true applies only to a table of points, got input={keys.input}; remove lps=true, "
            "as a scan's header defines its coordinates"
        )
    store = load_set(keys.alignment, keys.frame)
    if store and keys.frame is None:
        if is_table:
            raise InputError(f"{ask_for_a_frame(store)}, to say which frame the points are in")
        with outputs.writing(keys.output.parent) as scratch:
            _apply_to_series(keys, store, scratch)
        log.info("Wrote %s", keys.output)
        return 0
    if keys.axes:
        raise InputError("axes applies only to a whole series, with the output_dir of `stn align`")
    scan = None if is_table else _read_input(keys)
    alignment = _alignment_for(keys, store, scan)
    alignment = alignment.inverse() if keys.inverse else alignment
    with outputs.writing(keys.output.parent) as scratch:
        target = scratch / keys.output.name
        if scan is None:
            _points.transform_table(keys.input, target, alignment, keys.lps, keys.encoding)
        else:
            alignment.apply(scan, bool(keys.labels), fill=keys.fill).save(target)
    log.info("Wrote %s", keys.output)
    # Exit with status 1 if the registration probably failed. The user has already been warned.
    return 1 if alignment.report and alignment.report.failure else 0


def _read_input(keys: ApplyKeys) -> Scan:
    scan = read_scan(keys.input, labels=bool(keys.labels), form=keys.form)
    _check_labels_key(keys, scan)
    return scan


def _check_labels_key(keys: ApplyKeys, scan: Scan) -> None:
    is_undecided = keys.labels is None and not scan._storage.labels
    if is_undecided and might_be_label_map(scan.values, scan.ndim, scan._storage):
        raise InputError(
            f"{keys.input} looks like a label map, whose values must not be blended; add "
            "labels=true if it is one, or labels=false to interpolate it linearly"
        )


def _alignment_for(keys: ApplyKeys, store: AlignmentStore | None, scan: Scan | None) -> Alignment:
    paths = keys.fixed, keys.moving
    fixed, moving = (read_scan(path, form=keys.form) if path else None for path in paths)
    if store and keys.frame is not None:
        return alignment_of_frame(store, keys.frame, fixed, moving)
    # If the alignment is given as ITK transform files, its coordinate system must come from a scan,
    # because those files don't record it. Without `inverse`, the input scan is the default for
    # `moving`. With `inverse=true`, the input scan is the default for `fixed`.
    if not folder_of(keys.alignment):
        fixed, moving = (fixed or scan, moving) if keys.inverse else (fixed, moving or scan)
    return load_alignment(keys.alignment, fixed=fixed, moving=moving)


def _apply_to_series(keys: ApplyKeys, store: AlignmentStore, scratch: Path) -> None:
    if keys.fixed or keys.moving:
        raise InputError(f"{ask_for_a_frame(store)} with a frame's number or file name")
    aligned = open_series(
        store,
        keys.input,
        axes=keys.axes,
        form=keys.form,
        fill=keys.fill,
        labels=bool(keys.labels),
        inverse=keys.inverse,
        scratch=scratch,
    )
    _check_labels_key(keys, aligned.typical())
    store.warn_of_flagged_frames()
    aligned.write(scratch / keys.output.name)
