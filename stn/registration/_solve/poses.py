"""A search for the initial matrix that scores candidate matrices ("poses") by mutual information.

It works best if both images show the whole object. The images may differ in contrast.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from stn.registration._solve.linear import BFGS, exponential, generators_of
from stn.registration._solve.measures import MutualInformation, batch_mutual_information
from stn.registration._solve.pyramid import ImagePyramid, PyramidLevel, PyramidPair, project

_POINTS_PER_BATCH = 1 << 20
# The candidates are scored on about this many fixed voxels. A pyramid level may have up to eight
# times as many, so it is downsampled further.
_SEARCH_VOXELS = 2**11
# With `wide=True`, `_candidates` adds two sets of candidate matrices. In each set, the number of
# matrices times the number of fixed voxels is at most this limit. The key is the number of axes.
_WIDE_SEARCH_POINTS = {2: 4e6, 3: 4e7}


def _lattice(ndim: int, reach: int) -> np.ndarray:
    return np.array(list(itertools.product(range(-reach, reach + 1), repeat=ndim)), dtype=float)


@functools.cache
def _rotations(ndim: int, largest: int, step: int) -> np.ndarray:
    """Return rotation matrices with angles up to `largest` degrees, about `step` degrees apart."""
    planes = list(itertools.combinations(range(ndim), 2))
    angles = step * _lattice(len(planes), largest // step)
    angles = np.radians(angles[np.linalg.norm(angles, axis=1) <= largest])
    generators = np.zeros((len(angles), ndim, ndim))
    for angle, (i, j) in zip(angles.T, planes, strict=True):
        generators[:, i, j], generators[:, j, i] = angle, -angle
    return exponential(generators)


def _center_of_mass(grid: PyramidLevel) -> tuple[np.ndarray, float]:
    """Return the foreground's center of mass and root mean square radius, in world coordinates.

    The foreground is whatever is brighter or darker than the image's border.
    """
    values, valid = (x[0, 0].cpu().numpy().T for x in (grid.values, grid.valid))
    border = np.concatenate([values.take([0, -1], axis).ravel() for axis in range(grid.ndim)])
    contrast = np.abs(values - np.median(border)) * valid
    # Clip the weights, so that the brightest tissue, which varies by modality, doesn't dominate.
    mass = np.minimum(contrast, contrast.mean()).ravel() + 1e-9
    to_world = grid.voxels_to_world
    points = to_world[:-1, :-1] @ np.indices(values.shape).reshape(grid.ndim, -1)
    center = points @ mass / mass.sum()
    radius = math.sqrt(((points.T - center) ** 2).sum(1) @ mass / mass.sum())
    return center + to_world[:-1, -1], radius


def _poses(linear: np.ndarray, pivot: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return an affine matrix for each combination of an item of `linear` and one of `positions`.

    Each matrix has that linear part, and maps the point `pivot` to that position.
    """
    ndim = len(pivot)
    poses = np.zeros((len(linear), len(positions), ndim + 1, ndim + 1))
    poses[..., :-1, :-1], poses[..., -1, -1] = linear[:, None], 1
    poses[..., :-1, -1] = positions - (linear @ pivot)[:, None]
    return poses.reshape(-1, ndim + 1, ndim + 1)


def _spread_points(moving: PyramidLevel, max_count: float, spacing: float) -> np.ndarray:
    """Return a regular grid of up to `max_count` points that covers `moving`.

    The points are in world coordinates. They are about `spacing` apart, or farther apart if there
    would otherwise be too many.
    """
    extent = 2 * np.linalg.norm(moving.to_world[:-1, :-1], axis=0)
    while (counts := np.maximum(np.round(extent / spacing), 1)).prod() > max(max_count, 1):
        spacing *= 1.1
    affine = moving.grid.resized(counts[::-1].astype(int).tolist()).affine.numpy()
    return project(affine, np.argwhere(np.ones(counts[::-1].astype(int))))


def _candidates(
    fixed: PyramidLevel, moving: PyramidLevel, may_scale: bool, wide: bool
) -> np.ndarray:
    """Return a batch of candidate matrices for the initial alignment. The first is the identity."""
    ndim, voxel = fixed.ndim, fixed.spacing.min()
    (pivot, fixed_radius), (center, moving_radius) = _center_of_mass(fixed), _center_of_mass(moving)
    no_rotation = np.eye(ndim)[None]
    rotations = _rotations(2, 180, 15) if ndim == 2 else _rotations(3, 180 if wide else 90, 30)
    poses = [np.eye(ndim + 1)[None], _poses(rotations, pivot, center[None])]
    image_centers = fixed.to_world[:-1, -1], moving.to_world[:-1, -1]
    poses.append(_poses(no_rotation, image_centers[0], image_centers[1][None]))
    poses.append(_poses(no_rotation, pivot, center + 2 * voxel * _lattice(ndim, 1)))
    if may_scale:
        # Try two scale factors. The first assumes that both images show the same object. The second
        # assumes that they show the same field of view.
        scales = [(moving_radius / fixed_radius, pivot, center)]
        scales.append(((moving.volume / fixed.volume) ** (1 / ndim), *image_centers))
        if wide and ndim == 2:
            scales += [(scale, pivot, center) for scale in (0.6, 0.8, 1.25, 1.6)]
        poses += [_poses(s * rotations, a, b[None]) for s, a, b in scales if abs(math.log(s)) > 0.1]
    if wide:
        max_count = _WIDE_SEARCH_POINTS[ndim] / fixed.values.numel()
        small_rotations = _rotations(2, 90, 15) if ndim == 2 else _rotations(3, 45, 30)
        poses.append(_poses(no_rotation, pivot, _spread_points(moving, max_count, voxel)))
        poses.append(
            _poses(
                small_rotations,
                pivot,
                _spread_points(moving, max_count / len(small_rotations), 2 * voxel),
            )
        )
    return np.concatenate(poses)


def _score_poses(poses: np.ndarray, fixed: PyramidLevel, moving: PyramidLevel) -> np.ndarray:
    """Score each matrix by mutual information, penalizing small overlaps and large rotations.

    Small overlaps are penalized because they can match by chance.
    """
    scores = []
    for batch in np.array_split(poses, -(-len(poses) * fixed.values.numel() // _POINTS_PER_BATCH)):
        theta = moving.theta(batch, fixed)
        weights = moving.overlap_weights(theta, fixed)
        information = batch_mutual_information(moving.warped(theta, fixed), fixed, weights)
        scores.append(information * weights.flatten(1).mean(1).cpu().numpy() ** 0.75)
    linear = poses[:, :-1, :-1]
    # `rotation` is 0 for no rotation and 1 for 180 degrees. Lower the score as it grows, so that a
    # symmetric object is not rotated needlessly.
    rotation = (
        fixed.ndim - np.trace(linear, 0, 1, 2) / np.linalg.det(linear) ** (1 / fixed.ndim)
    ) / 4
    return np.concatenate(scores) * (1 - 0.15 * np.sqrt(np.maximum(rotation, 0)))


def distances(poses: np.ndarray, pose: np.ndarray, fixed: PyramidLevel) -> np.ndarray:
    """Return how far each matrix in `poses` is from the matrix `pose`, in voxels.

    The distance is the root mean square difference between the positions to which the two matrices
    map the points of `fixed`.
    """
    differences = (poses - pose) @ fixed.to_world * [*[3**-0.5] * fixed.ndim, 1]
    return np.linalg.norm(differences, axis=(-2, -1)) / fixed.spacing.min()


def _distinct(poses: np.ndarray, fixed: PyramidLevel, count: int) -> list[np.ndarray]:
    """Return up to `count` clearly different matrices from `poses`, keeping their order.

    A matrix is skipped if `distances` puts it within 3 voxels of an already chosen matrix.
    """
    chosen: list[np.ndarray] = []
    while len(poses) and len(chosen) < count:
        chosen.append(poses[0])
        poses = poses[distances(poses, poses[0], fixed) > 3]
    return chosen


def _optimized(
    poses: list[np.ndarray],
    fixed: PyramidLevel,
    moving: ImagePyramid,
    generators: np.ndarray,
    steps: int,
) -> list[np.ndarray]:
    """Return each matrix after optimizing its mutual information for up to `steps` steps."""
    pair = PyramidPair(ImagePyramid(fixed), moving)
    optimizers = [BFGS(pose, generators, MutualInformation) for pose in poses]
    for optimizer in optimizers:
        optimizer.run(*pair.at(0, optimizer.matrix), steps, 0.1)
    return [optimizer.matrix for optimizer in optimizers]


def find_start(
    fixed: ImagePyramid, moving: ImagePyramid, level: int, may_scale: bool, wide: bool
) -> np.ndarray:
    """Search for the initial matrix, using pyramid level `level` of the fixed image.

    A `wide` search also tries positions all over the moving image, and is many times slower.
    """
    # The images may show the same object at different scales. So if the moving image has a smaller
    # physical size, use a pyramid level of it with proportionally smaller voxels.
    size_ratio = min((moving.finest.volume / fixed.finest.volume) ** (1 / fixed.finest.ndim), 1)
    excess = fixed[level].values.numel() * fixed[level].valid_fraction / _SEARCH_VOXELS

    def images_at(level: int) -> tuple[PyramidLevel, PyramidLevel]:
        image, spacing = fixed[max(level, 0)], fixed.spacing_at(level)
        if excess > 1.5:
            spacing *= excess ** (1 / image.ndim)
            image = fixed[max(level - 1, 0)].downsampled(spacing)
        return image, moving[moving.level_nearest(spacing * size_ratio)]

    coarse, other = images_at(level)
    poses = _candidates(coarse, other, may_scale, wide)
    poses = poses[np.argsort(-_score_poses(poses, coarse, other), kind="stable")]
    generators = generators_of("similarity" if may_scale else "rigid", coarse)
    best = _distinct(poses, coarse, 16 if wide else coarse.ndim)
    best = _optimized(best, coarse, moving, generators, 12 if wide else 6)
    # A wide search has so many candidates that one may match by chance at the coarse resolution.
    # Compare the candidates again at twice that resolution.
    if wide and coarse is not fixed.finest:
        coarse, other = images_at(level - 1)
        best = _optimized(best, coarse, moving, generators, 8)
    return best[int(np.argmax(_score_poses(np.array(best), coarse, other)))]
