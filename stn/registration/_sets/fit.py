"""Finding the template of a set of frames, and fitting each frame to it.

`find_template` and `fit_frames` do this with the following modules:

- `fit_inputs` reads and scales the frames, finds the unusable ones, and forms batches.
- `fit_linear` fits the matrices of a batch, and `fit_field` the displacement field of a frame.
- `fit_tracker` checks each fit. If a fit is poor, it fits the frame to its neighbor in the series,
  or calls the pairwise solver, which is the optimizer of `register`.
- `fit_template` builds the mean template, and `fit_mean` does the averaging for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._alignment import Alignment
from stn.registration._register import to_grayscale
from stn.registration._scan import Scan
from stn.registration._sets.fit_field import fit_field, in_world_units
from stn.registration._sets.fit_inputs import Frame, FrameReader, Status, Unusable
from stn.registration._sets.fit_linear import Target
from stn.registration._sets.fit_template import TemplateBuilder
from stn.registration._sets.fit_tracker import Match, Track, Tracker
from stn.registration._solve import _check_options
from stn.registration._solve.deform import field_from_world, warp_moving
from stn.registration._solve.pyramid import PyramidLevel
from stn.registration._steps import field_steps
from stn.registration._storage import Storage

# With `reference="first"` or `"previous"`, the template is the first frame that matches one of the
# next `_WITNESSES` usable frames. At most `_FIRST_CANDIDATES` frames are tested in this way.
_WITNESSES, _FIRST_CANDIDATES = 3, 8


@dataclass(frozen=True)
class FrameFit:
    """The result for one frame.

    Attributes:
        index: The frame's position in the set.
        alignment: The alignment from the template to the frame, or None unless `status` is "ok".
        status: "ok", "blank", "corrupt" (unreadable, NaN or pure noise), or "failed" (no match).
        reason: Why the frame has no alignment, or None.
    """

    index: int
    alignment: Alignment | None
    status: Status
    reason: str | None = None


@torch.no_grad()
def find_template(
    frames: Sequence[Scan],
    *,
    transform: str,
    reference: str | Scan,
    is_series: bool,
    metric: str = "auto",
    mask: Scan | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> tuple[Scan, Track | None]:
    """Return the template, and each frame's rough match with it if `reference` is "mean".

    Args:
        frames: The frames. Reading a corrupt one may raise an `InputError`.
        transform: The kind of transform, as in `register`.
        reference: "mean" for the mean of the aligned frames, in their mean pose and shape. "first"
            or "previous" for the first good frame. A `Scan` is returned as it is.
        is_series: Whether each frame resembles its neighbors and has the same grid.
        metric: The similarity metric, as in `register`.
        mask: A mask in the template's world coordinates. Only its nonzero voxels are compared.
        progress: A function that is called with "template" and the fraction that is done.

    Raises:
        stn.InputError: If an option is invalid, or if no frame is usable.
    """
    if isinstance(reference, Scan):
        return reference, None
    reader, report = FrameReader(frames), progress or (lambda stage, done: None)
    _check_options(transform, metric, None, None, reader.planes(reader.anchor._grid).fixed.ndim)
    builder = TemplateBuilder(
        reader, transform, metric, is_series, mask, lambda done: report("template", done)
    )
    with torch.autocast(reader.anchor.values.device.type, enabled=False):
        if reference == "mean":
            return builder.build()
        first = frames[_first_good(builder)]
    return Scan._from_parts(to_grayscale(first), first._grid, Storage("float32")), None


def _first_good(builder: TemplateBuilder) -> int:
    """Return the index of the first frame that matches a later frame.

    If no frame does, return the index of the first usable frame.
    """
    reader = builder.reader

    def usable(start: int, count: int) -> Iterator[tuple[int, Frame]]:
        for index in range(start, len(reader)):
            if count and isinstance(frame := reader.read(index), Frame):
                yield index, frame
                count -= 1
            if not count:
                break

    for index, frame in usable(0, _FIRST_CANDIDATES):
        tracker = builder.tracker(frame.level, frame.grid)
        for later, witness in usable(index + 1, _WITNESSES):
            if isinstance(tracker.fit({later: witness}, is_rough=True)[later], Match):
                return index
    for index, _ in usable(0, 1):
        return index
    raise InputError("every frame is blank or corrupt, so there is nothing to align")


@torch.no_grad()
def fit_frames(
    frames: Sequence[Scan],
    template: Scan,
    *,
    transform: str,
    reference: str | Scan,
    is_series: bool,
    metric: str = "auto",
    mask: Scan | None = None,
    track: Track | None = None,
    first: int = 0,
    previous: Alignment | None = None,
    previous_index: int | None = None,
) -> Iterator[FrameFit]:
    """Fit the frames to `template`, and yield the results in order, from the frame `first` on.

    `track` is the second result of `find_template`. To resume, give the last good alignment before
    `first` as `previous`, and the index of its frame as `previous_index`. The other arguments are
    those of `find_template`.

    Raises:
        stn.InputError: If an option is invalid, or if the template or its mask is empty.
    """
    reader = FrameReader(frames, template)
    _check_options(transform, metric, None, None, reader.planes(template._grid).fixed.ndim)
    fitter = _Fitter(reader, transform, metric, is_series, mask, reference == "previous")
    if previous is not None:
        fitter.resume(previous, first - 1 if previous_index is None else previous_index)
    indices = range(first, len(frames))
    singles = ({index: reader.read(index)} for index in indices)
    for batch in singles if fitter.is_chained else reader.batches(indices):
        with torch.autocast(template.values.device.type, enabled=False):
            fits = fitter.fit(batch, track)
        yield from fits


class _Fitter:
    """Fits batches of frames to the template, which is `reader.anchor`, and makes alignments.

    If `is_chained` is true, each frame is fitted to the last good frame instead.
    """

    def __init__(
        self,
        reader: FrameReader,
        transform: str,
        metric: str,
        is_series: bool,
        mask: Scan | None,
        is_chained: bool,
    ) -> None:
        self._reader, self._metric, self.is_chained = reader, metric, is_chained
        self._is_deformable = transform == "deformable"
        template = reader.prepare(reader.anchor)
        if isinstance(template, Unusable):
            raise InputError("the reference has one value everywhere, so there is nothing to align")
        self._template, region = template.level, reader.region(reader.anchor, mask)
        self._target = Target(template.level, region, transform)
        self._tracker = Tracker(reader, self._target, transform, metric, is_series)
        # `_link` maps the template to the image that the next frame is fitted to, and `_shape` is
        # that image resampled onto the template's grid. They change only if `is_chained` is true.
        self._link, self._shape = np.eye(template.level.ndim + 1), template.level

    def resume(self, previous: Alignment, index: int) -> None:
        planes = self._reader.planes(previous._grid("moving"))
        matrix = planes.matrix_from_scans(previous.matrix)
        if not isinstance(frame := self._reader.read(index), Frame):
            return
        self._tracker.follow(frame, Match(matrix.numpy()))
        if self.is_chained:
            field = None
            if not previous.is_linear:
                shifts = planes.field_from_scans(previous._steps, matrix).numpy()
                field = field_from_world(shifts, self._template)
            self._follow(frame, matrix.numpy(), field)

    def _follow(self, frame: Frame, matrix: np.ndarray, field: Tensor | None) -> None:
        """Make `frame` the image to which the next frame is fitted."""
        self._tracker.target = self._target.moved_to(frame.level, matrix)
        self._tracker.start, self._link = np.eye(len(matrix)), matrix
        if field is not None:
            aligned = warp_moving(self._template, frame.level, matrix, field)
            self._shape = PyramidLevel(*aligned, self._template.grid)

    def fit(self, batch: dict[int, Frame | Unusable], track: Track | None) -> list[FrameFit]:
        fits = []
        for index, match in self._tracker.fit(batch, track=track).items():
            if isinstance(match, Unusable):
                fits.append(FrameFit(index, None, *match))
            elif isinstance(frame := batch[index], Frame):
                fits.append(
                    FrameFit(index, self._alignment(frame, match.matrix @ self._link), "ok")
                )
        return fits

    def _alignment(self, frame: Frame, matrix: np.ndarray) -> Alignment:
        template, field, deformation = self._template, None, []
        matrix = matrix / (matrix[-1, :-1] @ template.center + matrix[-1, -1])
        if self._is_deformable:
            field = fit_field(self._shape, self._target.region, frame.level, matrix, self._metric)
            deformation = field_steps(in_world_units(field, template), template.grid)
        if self.is_chained:
            self._follow(frame, matrix, field)
        steps = self._reader.planes(frame.grid).to_scans([*deformation, torch.from_numpy(matrix)])
        return Alignment(
            steps, self._reader.anchor._grid, frame.grid, device=template.values.device
        )
