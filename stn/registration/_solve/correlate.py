"""A search for initial poses by cross-correlation, which tries all shifts at once with an FFT.

The two images need not show the same outline, so the search suits photographs of a scene, mosaic
tiles and cropped images. Rotation, zoom and camera tilt are tried one value at a time. For speed,
the smaller image is downsampled to a few dozen voxels per side.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._grid import VoxelGrid
from stn.registration._solve.evidence import unit_contrast
from stn.registration._solve.pyramid import ImagePyramid, PyramidPair, as_tensor

Peak = tuple[float, np.ndarray]  # A score, and a matrix from fixed to moving world coordinates.

# The image with the smaller field of view is downsampled to about `_SIDE[ndim] ** ndim` voxels.
_SIDE = {2: 36, 3: 16}
# The image with the larger field of view is downsampled to at most `_MAX_VOXELS[ndim]` voxels.
_MAX_VOXELS = {2: 2**16, 3: 2**18}
# A shift's score is divided by the square root of the overlap between the images. To keep tiny
# overlaps from scoring high, the overlap is clamped to at least this fraction of the smaller image.
_MIN_OVERLAP = 0.15


def rotations(degrees: Sequence[float]) -> np.ndarray:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cosine, -sine], [sine, cosine]]).transpose(2, 0, 1)


def tilts(factor: float) -> np.ndarray:
    """Return 2x2 matrices that approximate oblique camera views of a plane.

    Each matrix rotates by up to 40 degrees. It then scales one direction by `factor` and the
    perpendicular direction by `1 / factor`.
    """
    axes = rotations(range(0, 180, 30))
    squeezes = axes @ np.diag([factor, 1 / factor]) @ axes.transpose(0, 2, 1)
    return (squeezes[:, None] @ rotations(range(-40, 41, 10))).reshape(-1, 2, 2)


def _extent(image: ImagePyramid) -> np.ndarray:
    """Return the side lengths of the image's bounding box along the axes of the world."""
    return 2 * np.abs(image.finest.to_world[:-1, :-1]).sum(1)


def _views(
    image: ImagePyramid, linear: np.ndarray, spacing: float, sides: np.ndarray
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Resample the image about its center, once for each matrix in `linear`.

    Returns:
        The resampled images, their voxel weights, and their voxel-to-world matrices. The images
        are normalized to a local mean of 0 and a local contrast of about 1.
    """
    ndim, level = len(sides), image[image.level_nearest(spacing / 1.2)]
    to_world = np.tile(np.eye(ndim + 1), (len(linear), 1, 1))
    to_world[:, :-1, :-1] = spacing * linear
    to_world[:, :-1, -1] = level.center - spacing * linear @ (sides - 1) / 2
    size = tuple(sides[::-1].tolist())
    to_voxels = VoxelGrid.of_pixels(size).normalized_to_world.numpy()
    theta = as_tensor((level.from_world @ to_world @ to_voxels)[:, :-1], level.values)
    smooth = SF.gaussian_blur(level.values, (0.5 * spacing / level.spacing).tolist(), truncate=2)
    weights = SF.warp(level.valid, theta, size).mul_(4).sub_(3).clamp_(min=0)
    values = SF.warp(smooth, theta, size, padding_mode="border")
    return unit_contrast(values, weights, 2.0), weights, to_world


def find_peaks(pair: PyramidPair, linear: np.ndarray, zoom: float = 1.0) -> list[Peak]:
    """Find the best shift between the two images for each rotation or tilt matrix in `linear`.

    Each result is a score and a matrix. The matrix includes the shift, and maps the fixed image's
    world coordinates to the moving image's. It also multiplies all lengths by `zoom`.
    """
    ndim, fixed, moving = pair.ndim, pair.fixed.cropped, pair.moving.cropped
    if moving.finest.volume < 0.9 * fixed.finest.volume * zoom**ndim:
        peaks = find_peaks(pair.swapped, linear, 1 / zoom)
        return [(score, np.linalg.inv(matrix)) for score, matrix in peaks]
    spacing = max(
        fixed.finest.volume ** (1 / ndim) / _SIDE[ndim],
        (_extent(moving).prod() / _MAX_VOXELS[ndim]) ** (1 / ndim) / zoom,
        fixed.spacing,
    )
    extent = _extent(fixed) if len(linear) == 1 else np.full(ndim, _extent(fixed).max())
    sides, other_sides = (
        np.ceil(x / spacing - 1e-6).astype(int) for x in (extent, _extent(moving) / zoom)
    )
    # If several matrices are tried, use less padding to save time. Large shifts then wrap around in
    # the FFT. That does no harm: at such shifts the images overlap only a little, so a correlation
    # peak would be too weak to find among many rotations anyway.
    padded = other_sides + (sides if len(linear) == 1 else sides // 2)
    size, axes = [_fast_length(n) for n in padded[::-1]], list(range(-ndim, 0))
    views, weights, to_world = _views(fixed, linear, spacing, sides)
    other, other_weights, other_to_world = _views(
        moving, np.eye(ndim)[None], spacing * zoom, other_sides
    )

    def correlation(a: Tensor, b: Tensor) -> Tensor:
        spectra = torch.fft.rfftn(a, size, axes).conj() * torch.fft.rfftn(b, size, axes)
        return torch.fft.irfftn(spectra, size, axes).flatten(1)

    # Divide by the square root of the overlap, so that random correlations have the same variance
    # at every shift. Take the absolute value, so that images of inverted contrast also match.
    weights = weights.mean(0, keepdim=True)
    overlap = correlation(weights, other_weights).clamp_(min=_MIN_OVERLAP * weights.sum() + 1e-9)
    surfaces = correlation(views, other).abs_().mul_(overlap.rsqrt_()).cpu().numpy()
    places = np.stack(np.unravel_index(surfaces.argmax(1), size)[::-1], 1)
    lowest = (other_sides - sides - size[::-1]) // 2
    shifts = np.tile(np.eye(ndim + 1), (len(linear), 1, 1))
    shifts[:, :-1, -1] = (places - lowest) % size[::-1] + lowest
    matrices = other_to_world @ shifts @ np.linalg.inv(to_world)
    return list(zip(surfaces.max(1).tolist(), matrices, strict=True))


def _fast_length(length: int) -> int:
    """Round up to a length with small prime factors, for which the FFT is fastest."""
    lengths = (odd << power for odd, power in itertools.product((1, 3, 5, 7), range(1, 24)))
    return min(n for n in lengths if n >= length)
