"""Applying the saved alignments of a set, to one frame or to another whole series."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from stn._base.errors import InputError
from stn.registration._alignment import DESCRIPTION_FILE, SET_FILE, Alignment
from stn.registration._loading import File, folder_of
from stn.registration._sampling import check_fill
from stn.registration._scan import Form, Scan, check_same_world
from stn.registration._sets.listing import open_frames
from stn.registration._sets.resampling import AlignedFrames
from stn.registration._sets.store import AlignmentStore

log = logging.getLogger(__name__)


def load_set(files: Sequence[File], frame: str | None) -> AlignmentStore | None:
    """Return the alignments of a set if `files` names the output_dir of `align`, or else None."""
    folder = folder_of(files)
    if not (folder and (folder / SET_FILE).is_file()):
        if frame is not None:
            raise InputError("frame needs the output_dir of `stn align` as the alignment")
        return None
    # A folder that also holds the result of `stn register` means that result, unless frame= is set.
    if frame is None and (folder / DESCRIPTION_FILE).is_file():
        return None
    return AlignmentStore.load(folder)


def ask_for_a_frame(store: AlignmentStore) -> str:
    """Return the start of an error message, for a request that needs one frame of the set."""
    return f"{store.folder} holds the alignments of {len(store):,} frames; add frame="


def alignment_of_frame(
    store: AlignmentStore, frame: str, fixed: Scan | None, moving: Scan | None
) -> Alignment:
    """Return the alignment of the frame that has this number or file name.

    The grids of `fixed` and `moving`, if they are given, replace the saved grids.
    """
    index = store.index_of(frame)
    if reason := store.record(index).reason:
        log.warning("Warning: frame %s could not be aligned: %s", frame, reason)
    alignment = store.alignment(index)
    grids = dict(alignment._grids)
    for name, scan in (("fixed", fixed), ("moving", moving)):
        if scan:
            check_same_world(store.fixed, scan._grid, "the template", name)
            grids[name] = scan._grid
    return Alignment(alignment._steps, grids["fixed"], grids["moving"], alignment.report)


def open_series(
    store: AlignmentStore,
    path: Path,
    *,
    axes: str | None,
    form: Form | None,
    fill: float | None,
    labels: bool,
    inverse: bool,
    scratch: Path,
) -> AlignedFrames:
    """Open a series, and give each of its frames the alignment that has the same index.

    `scratch` is a folder for large temporary files, which must exist until the frames are written.
    """
    if store.moving is None:
        raise InputError(f"{ask_for_a_frame(store)} with a frame's number or file name")
    advice = f"{ask_for_a_frame(store)} for one image, or give a series of {len(store):,} frames"
    try:
        frames = open_frames(path, axes=axes, form=form, scratch=scratch)
    except InputError as error:
        raise InputError(f"{advice}. As a series, the input can't be read: {error}") from error
    if frames.count != len(store):
        raise InputError(f"{path} has {frames.count:,} frames, but {advice}")
    aligned = AlignedFrames(frames, store, fill, labels=labels, inverse=inverse)
    check_fill(fill, aligned.typical())
    return aligned
