"""The `register` function, which prepares two scans, runs the solver and returns an `Alignment`."""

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

import stn.functional as SF
from stn._base.errors import InputError
from stn._base.memory import require_memory
from stn.data.preprocessing import LUMA
from stn.registration._alignment import Alignment, RegistrationWarning, Report
from stn.registration._grid import VoxelGrid, apply_matrix, checked_matrix, identity, is_affine
from stn.registration._loading import load_alignment
from stn.registration._planes import SlicePlanes
from stn.registration._sampling import check_fill, displacements_of, resample
from stn.registration._scan import (
    Scan,
    ScanLike,
    as_scan,
    channels_first,
    check_same_world,
    in_one_world,
    in_world_of,
)
from stn.registration._solve import InputImage, Landmarks, Schedule, solve
from stn.registration._steps import TransformStep, field_steps, linear_part
from stn.registration._storage import Storage

if TYPE_CHECKING:
    from stn._checkpoints.opening import Allow

Progress = Callable[[str, float], None]
Transform = Literal["translation", "rigid", "similarity", "affine", "projective", "deformable"]
# Lower bounds on the memory that registration needs, in bytes per voxel of the fixed scan.
# `_DEFORMABLE_BYTES` applies to `transform="deformable"`, and `_LINEAR_BYTES` to the others.
_LINEAR_BYTES, _DEFORMABLE_BYTES = 12, 64
_MASK_STORAGE = Storage("uint8", labels=True)


def register(
    fixed: ScanLike,
    moving: ScanLike,
    transform: Transform | str = "deformable",
    metric: Literal["auto", "lncc", "mi", "mse"] | str = "auto",
    *,
    fixed_mask: ScanLike | None = None,
    moving_mask: ScanLike | None = None,
    fixed_points: Any = None,
    moving_points: Any = None,
    start: Any = None,
    smoothness: float | None = None,
    schedule: Schedule | None = None,
    fill: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    refine: bool = False,
    allow: Allow = (),
    progress: bool | Progress = False,
) -> Alignment:
    """Align the `moving` scan to the `fixed` scan.

    The function searches for an initial pose, fits a matrix, and then fits a displacement field,
    each from coarse to fine resolution. It deforms the scan only as far as the image content gives
    evidence for a deformation. The fit is robust to padding, the dark border of a camera's
    aperture, hot pixels and noise. The computation runs on the device that holds the fixed scan's
    values.

    Args:
        fixed: The reference scan: a path, a `Scan`, or a tensor or array of shape (H, W),
            (D, H, W), (1, C, H, W) or (1, C, D, H, W). Color is converted to grayscale, and voxels
            that are NaN or infinite are ignored.
        moving: The scan to align, in any form that `fixed` accepts. It may differ from `fixed` in
            size, spacing and orientation.
        transform: `"translation"`, `"rigid"`, `"similarity"`, `"affine"`, `"projective"` (2D only),
            or `"deformable"`, which fits an affine matrix and then a displacement field.
        metric: The similarity metric: `"lncc"` (local normalized cross-correlation), `"mi"`
            (mutual information, for scans of different contrast), `"mse"` (mean squared error),
            or `"auto"`, which chooses a metric that suits the images.
        fixed_mask: A mask, in any form that `fixed` accepts. The fixed scan is used only where the
            mask is nonzero. A mask with world coordinates may differ from the scan in size and
            spacing. A mask without world coordinates must have the scan's size.
        moving_mask: A mask for the moving scan, like `fixed_mask`.
        fixed_points: Landmarks of shape (P, ndim), in the fixed scan's world coordinates (the units
            that `Alignment.to_moving` uses). The initial pose is then computed from the landmarks
            instead of by a search. After that, a pair of landmarks affects the fit only if it is
            misaligned by more than 1.5 voxels.
        moving_points: The matching landmarks, in the same order, in the moving scan's world
            coordinates.
        start: An initial alignment, which replaces the search for an initial pose. Give an
            `Alignment`, a path or list of paths that `load_alignment` can read, or a
            (ndim + 1, ndim + 1) matrix that maps the fixed scan's world coordinates to those of the
            moving scan.
        smoothness: A multiplier for the width of the blur that smooths the displacement field. It
            must be above 0 and at most 100. Larger values give a smoother field. By default, trial
            fits decide at each resolution whether to use the value 1, to use the value 3, or to
            leave the field unchanged. It is not a penalty weight, as `task.smoothness` is.
        schedule: The number of optimization steps at each resolution.
        fill: The value that `alignment.apply` gives to positions outside the moving scan. The
            default is the scan's estimated background value.
        checkpoint: A checkpoint, or the output folder of a training run. Its network must have been
            trained with `task=registration`, on scans similar to `fixed` and `moving`. The network
            predicts the displacement field after the affine stage.
        refine: Whether to optimize the network's prediction further. It requires `checkpoint`.
        allow: Your own model classes that the checkpoint may import; see `stn.load`.
        progress: True to show a progress bar, or a function that is called with the name of the
            current stage and the fraction of the work that is done.

    Returns:
        The alignment. If the registration has probably failed, a `RegistrationWarning` is issued
        and `alignment.report.failure` gives the reason.

    Raises:
        stn.InputError: If a scan can't be read, is constant or is too large for memory, if the two
            scans have incompatible coordinates, or if an option is invalid.

    Examples:
        >>> import torch
        >>> from stn.registration import register
        >>> x, y = torch.meshgrid([torch.arange(64.0)] * 2, indexing="xy")
        >>> centers = [(22, 24), (36, 40)]
        >>> fixed = sum((-((x - a) ** 2 + (y - b) ** 2) / 40).exp() for a, b in centers)
        >>> moving = fixed.roll(4, 1)  # Shift the two blobs by 4 pixels along x.
        >>> alignment = register(fixed, moving)
        >>> alignment.to_moving([[22.0, 24.0]]).round().tolist()
        [[26.0, 24.0]]
        >>> alignment.apply(moving).values.shape
        torch.Size([64, 64])
    """
    fixed, moving = as_scan("fixed", fixed), as_scan("moving", moving)
    fixed, moving = in_one_world(fixed, moving)
    check_fill(fill, moving)
    grids = fixed._grid, moving._grid
    _check_pair(*grids, _DEFORMABLE_BYTES if transform == "deformable" else _LINEAR_BYTES)
    planes = SlicePlanes(*grids)
    device = fixed.values.device
    images = (
        _solver_input("fixed", fixed, fixed_mask, planes.fixed, device),
        _solver_input("moving", moving, moving_mask, planes.moving, device),
    )
    steps = _start_steps(start, fixed, moving)
    landmarks = _landmarks(fixed_points, moving_points, grids, planes)
    if not (schedule is None or isinstance(schedule, Schedule)):
        raise InputError(f"schedule must be a Schedule, got {schedule!r}")
    if checkpoint is None and refine:
        raise InputError("refine improves a network's prediction, so it needs a checkpoint")
    if checkpoint is not None and transform != "deformable":
        raise InputError(
            f"transform must be 'deformable' when a checkpoint is given, got {transform!r}"
        )
    with _progress_callback(progress) as report:
        fit = functools.partial(
            solve,
            *images,
            metric=metric,
            smoothness=smoothness,
            schedule=schedule,
            landmarks=landmarks,
        )
        if checkpoint is None:
            starts = _start_arguments(steps, planes, transform, device)
            solution = fit(transform=transform, progress=report, **starts)
        else:
            # This import is deferred because it loads all the models and tasks.
            from stn.registration._network import RegistrationNetwork

            network = RegistrationNetwork(checkpoint, allow, planes.fixed)
            starts = _start_arguments(steps, planes, "affine", device)
            matrix = fit(
                transform="affine", progress=_scaled_progress(report, 0, 0.3), **starts
            ).matrix
            moved = resample(moving, planes.to_scans([matrix]), fixed._grid)
            field = displacements_of(network.steps(fixed, moved, planes.fixed), planes.fixed).to(
                device
            )
            later_progress = _scaled_progress(report, 0.5, 1)
            solution = fit(start=matrix, start_field=field, refine=refine, progress=later_progress)
    deformation = [] if solution.field is None else field_steps(solution.field, planes.fixed)
    scores = float(solution.before), float(solution.after), float(solution.overlap)
    if solution.failure:
        message = f"the registration has probably failed: {solution.failure}"
        warnings.warn(message, RegistrationWarning, stacklevel=2)
    used = solution.metric if checkpoint is None or refine else "network"
    outcome = Report(transform, used, *scores, solution.failure)
    steps = planes.to_scans([*deformation, solution.matrix])
    uncertainty = _as_coarse_scan(solution.uncertainty, fixed._grid)
    return Alignment(steps, *grids, outcome, fill=fill, device=device, uncertainty=uncertainty)


def _as_coarse_scan(values: Tensor, grid: VoxelGrid) -> Scan:
    """Return `values` as a scan that covers the same region as `grid`, without resampling them."""
    values = values if grid.slice_axis is None else values.unsqueeze(grid.slice_axis)
    return Scan._from_parts(values, grid.resized(values.shape), Storage("float32"))


def _check_pair(fixed: VoxelGrid, moving: VoxelGrid, bytes_per_voxel: int) -> None:
    check_same_world(fixed, moving, "fixed", "moving")
    if (fixed.slice_axis is None) != (moving.slice_axis is None):
        raise InputError(
            f"fixed is {fixed} and moving is {moving}, but a slice can't be aligned with a volume"
        )
    for name, grid in (("fixed", fixed), ("moving", moving)):
        if sum(side > 1 for side in grid.size) < 2:
            raise InputError(f"{name} is {grid}; an image needs two axes of more than one voxel")
    needed = bytes_per_voxel * math.prod(fixed.size) + 8 * math.prod(moving.size)
    require_memory(
        needed, f"registering a {moving} scan to a {fixed} scan", "crop or downsample the scans"
    )


def to_grayscale(scan: Scan) -> Tensor:
    """Return the scan's values as a float32 grayscale tensor of shape `scan.size`."""
    channels = channels_first(scan)[0].float()
    if len(channels) == 1:
        return channels[0]
    weights = LUMA if len(channels) == 3 else [1 / len(channels)] * len(channels)
    return torch.stack([w * channel for w, channel in zip(weights, channels, strict=True)]).sum(0)


def _solver_input(
    name: str, scan: Scan, mask: ScanLike | None, grid: VoxelGrid, device: torch.device
) -> InputImage:
    values, valid = to_grayscale(scan).to(device), None
    if mask is not None:
        given = as_scan(f"{name}_mask", mask, labels=True)
        given = in_world_of(scan._grid, given, f"{name}_mask", name)
        binary_mask = Scan._from_parts(to_grayscale(given).abs() > 0, given._grid, _MASK_STORAGE)
        valid = resample(binary_mask, [identity(scan.ndim)], scan._grid).values.to(device)
        if not valid.any():
            raise InputError(f"{name}_mask is empty, or lies outside the {name} scan")
    if not values.sum().isfinite():  # Checking the sum is much faster than checking every voxel.
        finite = values.isfinite()
        valid = finite if valid is None else valid & finite
        if not valid.any():
            raise InputError(f"{name} holds only NaN or infinity")
        values = _with_gaps_filled(values.reshape(grid.size), finite.reshape(grid.size))
    return InputImage(
        values.reshape(grid.size),
        grid.affine,
        None if valid is None else valid.reshape(grid.size),
    )


def _with_gaps_filled(values: Tensor, finite: Tensor) -> Tensor:
    """Replace each voxel that is not `finite` with the mean of its finite neighbors, if it has any.

    These voxels are masked, but interpolation and local windows still read them. A constant would
    turn a row of missing pixels into a strong edge, to which the fit could lock.
    """
    low, high = values[finite].aminmax()
    planes = torch.stack([values.where(finite, 0), finite.to(values.dtype)])
    sums, weights = SF.gaussian_blur(planes[None], 1.0)[0]
    means = (sums / weights).clamp(low, high).where(weights > 1e-3, low)
    return values.where(finite, means)


def _landmarks(
    fixed_points: Any, moving_points: Any, grids: Sequence[VoxelGrid], planes: SlicePlanes
) -> Landmarks | None:
    if fixed_points is None and moving_points is None:
        return None
    if fixed_points is None or moving_points is None:
        raise InputError("fixed_points and moving_points must be given together")
    fixed = _checked_points("fixed", fixed_points, grids[0])
    moving = _checked_points("moving", moving_points, grids[1])
    if len(fixed) != len(moving):
        raise InputError(
            f"fixed_points has {len(fixed)} points, but moving_points has {len(moving)}; they must "
            "list the same landmarks in the same order"
        )
    return Landmarks(*(points.numpy() for points in planes.points_from_scans(fixed, moving)))


def _checked_points(side: str, given: Any, grid: VoxelGrid) -> Tensor:
    on_cpu = given.detach().cpu() if isinstance(given, Tensor) else given
    name, points = f"{side}_points", torch.as_tensor(on_cpu, dtype=torch.float64, device="cpu")
    if points.dim() != 2 or points.shape[1] != grid.ndim or len(points) == 0:
        raise InputError(f"{name} must have shape (P, {grid.ndim}), got {tuple(points.shape)}")
    if not points.isfinite().all():
        raise InputError(f"{name} must be finite; leave a missing landmark out of both lists")
    indices = apply_matrix(grid.affine.inverse(), points)
    sides = indices.new_tensor(grid.size)
    # Accept landmarks that lie slightly outside the scan. Reject those that lie far outside,
    # because they are probably given in the wrong coordinate system.
    is_outside = ((indices - (sides - 1) / 2).abs() > 0.6 * sides + 1).any(1)
    if is_outside.any():
        first = int(is_outside.nonzero()[0])
        units = "pixels, with x first" if grid.world == "pixels" else "RAS millimeters"
        raise InputError(
            f"point {first + 1} of {name}, {points[first].tolist()}, lies outside the {side} scan; "
            f"landmarks must be in {units}"
        )
    return points


def _start_steps(start: Any, fixed: Scan, moving: Scan) -> list[TransformStep]:
    files = start if isinstance(start, (list, tuple)) and start else [start]
    if all(isinstance(file, (str, os.PathLike)) for file in files):
        start = load_alignment(files, fixed=fixed, moving=moving)
    if not isinstance(start, Alignment):
        return (
            [] if start is None else [checked_matrix("start", start, fixed.ndim, projective=True)]
        )
    if start.ndim != fixed.ndim:
        raise InputError(f"start is a {start.ndim}D alignment, but fixed is {fixed._grid}")
    return start._steps


def _start_arguments(
    steps: Sequence[TransformStep], planes: SlicePlanes, transform: str, device: torch.device
) -> dict[str, Any]:
    """Convert the initial alignment to the `start` and `start_field` arguments of `solve`."""
    if not steps:
        return {}
    matrix = planes.matrix_from_scans(linear_part(steps))
    if not is_affine(matrix) and (len(matrix) > 3 or transform not in ("projective", "deformable")):
        raise InputError(
            "start has a perspective part, so the images must be 2D and transform must be "
            "'projective' or 'deformable'"
        )
    if all(isinstance(step, Tensor) for step in steps):
        return {"start": matrix}
    if transform != "deformable":
        raise InputError(
            "start contains a displacement field, so it needs transform=deformable and can't be "
            "combined with a checkpoint"
        )
    return {"start": matrix, "start_field": planes.field_from_scans(steps, matrix).to(device)}


def _scaled_progress(report: Progress | None, low: float, high: float) -> Progress | None:
    return report and (lambda stage, done: report(stage, low + done * (high - low)))


@contextmanager
def _progress_callback(progress: bool | Progress) -> Iterator[Progress | None]:
    if progress is not True:
        yield progress or None
        return
    from tqdm import tqdm

    layout = "{desc:12}{percentage:3.0f}%|{bar}| {elapsed}"
    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(
        total=1.0, bar_format=layout, leave=False, mininterval=interval, miniters=0, delay=0.5
    ) as bar:

        def show(stage: str, done: float) -> None:
            bar.set_description_str(stage, refresh=False)
            bar.update(min(done, 1.0) - bar.n)

        yield show
