"""The `stn apply` command, which applies a saved alignment to a scan or to points."""

import logging

from stn._base.errors import InputError
from stn._base.outputs import Outputs
from stn.cli import _points
from stn.cli._keys import ApplyKeys
from stn.registration import Alignment, Scan, load_alignment, read_scan
from stn.registration._loading import files_of, folder_of
from stn.registration._values import looks_like_labels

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
    scan = None if is_table else _read_input(keys)
    alignment = _alignment_for(keys, scan)
    with outputs.writing(keys.output.parent) as scratch:
        target = scratch / keys.output.name
        if scan is None:
            _points.transform_table(keys.input, target, alignment, keys.lps, keys.encoding)
        else:
            alignment.apply(scan, fill=keys.fill).save(target)
    log.info("Wrote %s", keys.output)
    # Exit with status 1 if the registration probably failed. `load_alignment` has already warned
    # the user about that failure.
    return 1 if alignment.report and alignment.report.failure else 0


def _read_input(keys: ApplyKeys) -> Scan:
    scan = read_scan(keys.input, labels=bool(keys.labels), form=keys.form)
    is_undecided = keys.labels is None and not scan._storage.labels
    if is_undecided and looks_like_labels(scan.values, scan.ndim, scan._storage):
        raise InputError(
            f"{keys.input} looks like a label map, whose values must not be blended; add "
            "labels=true if it is one, or labels=false to interpolate it linearly"
        )
    return scan


def _alignment_for(keys: ApplyKeys, scan: Scan | None) -> Alignment:
    fixed, moving = (path and read_scan(path, form=keys.form) for path in (keys.fixed, keys.moving))
    # If the alignment is given as ITK transform files, its coordinate system must come from a scan,
    # because those files don't record it. Without `inverse`, the input scan is the default for
    # `moving`. With `inverse=true`, the input scan is the default for `fixed`.
    if not folder_of(keys.alignment):
        fixed, moving = (fixed or scan, moving) if keys.inverse else (fixed, moving or scan)
    alignment = load_alignment(keys.alignment, fixed=fixed, moving=moving)
    return alignment.inverse() if keys.inverse else alignment
