"""The `align` function, which opens a set of images, fits them, and writes the results."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch

from stn._base.outputs import Outputs
from stn.data.readers.scan import import_nibabel
from stn.registration._alignment import Alignment, Report
from stn.registration._planes import identity_steps
from stn.registration._register import Progress, Transform, _progress_callback
from stn.registration._scan import Form, Scan, ScanLike
from stn.registration._sets import results
from stn.registration._sets.fit import FrameFit, find_template, fit_frames
from stn.registration._sets.frames import Frames, LazySequence, is_path, leading_channel
from stn.registration._sets.listing import Inputs, list_inputs, open_frames
from stn.registration._sets.motion import motion_table
from stn.registration._sets.options import Options
from stn.registration._sets.resampling import AlignedFrames
from stn.registration._sets.store import AlignmentStore
from stn.registration._sets.unfinished import UnfinishedRun, digest_of

# The fractions of the progress bar at which the fitting and the writing of the frames start.
_FITTING_STARTS, _WRITING_STARTS = 0.4, 0.85
# The fit reads each frame several times, so it keeps the latest ones, within these limits.
_CACHED_FRAMES, _CACHED_VOXELS = 32, 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class AlignedSet:
    """The result of `align`. Each input is called a frame, and frames are counted from 0.

    Attributes:
        template: The image that the frames were aligned to, as a float32 grayscale `Scan`.
        alignments: One `Alignment` for each frame, with the template as its fixed scan and the
            frame as its moving scan. If a frame could not be aligned, `report.failure` gives the
            reason. Such a frame of a series has the transform of the last aligned frame before it,
            and any other has the identity. If there is an `output_dir`, a deformation is read from
            that folder when it is requested.
        aligned: Each frame on the template's grid, as a `Scan` with the frame's channels and dtype.
            It is read and resampled when it is requested, which raises `stn.InputError` for a
            corrupt frame.
        motion: The columns of motion.csv, by heading. `motion["status"]` lists `"ok"`, `"blank"`,
            `"corrupt"` or `"failed"` for each frame. Numeric columns are NumPy arrays.
        summary: The entries of summary.json.
    """

    template: Scan
    alignments: Sequence[Alignment]
    aligned: Sequence[Scan]
    motion: dict[str, Any] = dataclasses.field(repr=False)
    summary: dict[str, Any] = dataclasses.field(repr=False)


def align(
    inputs: Inputs,
    transform: Transform | str = "rigid",
    reference: Literal["mean", "first", "previous"] | ScanLike = "mean",
    *,
    channel: int | None = None,
    axes: str | None = None,
    series: bool | None = None,
    metric: Literal["auto", "lncc", "mi", "mse"] | str = "auto",
    mask: ScanLike | None = None,
    fill: float | None = None,
    form: Form | None = None,
    device: torch.device | str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool | Progress = False,
) -> AlignedSet:
    """Align all images of a set to one template, to correct motion or to build a template.

    Files are read a few frames at a time. A blank or corrupt frame doesn't stop the run. It is
    flagged, stays out of the mean, and causes a `RegistrationWarning`.

    Args:
        inputs: A series: a 4D NIfTI file, a TIFF stack, or a tensor or array of shape (T, H, W).
            Or separate images: a folder, a pattern such as `"*/t1.nii.gz"`, a text or CSV file of
            paths, or a list whose items `register` accepts. Separate images may differ in size,
            spacing and orientation.
        transform: `"translation"`, `"rigid"`, `"similarity"`, `"affine"`, `"projective"` (2D only)
            or `"deformable"`.
        reference: What the frames are aligned to: `"mean"`, a mean of the aligned frames that
            favors none of them; `"first"`; `"previous"`, which chains the fits of consecutive
            frames; or an image, as a path, a `Scan`, a tensor or an array.
        channel: The channel that is fitted, counted from 0. The other channels follow it. By
            default, all channels are combined to grayscale.
        axes: The meaning of the axes of a series, in the order of its array, such as `"TCYX"`. T is
            the axis of the frames, Z is depth and C is channels. A number after a letter splits
            the first axis: `"TZ5YX"` means that every 5 pages are one volume.
        series: Whether the frames share one grid and follow each other, so that each fit can start
            from its neighbor. The default is true for one file or array, and false otherwise.
        metric: The similarity metric, as in `register`.
        mask: A mask in the template's coordinates. Only its nonzero voxels are fitted.
        fill: The value of positions outside a frame. The default is the estimated background.
        form: `"sform"` or `"qform"`: the matrix to use if a NIfTI header has two that disagree.
        device: The device on which to fit. The default is that of the first frame.
        output_dir: A folder in which to write what `stn align` writes. If the inputs are files,
            an interrupted call continues when it is repeated.
        overwrite: Whether to replace existing results in `output_dir`.
        progress: True to show a progress bar, or a function that is called with the name of the
            current stage and the fraction of the work that is done.

    Returns:
        The template, each frame's alignment, the aligned frames and the table of their motion.

    Raises:
        stn.InputError: If there are fewer than two frames or none is usable, if the meaning of the
            axes is unclear, if an option is invalid, or if an output exists.

    Examples:
        >>> import torch
        >>> from stn.registration import align
        >>> x, y = torch.meshgrid([torch.arange(64.0)] * 2, indexing="xy")
        >>> centers = [(22, 24), (36, 40)]
        >>> image = sum((-((x - a) ** 2 + (y - b) ** 2) / 40).exp() for a, b in centers)
        >>> result = align([image.roll(shift, 1) for shift in (0, 2, 4)], reference="first")
        >>> result.alignments[2].to_moving([[22.0, 24.0]]).round().tolist()
        [[26.0, 24.0]]
        >>> result.aligned[2].size, result.motion["status"]
        ((64, 64), ['ok', 'ok', 'ok'])
    """
    started = time.perf_counter()
    options = Options(transform, reference, channel, metric, mask, fill, form)
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    source = list_inputs(inputs)
    with ExitStack() as stack:
        run = None
        if output_dir is not None:
            images = [*(source if isinstance(source, list) else [source]), *options.images()]
            typed = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            outputs = Outputs(overwrite, filter(is_path, [*images, *typed]))
            digest = digest_of([*images, transform, channel, axes, series, metric, form])
            run = UnfinishedRun(Path(output_dir).expanduser(), outputs, results.NAMES, digest)
            stack.enter_context(run.opened(overwrite))
            if transform == "deformable":
                import_nibabel()  # Displacement fields are saved as NIfTI files.
        scratch = run.folder if run else None
        frames = open_frames(source, axes=axes, series=series, form=form, scratch=scratch)
        options = options.prepared(frames.first, device)
        report = stack.enter_context(_progress_callback(progress))
        template, store = _fit(frames, options, run, report)
        table = motion_table(store, transform, frames.time_step)
        aligned = AlignedFrames(frames, store, fill)
        summary = results.summarize(inputs, reference, options, table, template._grid)
        if run:
            writing = _part_of(report, _WRITING_STARTS, 1)
            results.write_images(run.folder, aligned, template, table, channel, writing)
        summary["seconds"] = round(time.perf_counter() - started, 3)
        if run:
            results.write_numbers(run.folder, table, summary)
            store.folder = run.finish()
    store.warn_of_flagged_frames()
    scans = LazySequence(frames.count, aligned.one, aligned.each)
    return AlignedSet(template, store.alignments(), scans, table, summary)


def _fit(
    frames: Frames, options: Options, run: UnfinishedRun | None, report: Progress | None
) -> tuple[Scan, AlignmentStore]:
    """Find the template and fit each frame, except for what `run` has saved of that work."""

    @functools.lru_cache(min(_CACHED_FRAMES, _CACHED_VOXELS // math.prod(frames.first.size)))
    def read(index: int) -> Scan:
        return leading_channel(frames.read(index), options.channel, options.device)

    leading = LazySequence(frames.count, read)
    shared: dict[str, Any] = {
        "transform": options.transform,
        "reference": options.reference,
        "metric": options.metric,
        "mask": options.mask,
        "is_series": frames.is_series,
    }
    if run and (saved := run.resume(options.device)):
        template, track, store = saved
    else:
        building = _part_of(report, 0, _FITTING_STARTS)
        template, track = find_template(leading, progress=building, **shared)
        grid = frames.first._grid if frames.is_series or not frames.names else None
        store = AlignmentStore(template._grid, grid, run.folder if run else None, options.device)
        if run:
            run.start(template, track, store)
    last = max((at for at, each in enumerate(store.records()) if each.status == "ok"), default=None)
    previous = None if last is None else store.alignment(last)
    shared |= {"track": track, "previous": previous, "previous_index": last}
    fits = fit_frames(leading, template, first=len(store), **shared)
    fitting = _part_of(report, _FITTING_STARTS, _WRITING_STARTS if run else 1)
    for fit in fits:
        if fit.alignment is None:
            _add_unaligned(store, frames, fit, last, options)
        else:
            store.add(frames.name(fit.index), fit.status, fit.alignment)
            last = fit.index
        fitting("frames", len(store) / frames.count)
    return template, store


def _add_unaligned(
    store: AlignmentStore, frames: Frames, fit: FrameFit, last: int | None, options: Options
) -> None:
    """Add a frame that has no alignment. `last` is the last frame before it that has one."""
    name = frames.name(fit.index)
    report = Report(options.transform, options.metric, 0.0, 0.0, 0.0, fit.reason or fit.status)
    if frames.is_series and last is not None:
        # The neighbor's transform is the best guess, and keeps the frame's other channels steady.
        neighbor, fields = store.record(last), dataclasses.asdict(report)
        store.add_record(neighbor._replace(name=name, status=fit.status, report=fields))
        return
    scan = frames.read_or_none(fit.index)
    grid = scan._grid if scan else store.moving
    steps = identity_steps(store.fixed, grid or store.fixed)
    store.add(name, fit.status, Alignment(steps, store.fixed, grid, report))


def _part_of(report: Progress | None, low: float, high: float) -> Progress:
    """Return a function that reports a stage's progress as the part from `low` to `high`."""
    return lambda stage, done: report(stage, low + done * (high - low)) if report else None
