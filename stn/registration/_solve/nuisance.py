"""Finding image content that doesn't move with the imaged object, such as hot pixels and noise.

This module also finds the "surround": a region of constant value that extends inward from the
image's border, such as padding or the area outside an aperture.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF
from stn.registration._solve.deform import warp_moving
from stn.registration._solve.intensities import fit_intensity_map
from stn.registration._solve.pyramid import ImagePyramid, PyramidLevel, PyramidPair, resized, total

_NOISE_BLURS = (0.7, 1.0, 1.4, 2.0, 2.8)
_NOISE_VOXELS = 2**18  # Noise is measured on a central box of about this many voxels.
# The uniform region around the object is detected on a pyramid level with at most this many voxels.
# The key is the number of axes.
_SURROUND_VOXELS = {2: 2**16, 3: 2**18}
# A voxel can belong to the uniform region around the object only if it differs from the median of
# the image's corners by at most this fraction of the intensity range.
_FLATNESS = 0.03
_MAX_LEAK = 0.15


def without_spikes(values: Tensor) -> Tensor:
    """Replace each voxel that is far above or far below all of its neighbors.

    Such a voxel is clamped to the range of its neighbors' values. "Far" means more than half of the
    image's intensity range. That range is measured on a copy of the image in which every voxel is
    clamped in this way. The edges and peaks of real structures stay below this threshold.
    """
    highest, lowest = torch.full_like(values, -math.inf), torch.full_like(values, math.inf)
    for axis, side in enumerate(values.shape):
        for here, there in ((0, 1), (1, 0)):
            beside = values.narrow(axis, there, side - 1)
            highest.narrow(axis, here, side - 1).clamp_(min=beside)
            lowest.narrow(axis, here, side - 1).clamp_(max=beside)
    limited = torch.clamp(values, lowest, highest, out=lowest)
    low, high = limited.aminmax()
    if low == high:  # Isolated voxels are the only content of this image, so keep them.
        return values
    is_spike = torch.sub(values, limited, out=highest).abs_() > (high - low) / 2
    return torch.where(is_spike, limited, values, out=limited)


def noise_blur(level: PyramidLevel) -> float:
    """Return the sigma of the weakest Gaussian blur that leaves more signal than noise.

    Signal and noise are compared by their energy in the blurred image's gradient. Sigma is in
    voxels. If noise dominates at every sigma that is tried, return the largest one.

    The noise is estimated from second differences along the two axes with the smallest spacing.
    """
    side = round(_NOISE_VOXELS ** (1 / level.ndim))
    box = [slice(max((n - side) // 2, 0), (n + side) // 2) for n in level.size]
    values, axes = level.values[:, :, *box], (np.argsort(level.spacing)[:2] + 2).tolist()
    if min(values.shape[axis] for axis in axes) < 16:
        return 0.0
    residual = values.diff(2, axes[0]).diff(2, axes[1])
    # Estimate the noise variance from the mean absolute value of `residual`, because sharp edges
    # affect that less than they affect the mean square.
    variance = math.pi / 2 * (total(residual.abs()) / residual.numel() / 6) ** 2
    impulse = values.new_zeros(1, 1, *[17] * level.ndim)
    impulse[0, 0, *[8] * level.ndim] = 1

    def gradient_energy(image: Tensor, sigma: float) -> float:
        smooth = blurred(image, level, sigma)
        return sum(total(smooth.diff(1, axis).square()) for axis in axes)

    for sigma in (0.0, *_NOISE_BLURS):
        noise = variance * gradient_energy(impulse, sigma) * values.numel()
        if noise < 0.5 * gradient_energy(values, sigma):
            break
    return sigma


def blur_difference(pair: PyramidPair, matrix: np.ndarray) -> float:
    """Return the Gaussian sigma that makes the sharper image as blurry as the other one.

    The sigma is in voxels of the fixed image. Sharpness is an image's gradient energy divided by
    its gradient energy after a wide blur. If the difference in sharpness is so small that
    interpolation alone could cause it, the result is 0.
    """
    fixed, moving = pair.at(pair.evaluation_level, matrix)
    if fit_intensity_map(fixed, *warp_moving(fixed, moving, matrix)) is None:
        # The images have different contrasts, such as T1 and T2 MRI. Return 0, because their edges
        # differ too much to compare their sharpness.
        return 0.0
    level = pair.fixed.finest_within(_NOISE_VOXELS)
    fixed, moving = pair.at(level, matrix)
    warped, weights = warp_moving(fixed, moving, matrix)
    axis = int(np.argmin(fixed.spacing)) + 2
    weights = (blurred(weights, fixed, 2) > 0.99).narrow(axis, 1, weights.shape[axis] - 1)

    def sharpness(values: Tensor, sigma: float = 0.0) -> float:
        fine, wide = (
            total(blurred(values, fixed, width).diff(1, axis).square_().mul_(weights))
            for width in (sigma, math.hypot(sigma, 2.5))
        )
        return fine / (wide + 1e-12)

    (softest, _), (_, sharp) = sorted(
        ((sharpness(x), x) for x in (fixed.values, warped)), key=lambda scored: scored[0]
    )
    if sharpness(sharp, _NOISE_BLURS[0]) < softest:
        return 0.0
    enough = (sigma for sigma in _NOISE_BLURS if sharpness(sharp, sigma) < softest)
    return next(enough, _NOISE_BLURS[-1]) * 2.0**level


def blurred(values: Tensor, level: PyramidLevel, sigma: float) -> Tensor:
    """Apply a Gaussian blur that has the same physical width along every axis.

    `sigma` is in units of the smallest voxel spacing of `level`.
    """
    if sigma == 0:
        return values
    return SF.gaussian_blur(values, (sigma * level.axis_scales).tolist(), truncate=3)


def denoised(level: PyramidLevel, sigma: float) -> PyramidLevel:
    """Blur an image, without letting the values outside its mask leak in."""
    if level.mask is None or sigma == 0:
        return replace(level, values=blurred(level.values, level, sigma))
    weights = level.mask + 1e-4
    values = blurred(level.values * weights, level, sigma).div_(blurred(weights, level, sigma))
    return replace(level, values=values)


def find_subject(image: ImagePyramid) -> PyramidLevel | None:
    """Return a coarse pyramid level with a mask that covers only the imaged object (the subject).

    The mask excludes the "surround", a region of constant value that extends inward from the
    image's border. It may be padding, the outside of an aperture, or an empty background. Return
    None if there is no surround, or if the subject is thin or uniform.
    """
    level = image[image.finest_within(_SURROUND_VOXELS[image.finest.ndim])]
    values = level.values[0, 0].cpu().numpy()
    corners = np.sort(values[np.ix_(*[[0, -1]] * level.ndim)].ravel())
    differs = np.abs(values - corners[(len(corners) - 1) // 2]) > _FLATNESS
    inside = np.ones_like(differs)
    for axis, side in enumerate(differs.shape):
        # Along each line, keep the voxels from the first one that differs to the last one.
        index = np.arange(side, dtype=np.int32).reshape(-1, *[1] * (level.ndim - 1 - axis))
        inside &= index < (differs * (index + 1)).max(axis, keepdims=True)
        inside &= index >= side - (differs * (side - index)).max(axis, keepdims=True)
    if inside.mean() > 0.98:
        return None
    # Shrink the subject by about two voxels, to leave out the edge between it and the surround.
    mask = blurred(torch.from_numpy(inside)[None, None].to(level.values), level, 1.3) > 0.95
    usable = mask if level.mask is None else mask & (level.mask > 0.5)
    kept = values[usable[0, 0].cpu().numpy()]
    # Return None for a thin or uniform subject. Only its outline can be aligned, and the mask
    # would hide that outline.
    if len(kept) < max(0.3 * inside.sum(), 8**level.ndim) or kept.std() < 0.01:
        return None
    return replace(level, mask=mask.to(level.values))


def within(level: PyramidLevel, subject: PyramidLevel | None) -> PyramidLevel:
    """Return `level`, masked to the object that `find_subject` found, if it found one."""
    if subject is None:
        return level
    return replace(level, mask=(resized(subject.valid, level.size) > 0.5) * level.valid)


def is_enclosed(subject: PyramidLevel | None) -> bool:
    """Return whether nearly all of the image's border lies outside the imaged object.

    `subject` is the result of `find_subject`, whose mask covers that object. None gives False.
    """
    if subject is None:
        return False
    mask = subject.valid[0, 0].cpu().numpy()
    return bool(np.mean([mask.take([0, -1], axis).mean() for axis in range(mask.ndim)]) < 0.15)


def is_stationary(first: PyramidLevel | None, second: PyramidLevel | None) -> bool:
    """Return whether two results of `find_subject` mask out nearly the same voxels.

    This happens if the masked region comes from the imaging device, such as from its aperture.
    """
    if first is None or second is None or first.size != second.size:
        return False
    return total((first.valid - second.valid).abs()) < 0.01 * total(first.valid)


def is_background(
    pair: PyramidPair, subject: PyramidLevel | None, matrix: np.ndarray, margin: float = 0
) -> bool:
    """Return whether the aligned moving image is nearly uniform outside the mask of `subject`.

    That mask leaves out the uniform region around the object in the fixed image. If the moving
    image is uniform there too, the region is real background. Otherwise, the region is probably
    padding that hides part of the object in the fixed image.

    A rim around the object is ignored. It is 2 voxels wide, or about `margin` times the image's
    side length if that is more.
    """
    if subject is None:
        return True
    fixed, moving = pair.at(pair.evaluation_level, matrix)
    sigma = max(2.5, margin * subject.values.numel() ** (1 / subject.ndim))
    near = resized(blurred(subject.valid, subject, sigma), fixed.size) > 0.05
    values, weights, inside = (x.cpu().numpy() for x in (*warp_moving(fixed, moving, matrix), near))
    outside = (weights > 0.5) & ~inside
    if not outside.any():
        return True
    energy = (values - np.median(values[outside])) ** 2 * weights
    return bool(energy[outside].sum() < _MAX_LEAK * energy[inside].sum())
