"""The `stn apply` command, which applies a saved alignment to a scan or to points."""

import logging
from pathlib import Path

from stn._base.errors import InputError
from stn._base.outputs import Outputs
from stn.cli import _points
from stn.cli._keys import ApplyKeys
from stn.registration import Alignment, Scan, load_alignment, read_scan
from stn.registration._alignment import DESCRIPTION_FILE, SET_FILE
from stn.registration._loading import files_of, folder_of
from stn.registration._sampling import check_fill
from stn.registration._scan import check_same_world
from stn.registration._sets.listing import open_frames
from stn.registration._sets.resampling import AlignedFrames
from stn.registration._sets.store import AlignmentStore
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
    store = _set_of(keys)
    if store and keys.frame is None:
        if is_table:
            raise InputError(f"{_choose_a_frame(store)}, to say which frame the points are in")
        with outputs.writing(keys.output.parent) as scratch:
            _apply_to_series(keys, store, scratch)
        log.info("Wrote %s", keys.output)
        return 0
    if keys.axes:
        raise InputError("axes applies only to a whole series, with the output_dir of `stn align`")
    scan = None if is_table else _read_input(keys)
    alignment = _alignment_of_frame(keys, store) if store else _alignment_for(keys, scan)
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
    if is_undecided and looks_like_labels(scan.values, scan.ndim, scan._storage):
        raise InputError(
            f"{keys.input} looks like a label map, whose values must not be blended; add "
            "labels=true if it is one, or labels=false to interpolate it linearly"
        )


def _alignment_for(keys: ApplyKeys, scan: Scan | None) -> Alignment:
    fixed, moving = (path and read_scan(path, form=keys.form) for path in (keys.fixed, keys.moving))
    # If the alignment is given as ITK transform files, its coordinate system must come from a scan,
    # because those files don't record it. Without `inverse`, the input scan is the default for
    # `moving`. With `inverse=true`, the input scan is the default for `fixed`.
    if not folder_of(keys.alignment):
        fixed, moving = (fixed or scan, moving) if keys.inverse else (fixed, moving or scan)
    return load_alignment(keys.alignment, fixed=fixed, moving=moving)


def _set_of(keys: ApplyKeys) -> AlignmentStore | None:
    """Return the alignments of a set, if `alignment` is the output_dir of `stn align`."""
    folder = folder_of(keys.alignment)
    has_set = folder and (folder / SET_FILE).is_file()
    if keys.frame is not None and not has_set:
        raise InputError("frame needs the output_dir of `stn align` as the alignment")
    # A folder that also holds the result of `stn register` means that result, unless frame= is set.
    if not (folder and has_set) or (keys.frame is None and (folder / DESCRIPTION_FILE).is_file()):
        return None
    return AlignmentStore.load(folder)


def _choose_a_frame(store: AlignmentStore) -> str:
    return f"{store.folder} holds the alignments of {len(store):,} frames; add frame="


def _alignment_of_frame(keys: ApplyKeys, store: AlignmentStore) -> Alignment:
    assert keys.frame is not None
    index = store.index_of(keys.frame)
    if reason := store.record(index).reason:
        log.warning("Warning: frame %s could not be aligned: %s", keys.frame, reason)
    alignment = store.alignment(index)
    grids = dict(alignment._grids)
    for name, path in (("fixed", keys.fixed), ("moving", keys.moving)):
        if path:
            grids[name] = grid = read_scan(path, form=keys.form)._grid
            check_same_world(store.fixed, grid, "the template", name)
    return Alignment(alignment._steps, grids["fixed"], grids["moving"], alignment.report)


def _apply_to_series(keys: ApplyKeys, store: AlignmentStore, scratch: Path) -> None:
    """Resample each frame of a series with the alignment of the frame that has the same index."""
    advice = f"{_choose_a_frame(store)} for one image, or give a series of {len(store):,} frames"
    if keys.fixed or keys.moving or store.moving is None:
        raise InputError(f"{_choose_a_frame(store)} with a frame's number or file name")
    try:
        frames = open_frames(keys.input, axes=keys.axes, form=keys.form, scratch=scratch)
    except InputError as error:
        raise InputError(f"{advice}. As a series, the input can't be read: {error}") from error
    if frames.count != len(store):
        raise InputError(f"{keys.input} has {frames.count:,} frames, but {advice}")
    aligned = AlignedFrames(
        frames, store, keys.fill, labels=bool(keys.labels), inverse=keys.inverse
    )
    _check_labels_key(keys, typical := aligned.typical())
    check_fill(keys.fill, typical)
    store.warn_of_flagged_frames()
    scans = (pair[1] if pair else None for pair in aligned.pairs())
    frames.write(scratch / keys.output.name, scans, store.moving if keys.inverse else store.fixed)
