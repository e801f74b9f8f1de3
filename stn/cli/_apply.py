"""The `stn apply` command, which applies a saved alignment to a scan or to points."""

import logging
from pathlib import Path

from stn._base.errors import InputError
from stn._base.outputs import Outputs
from stn.cli import _points
from stn.cli._keys import ApplyKeys
from stn.registration import Alignment, Scan, load_alignment, read_scan
from stn.registration._loading import files_of, folder_of

log = logging.getLogger(__name__)


def apply(keys: ApplyKeys) -> int:
    inputs = [keys.input, *files_of(keys.alignment), *filter(None, (keys.fixed, keys.moving))]
    outputs = Outputs(keys.overwrite, inputs)
    outputs.check([keys.output])
    is_table = keys.input.suffix.lower() in _points.SUFFIXES
    if is_table and keys.output.suffix.lower() != ".csv":
        raise InputError(
            f"points are written as CSV, so output must end in .csv, got {keys.output}"
        )
    if keys.lps and not is_table:
        raise InputError(
            f"lps=true applies only to a table of points, got input={keys.input}; remove lps=true, "
            "as a scan's header defines its coordinates"
        )
    with outputs.writing(keys.output.parent) as scratch:
        target = scratch / keys.output.name
        if is_table:
            _points.transform_table(
                keys.input, target, _alignment_for(keys), keys.lps, keys.encoding
            )
        else:
            _resample_scan(keys, target)
    log.info("Wrote %s", keys.output)
    return 0


def _resample_scan(keys: ApplyKeys, target: Path) -> None:
    scan = read_scan(keys.input, labels=keys.labels, form=keys.form)
    if not scan._storage.labels and _looks_like_labels(scan):
        log.warning("Warning: %s looks like a label map; if it is one, add labels=true", keys.input)
    _alignment_for(keys, scan).apply(scan, fill=keys.fill).save(target)


def _alignment_for(keys: ApplyKeys, scan: Scan | None = None) -> Alignment:
    fixed, moving = (path and read_scan(path, form=keys.form) for path in (keys.fixed, keys.moving))
    # ITK files don't record their coordinate system, so use the input scan's unless one is given.
    if not folder_of(keys.alignment):
        fixed, moving = (fixed or scan, moving) if keys.inverse else (fixed, moving or scan)
    alignment = load_alignment(keys.alignment, fixed=fixed, moving=moving)
    return alignment.inverse() if keys.inverse else alignment


def _looks_like_labels(scan: Scan) -> bool:
    """Return whether the values are integers that are mostly equal between neighboring voxels."""
    values = scan.values
    current, following = values[:-1], values[1:]
    if values.dim() > scan.ndim or (values.is_floating_point() and values.frac().any()):
        return False
    return bool(((current == following) & (current != 0)).sum() > 0.6 * (current != 0).sum())
