"""From two scans in any form to the optimizer, and from its answer to an `Alignment`."""

from __future__ import annotations

import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn._base.memory import require_memory
from stn.data.preprocessing import LUMA
from stn.registration._alignment import Alignment, RegistrationWarning, Report
from stn.registration._files import Storage
from stn.registration._grid import Grid, checked_matrix, identity
from stn.registration._loading import load_alignment
from stn.registration._planes import Planes
from stn.registration._sampling import resampled, shifts_of
from stn.registration._scan import (
    Scan,
    ScanLike,
    as_scan,
    channels_first,
    check_same_world,
    in_world_of,
)
from stn.registration._solve import Image, solve
from stn.registration._steps import Step, field_steps, linear_part

if TYPE_CHECKING:
    from stn._checkpoints.opening import Allow

Progress = Callable[[str, float], None]
# Lower bounds, for each voxel of the fixed scan.
_LINEAR_BYTES, _DEFORMABLE_BYTES = 12, 64
_BOOLEANS = Storage("uint8", labels=True)


def register(
    fixed: ScanLike,
    moving: ScanLike,
    transform: Literal["rigid", "similarity", "affine", "deformable"] | str = "deformable",
    metric: Literal["auto", "lncc", "mi", "mse"] | str = "auto",
    *,
    fixed_mask: ScanLike | None = None,
    moving_mask: ScanLike | None = None,
    start: Any = None,
    smoothness: float = 1.0,
    checkpoint: str | os.PathLike[str] | None = None,
    refine: bool = False,
    allow: Allow = (),
    progress: bool | Progress = False,
) -> Alignment:
    """Align `moving` to `fixed`: find a start, fit a matrix, and then deform, coarse to fine.

    Args:
        fixed: a path, a `Scan`, or a tensor or array as `Scan` takes it. Colors count as their
            gray, and voxels that are NaN or infinite are left out.
        moving: the same, of any size, spacing and orientation.
        transform: the most that may change. `"deformable"` starts with an affine step.
        metric: local correlation, mutual information (for two contrasts), or the squared
            difference. `"auto"` chooses by the images.
        fixed_mask: where it is not zero, the fixed scan counts. A scan may be on any grid.
        moving_mask: the same for the moving scan.
        start: where to begin, in place of the search: an `Alignment`, what `load_alignment`
            takes, or a matrix from the fixed world to the moving one.
        smoothness: above 1 gives a stiffer field, and below 1 a freer one.
        checkpoint: a run of `task=registration`. After the affine step, its network gives the
            field. It should have been trained on scans like these.
        refine: improve on the network's answer, as on a `start`.
        allow: your own model's class, if the checkpoint has one; see `stn.load`.
        progress: True for a bar, or a function of the stage's name and the share that is done.

    Returns:
        The alignment. If it has probably failed, `alignment.report.failure` says why, and so does
        a `RegistrationWarning`.

    Raises:
        stn.InputError: if a scan can't be read, is blank, or is too large for memory.
    """
    fixed, moving = as_scan("fixed", fixed), as_scan("moving", moving)
    if moving._grid.world == "pixels" and moving.size == fixed.size:
        moving = in_world_of(fixed._grid, moving, "moving", "fixed")
    grids = fixed._grid, moving._grid
    _check_pair(*grids, _DEFORMABLE_BYTES if transform == "deformable" else _LINEAR_BYTES)
    planes = Planes(*grids)
    device = fixed.values.device
    images = (
        _image("fixed", fixed, fixed_mask, planes.fixed, device),
        _image("moving", moving, moving_mask, planes.moving, device),
    )
    steps = _start_steps(start, fixed, moving)
    if checkpoint is None and refine:
        raise InputError("refine is for a network's answer, so it needs a checkpoint")
    if checkpoint is not None and transform != "deformable":
        raise InputError(
            f"a network deforms, so transform can't be {transform!r} with a checkpoint"
        )
    with _reporting(progress) as report:
        fit = functools.partial(solve, *images, metric=metric, smoothness=smoothness)
        if checkpoint is None:
            starts = _starting_point(steps, planes, transform, device)
            solution = fit(transform=transform, progress=report, **starts)
        else:
            # Imported here, as it brings in the models and the tasks.
            from stn.registration._network import Network

            network = Network(checkpoint, allow, planes.fixed)
            starts = _starting_point(steps, planes, "affine", device)
            matrix = fit(transform="affine", progress=_part(report, 0, 0.3), **starts).matrix
            moved = resampled(moving, planes.to_scans([matrix]), fixed._grid)
            field = shifts_of(network.steps(fixed, moved, planes.fixed), planes.fixed).to(device)
            rest = _part(report, 0.5, 1)
            solution = fit(start=matrix, start_field=field, refine=refine, progress=rest)
    bent = [] if solution.field is None else field_steps(solution.field, planes.fixed)
    scores = float(solution.before), float(solution.after), float(solution.overlap)
    if solution.doubt:
        message = f"the registration has probably failed: {solution.doubt}"
        warnings.warn(message, RegistrationWarning, stacklevel=2)
    used = solution.metric if checkpoint is None or refine else "network"
    outcome = Report(transform, used, *scores, solution.doubt)
    return Alignment(planes.to_scans([*bent, solution.matrix]), *grids, outcome)


def _check_pair(fixed: Grid, moving: Grid, bytes_per_voxel: int) -> None:
    check_same_world(fixed, moving, "fixed", "moving")
    if (fixed.thin_axis is None) != (moving.thin_axis is None):
        raise InputError(
            f"fixed is {fixed} and moving is {moving}, but a slice can't be aligned with a volume"
        )
    for name, grid in (("fixed", fixed), ("moving", moving)):
        if sum(side > 1 for side in grid.size) < 2:
            raise InputError(f"{name} is {grid}; an image needs two axes of more than one voxel")
    needed = bytes_per_voxel * math.prod(fixed.size) + 8 * math.prod(moving.size)
    require_memory(needed, f"registering {moving} to {fixed}", "crop the scans or shrink them")


def gray(scan: Scan) -> Tensor:
    """The values as float32 (*size), with any colors mixed."""
    channels = channels_first(scan)[0].float()
    if len(channels) == 1:
        return channels[0]
    weights = LUMA if len(channels) == 3 else [1 / len(channels)] * len(channels)
    return torch.stack([w * channel for w, channel in zip(weights, channels, strict=True)]).sum(0)


def _image(name: str, scan: Scan, mask: ScanLike | None, grid: Grid, device: torch.device) -> Image:
    values, counts = gray(scan).to(device), None
    if mask is not None:
        given = as_scan(f"{name}_mask", mask, labels=True)
        given = in_world_of(scan._grid, given, f"{name}_mask", name)
        marked = Scan._of(gray(given).abs() > 0, given._grid, _BOOLEANS)
        counts = resampled(marked, [identity(scan.ndim)], scan._grid).values.to(device)
        if not counts.any():
            raise InputError(f"{name}_mask is empty, or lies outside the {name} scan")
    if not values.sum().isfinite():  # far quicker than asking each voxel
        finite = values.isfinite()
        counts = finite if counts is None else counts & finite
        if not counts.any():
            raise InputError(f"{name} holds only NaN or infinity")
        values = values.where(finite, values[finite].min())
    return Image(
        values.reshape(grid.size),
        grid.affine,
        None if counts is None else counts.reshape(grid.size),
    )


def _start_steps(start: Any, fixed: Scan, moving: Scan) -> list[Step]:
    files = start if isinstance(start, (list, tuple)) and start else [start]
    if all(isinstance(file, (str, os.PathLike)) for file in files):
        start = load_alignment(files, fixed=fixed, moving=moving)
    if not isinstance(start, Alignment):
        return [] if start is None else [checked_matrix("start", start, fixed.ndim)]
    if start.ndim != fixed.ndim:
        raise InputError(f"start is a {start.ndim}D alignment, but fixed is {fixed._grid}")
    return start._steps


def _starting_point(
    steps: Sequence[Step], planes: Planes, transform: str, device: torch.device
) -> dict[str, Any]:
    """A matrix, and any field before it, as the optimizer's arguments."""
    if not steps:
        return {}
    matrix = planes.matrix_from_scans(linear_part(steps))
    if all(isinstance(step, Tensor) for step in steps):
        return {"start": matrix}
    if transform != "deformable":
        raise InputError("start has a field, so it needs transform=deformable and no checkpoint")
    return {"start": matrix, "start_field": planes.field_from_scans(steps, matrix).to(device)}


def _part(report: Progress | None, low: float, high: float) -> Progress | None:
    return report and (lambda stage, done: report(stage, low + done * (high - low)))


@contextmanager
def _reporting(progress: bool | Progress) -> Iterator[Progress | None]:
    if progress is not True:
        yield progress or None
        return
    from tqdm import tqdm

    layout = "{desc:12}{percentage:3.0f}%|{bar}| {elapsed}"
    pause = 0.1 if sys.stderr.isatty() else 5
    with tqdm(
        total=1.0, bar_format=layout, leave=False, mininterval=pause, miniters=0, delay=0.5
    ) as bar:

        def show(stage: str, done: float) -> None:
            bar.set_description_str(stage, refresh=False)
            bar.update(min(done, 1.0) - bar.n)

        yield show
