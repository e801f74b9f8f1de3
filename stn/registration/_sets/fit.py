"""Finding the template of a set of frames, and fitting each frame to it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from stn._base.errors import InputError
from stn.registration._alignment import Alignment, RegistrationWarning
from stn.registration._register import register, to_grayscale
from stn.registration._scan import Scan
from stn.registration._storage import Storage


class FrameFit(NamedTuple):
    index: int  # type: ignore[assignment]
    alignment: Alignment | None
    status: Literal["ok", "blank", "corrupt", "failed"]
    reason: str | None = None


def _gray(scan: Scan) -> Scan:
    return Scan._from_parts(to_grayscale(scan), scan._grid, Storage("float32"))


def find_template(
    frames: Sequence[Scan],
    *,
    transform: str,
    reference: str | Scan,
    is_series: bool,
    metric: str = "auto",
    mask: Scan | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Scan:
    if isinstance(reference, Scan):
        return reference
    for index in range(len(frames)):
        try:
            first = _gray(frames[index])
        except InputError:
            continue
        if first.values.nan_to_num().std() > 0:
            break
    else:
        raise InputError("every frame is blank or corrupt, so there is nothing to align")
    if reference != "mean":
        return first
    total, count = torch.zeros_like(first.values), torch.zeros_like(first.values)
    options = {"transform": transform, "metric": metric, "mask": mask}
    for fit in fit_frames(frames, first, reference="first", is_series=is_series, **options):
        if fit.alignment:
            values = fit.alignment.apply(_gray(frames[fit.index]), fill=torch.nan).values
            total, count = total + values.nan_to_num(), count + values.isfinite()
    return Scan._from_parts(total / count.clamp(min=1), first._grid, first._storage)


def fit_frames(
    frames: Sequence[Scan],
    template: Scan,
    *,
    transform: str,
    reference: str | Scan,
    is_series: bool,
    metric: str = "auto",
    mask: Scan | None = None,
    first: int = 0,
    previous: Alignment | None = None,
    previous_index: int | None = None,
) -> Iterator[FrameFit]:
    for index in range(first, len(frames)):
        try:
            frame = frames[index]
            if to_grayscale(frame).std() == 0:
                yield FrameFit(index, None, "blank", "the frame has one value everywhere")
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RegistrationWarning)
                alignment = register(template, frame, transform, metric, fixed_mask=mask)
        except InputError as error:
            yield FrameFit(index, None, "corrupt", str(error))
            continue
        failure = alignment.report and alignment.report.failure
        yield FrameFit(index, None if failure else alignment, "failed" if failure else "ok", failure)
