"""Finding where to start: many poses are scored on tiny images, and the best few are refined."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from stn.registration._solve.grids import Grid, Pyramid, from_voxels
from stn.registration._solve.linear import Climb, exponential, generators_of
from stn.registration._solve.measures import MutualInformation, information_of_each

_POINTS_AT_ONCE = 1 << 20
_WIDE_POINTS = {2: 4e6, 3: 4e7}  # what each half of a wide search may sample


def _lattice(ndim: int, reach: int) -> np.ndarray:
    return np.array(list(itertools.product(range(-reach, reach + 1), repeat=ndim)), dtype=float)


@functools.cache
def _turns(ndim: int, largest: int, step: int) -> np.ndarray:
    """Rotation matrices by up to `largest` degrees, about `step` degrees apart."""
    planes = list(itertools.combinations(range(ndim), 2))
    angles = step * _lattice(len(planes), largest // step)
    angles = np.radians(angles[np.linalg.norm(angles, axis=1) <= largest])
    generators = np.zeros((len(angles), ndim, ndim))
    for angle, (i, j) in zip(angles.T, planes, strict=True):
        generators[:, i, j], generators[:, j, i] = angle, -angle
    return exponential(generators)


def _mass(grid: Grid) -> tuple[np.ndarray, float]:
    """The center and radius of what stands out from the image's border, be it light or dark."""
    values, valid = (x[0, 0].cpu().numpy().T for x in (grid.values, grid.valid))
    border = np.concatenate([values.take([0, -1], axis).ravel() for axis in range(grid.ndim)])
    contrast = np.abs(values - np.median(border)) * valid
    # Clipped, so that the tissue that is brightest in one contrast doesn't drag the center.
    mass = np.minimum(contrast, contrast.mean()).ravel() + 1e-9
    to_world = grid.to_world @ from_voxels(grid.size)
    points = to_world[:-1, :-1] @ np.indices(values.shape).reshape(grid.ndim, -1)
    center = points @ mass / mass.sum()
    radius = math.sqrt(((points.T - center) ** 2).sum(1) @ mass / mass.sum())
    return center + to_world[:-1, -1], radius


def _poses(linear: np.ndarray, pivot: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Every linear part with every place for the pivot."""
    ndim = len(pivot)
    poses = np.zeros((len(linear), len(places), ndim + 1, ndim + 1))
    poses[..., :-1, :-1], poses[..., -1, -1] = linear[:, None], 1
    poses[..., :-1, -1] = places - (linear @ pivot)[:, None]
    return poses.reshape(-1, ndim + 1, ndim + 1)


def _places(moving: Grid, most: float, closest: float) -> np.ndarray:
    """At most about that many points, spread evenly over the image."""
    extent = 2 * np.linalg.norm(moving.to_world[:-1, :-1], axis=0)
    while (counts := np.maximum(np.round(extent / closest), 1)).prod() > max(most, 1):
        closest *= 1.1
    size = counts.astype(int)
    to_world = moving.to_world @ from_voxels(size[::-1].tolist())
    return np.indices(size).reshape(moving.ndim, -1).T @ to_world[:-1, :-1].T + to_world[:-1, -1]


def _candidates(fixed: Grid, moving: Grid, may_scale: bool, wide: bool) -> np.ndarray:
    """The first is the pose that the images have in the world."""
    ndim, voxel = fixed.ndim, fixed.spacing.min()
    (pivot, fixed_radius), (center, moving_radius) = _mass(fixed), _mass(moving)
    upright = np.eye(ndim)[None]
    turns = _turns(2, 180, 15) if ndim == 2 else _turns(3, 180 if wide else 90, 30)
    poses = [np.eye(ndim + 1)[None], _poses(turns, pivot, center[None])]
    middles = fixed.to_world[:-1, -1], moving.to_world[:-1, -1]
    poses.append(_poses(upright, middles[0], middles[1][None]))
    poses.append(_poses(upright, pivot, center + 2 * voxel * _lattice(ndim, 1)))
    if may_scale:
        # The same thing may fill both images, or both may show the same field of view.
        scales = [(moving_radius / fixed_radius, pivot, center)]
        scales.append(((moving.volume / fixed.volume) ** (1 / ndim), *middles))
        if wide and ndim == 2:
            scales += [(scale, pivot, center) for scale in (0.6, 0.8, 1.25, 1.6)]
        poses += [_poses(s * turns, a, b[None]) for s, a, b in scales if abs(math.log(s)) > 0.1]
    if wide:
        most = _WIDE_POINTS[ndim] / fixed.values.numel()
        few = _turns(2, 90, 15) if ndim == 2 else _turns(3, 45, 30)
        poses.append(_poses(upright, pivot, _places(moving, most, voxel)))
        poses.append(_poses(few, pivot, _places(moving, most / len(few), 2 * voxel)))
    return np.concatenate(poses)


def _merits(poses: np.ndarray, fixed: Grid, moving: Grid) -> np.ndarray:
    """Mutual information, less a toll on small overlaps, which match by chance, and on turns."""
    merits = []
    for some in np.array_split(poses, -(-len(poses) * fixed.values.numel() // _POINTS_AT_ONCE)):
        theta = moving.theta(some, fixed)
        weights = moving.shared(theta, fixed)
        information = information_of_each(moving.warped(theta, fixed), fixed, weights)
        merits.append(information * weights.flatten(1).mean(1).cpu().numpy() ** 0.75)
    linear = poses[:, :-1, :-1]
    # 0 when upright and 1 when upside down: a symmetric thing is best left as it lies.
    turn = (fixed.ndim - np.trace(linear, 0, 1, 2) / np.linalg.det(linear) ** (1 / fixed.ndim)) / 4
    return np.concatenate(merits) * (1 - 0.15 * np.sqrt(np.maximum(turn, 0)))


def distances(poses: np.ndarray, pose: np.ndarray, fixed: Grid) -> np.ndarray:
    """By how many voxels they place the image apart, as a root mean square."""
    gaps = (poses - pose) @ fixed.to_world * [*[3**-0.5] * fixed.ndim, 1]
    return np.linalg.norm(gaps, axis=(-2, -1)) / fixed.spacing.min()


def _distinct(poses: np.ndarray, fixed: Grid, count: int) -> list[np.ndarray]:
    """The first few that place the image some voxels apart."""
    chosen: list[np.ndarray] = []
    while len(poses) and len(chosen) < count:
        chosen.append(poses[0])
        poses = poses[distances(poses, poses[0], fixed) > 3]
    return chosen


def turned_better(matrix: np.ndarray, fixed: Grid, moving: Grid) -> np.ndarray | None:
    """In 2D, a turn that does better. When tiny, a flower looks alike at every angle."""
    pivot = _mass(fixed)[0]
    turns = _turns(2, 180, 10)
    poses = np.concatenate([matrix[None], matrix @ _poses(turns, pivot, pivot[None])])
    merits = _merits(poses, fixed, moving)
    return poses[np.argmax(merits)] if merits.max() > 1.02 * merits[0] else None


def find_start(
    fixed: Pyramid, moving: Pyramid, level: int, may_scale: bool, wide: bool
) -> np.ndarray:
    """A wide search also tries parts of the moving image, and takes many times as long."""
    tiny = fixed[level]
    # By the ratio of sizes if that is smaller, as the images may differ in scale.
    sizes = min((moving.finest.volume / fixed.finest.volume) ** (1 / tiny.ndim), 1)
    other = moving[moving.level_nearest(fixed.spacing_at(level) * sizes)]
    poses = _candidates(tiny, other, may_scale, wide)
    poses = poses[np.argsort(-_merits(poses, tiny, other), kind="stable")]
    generators = generators_of("similarity" if may_scale else "rigid", tiny)
    refined = []
    for pose in _distinct(poses, tiny, 16 if wide else tiny.ndim):
        climb = Climb(pose, generators, MutualInformation)
        climb.run(tiny, moving.seen_from(fixed, level, pose), 12 if wide else 6, 0.1)
        refined.append(climb.matrix)
    if wide and level > 0:  # among so many, tiny images can't tell the true match from a lucky one
        level -= 1
        for i, pose in enumerate(refined):
            climb = Climb(pose, generators, MutualInformation)
            climb.run(fixed[level], moving.seen_from(fixed, level, pose), 8, 0.1)
            refined[i] = climb.matrix
        other = moving[moving.level_nearest(fixed.spacing_at(level) * sizes)]
    return refined[int(np.argmax(_merits(np.array(refined), fixed[level], other)))]
