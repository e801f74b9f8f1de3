"""`stn apply`."""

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
        raise InputError(f"points are written as CSV, so output must end in .csv: {keys.output}")
    if keys.lps and not is_table:
        raise InputError("lps is for points; a scan's header gives its world")
    with outputs.writing(keys.output.parent) as scratch:
        target = scratch / keys.output.name
        if is_table:
            _points.carry(keys.input, target, _alignment_for(keys), keys.lps, keys.encoding)
        else:
            _carry_scan(keys, target)
    log.info("Wrote %s", keys.output)
    return 0


def _carry_scan(keys: ApplyKeys, target: Path) -> None:
    scan = read_scan(keys.input, labels=keys.labels, form=keys.form)
    if not scan._storage.labels and _looks_like_labels(scan):
        log.warning("Warning: %s looks like a label map; if so, add labels=true", keys.input)
    _alignment_for(keys, scan).apply(scan, fill=keys.fill).save(target)


def _alignment_for(keys: ApplyKeys, scan: Scan | None = None) -> Alignment:
    fixed, moving = (path and read_scan(path, form=keys.form) for path in (keys.fixed, keys.moving))
    if not folder_of(keys.alignment):  # ITK's files don't say which world they are for
        fixed, moving = (fixed or scan, moving) if keys.inverse else (fixed, moving or scan)
    alignment = load_alignment(keys.alignment, fixed=fixed, moving=moving)
    return alignment.inverse() if keys.inverse else alignment


def _looks_like_labels(scan: Scan) -> bool:
    """Whole numbers that seldom change from one voxel of the foreground to the next."""
    values = scan.values
    here, ahead = values[:-1], values[1:]
    if values.dim() > scan.ndim or (values.is_floating_point() and values.frac().any()):
        return False
    return bool(((here == ahead) & (here != 0)).sum() > 0.6 * (here != 0).sum())
