"""The table of each frame's motion: its parameters, and how far it moved since the frame before."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from stn.registration._grid import VoxelGrid
from stn.registration._sets.store import AlignmentStore
from stn.registration._storage import is_calibrated

# Power's framewise displacement converts a rotation to an arc on a head of this radius, in mm.
_HEAD_RADIUS = 50.0
# Mean distances are measured at this many points along each axis of the template.
_POINTS_PER_AXIS = {2: 16, 3: 8}


def length_unit(grid: VoxelGrid) -> tuple[str, float]:
    """Return the unit of lengths in the table, and the number of them in a world unit."""
    if grid.world != "pixels":
        return "mm", 1.0
    # A stack that states only the ratio of its slice distance to its pixel size has a spacing of 1.
    return ("um", 1000.0) if is_calibrated(grid) and grid.spacing[-1] != 1 else ("px", 1.0)


def motion_table(store: AlignmentStore, transform: str, time_step: float | None) -> dict[str, Any]:
    """Return the columns of motion.csv. Numbers are NaN for a frame that could not be aligned."""
    grid, count = store.fixed, len(store)
    names, statuses, reasons = [], [], []
    matrices = np.empty((count, grid.ndim + 1, grid.ndim + 1))
    for index, record in enumerate(store.records()):
        names.append(record.name)
        statuses.append(record.status)
        reasons.append(record.reason)
        matrices[index] = record.matrix
    table: dict[str, Any] = {"frame": np.arange(count)}
    table |= {"file": names} if names[0] else {}
    table |= {"time_s": np.arange(count) * time_step} if time_step else {}
    table["status"] = statuses
    is_ok = np.array(statuses) == "ok"
    for name, values in _numbers(store, np.flatnonzero(is_ok), matrices[is_ok], transform):
        table[name] = np.full(count, np.nan)
        table[name][is_ok] = values
    return table | {"reason": reasons}


def _numbers(
    store: AlignmentStore, indices: np.ndarray, matrices: np.ndarray, transform: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the heading and the values of each numeric column, for the frames in `indices`."""
    grid, (unit, factor) = store.fixed, length_unit(store.fixed)
    axes, center = "xyz"[: grid.ndim], grid.normalized_to_world[:, -1].numpy()
    shifts, linear, perspective = _about_center(matrices, center)
    angles, scales, shears = _decomposed(linear)
    yield from ((f"shift_{axis}_{unit}", shifts[:, at] * factor) for at, axis in enumerate(axes))
    if transform != "translation":
        headings = [f"rotation_{axis}_deg" for axis in axes] if grid.ndim == 3 else ["rotation_deg"]
        yield from zip(headings, np.degrees(angles).T, strict=True)
    if transform == "similarity":
        yield "scale", scales.prod(1) ** (1 / sum(side > 1 for side in grid.size))
    elif transform not in ("translation", "rigid"):
        yield from ((f"scale_{axis}", scales[:, at]) for at, axis in enumerate(axes))
        for row, column in itertools.combinations(range(grid.ndim), 2):
            yield f"shear_{axes[row]}{axes[column]}", shears[:, row, column]
    if transform == "projective":
        for at, axis in enumerate(axes):
            yield f"perspective_{axis}_per_{unit}", perspective[:, at] / factor
    deformations, distances = _mean_distances(store, indices, matrices)
    if transform == "deformable":
        yield f"deformation_{unit}", deformations * factor
    turns = (np.diff(angles, axis=0, prepend=angles[:1]) + np.pi) % (2 * np.pi) - np.pi
    steps = np.diff(shifts, axis=0, prepend=shifts[:1])
    displacements = np.abs(steps).sum(1) + _radius(grid) * np.abs(turns).sum(1)
    yield f"framewise_displacement_{unit}", displacements * factor
    yield f"framewise_rms_{unit}", distances * factor


def _radius(grid: VoxelGrid) -> float:
    if grid.world != "pixels":
        return _HEAD_RADIUS
    return float((np.array(grid.size) * grid.spacing.numpy())[-2:].mean() / 2)


def _about_center(matrices: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, ...]:
    """Write each matrix as `center + shift + linear @ d / (1 + perspective @ d)`.

    `d` is a point's offset from `center`, which is given in homogeneous coordinates.
    """
    matrices = matrices / (matrices[:, -1] @ center)[:, None, None]
    moved, perspective = matrices[:, :-1] @ center, matrices[:, -1, :-1]
    linear = matrices[:, :-1, :-1] - moved[:, :, None] * perspective[:, None, :]
    return moved - center[:-1], linear, perspective


def _decomposed(linear: np.ndarray) -> tuple[np.ndarray, ...]:
    """Write each matrix as `rotation @ diag(scales) @ shears`, and return angles in radians.

    A 3D rotation is about x first, then about y, then about z.
    """
    rotations, upper = np.linalg.qr(linear)
    signs = np.where(np.diagonal(upper, axis1=1, axis2=2) < 0, -1.0, 1.0)
    signs[:, -1] *= np.sign(np.linalg.det(linear))  # A mirror image gets a negative last scale.
    rotations, upper = rotations * signs[:, None, :], upper * signs[:, :, None]
    scales = np.diagonal(upper, axis1=1, axis2=2)
    angles = [np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])]
    if linear.shape[-1] == 3:
        about_x = np.arctan2(rotations[:, 2, 1], rotations[:, 2, 2])
        angles = [about_x, -np.arcsin(rotations[:, 2, 0].clip(-1, 1)), *angles]
    return np.stack(angles, 1), scales, upper / scales[:, :, None]


def _mean_distances(store: AlignmentStore, indices: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return two rows of root mean square distances over the template, with a value per frame.

    The first is how far the deformation moves the points. The second is how far the points are
    from their positions in the frame before.
    """
    grid = store.fixed
    counts = [min(side, _POINTS_PER_AXIS[grid.ndim]) for side in grid.size]
    lattice = np.array(list(itertools.product(*map(range, counts), [1])))
    points = lattice @ grid.resized(counts).affine.numpy().T
    distances, before = np.zeros((2, len(indices))), None
    for at, (index, matrix) in enumerate(zip(indices.tolist(), matrices, strict=True)):
        mapped = points @ matrix.T
        linear = moved = mapped[:, :-1] / mapped[:, -1:]
        if store.record(index).field is not None:
            moved = store.alignment(index).to_moving(points[:, :-1]).numpy()
        gaps = np.stack([moved - linear, moved - (moved if before is None else before)])
        distances[:, at], before = np.sqrt(np.square(gaps).sum(2).mean(1)), moved
    return distances
