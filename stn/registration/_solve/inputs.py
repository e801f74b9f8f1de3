"""Turning two images into the pyramids that the optimizer compares."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._grid import VoxelGrid
from stn.registration._solve import nuisance
from stn.registration._solve.intensities import value_range
from stn.registration._solve.pyramid import ImagePyramid, PyramidLevel, PyramidPair

# The largest number of voxels in a level of the image pyramids that `Views.interior` builds. Those
# pyramids have the padding or empty background at the image borders masked out.
_SEARCH_VOXELS = 2**20


@dataclass(frozen=True)
class InputImage:
    """An image to register.

    Attributes:
        values: Finite float32 values with 2 or 3 axes.
        affine: The (ndim + 1, ndim + 1) matrix from an index of `values` to world coordinates.
        mask: An optional boolean tensor. Only the voxels where it is true are compared.
    """

    values: Tensor
    affine: Tensor
    mask: Tensor | None = None


def checked_array(name: str, matrix: Tensor, ndim: int) -> np.ndarray:
    array = matrix.detach().cpu().numpy().astype(float)
    if array.shape != (ndim + 1, ndim + 1) or not np.isfinite(array).all():
        raise InputError(
            f"{name} must be a finite {ndim + 1}x{ndim + 1} matrix, got {array.tolist()}"
        )
    if not np.linalg.cond(array[:-1, :-1]) < 1e8:
        raise InputError(f"{name} must have an inverse, got {array.tolist()}")
    return array


def _as_level(name: str, image: InputImage, ndim: int) -> PyramidLevel:
    size = tuple(image.values.shape)
    if len(size) not in (2, 3) or len(size) != ndim or min(size) < 2:
        expected = "2 or 3 axes, the same number as the other image, each of at least 2 voxels"
        raise InputError(f"the {name} image must have {expected}, got {size}")
    if image.mask is not None and not image.mask.any():
        raise InputError(f"the {name} image's mask is empty")
    checked_array(f"the {name} image's affine", image.affine, ndim)
    values = nuisance.without_spikes(image.values.contiguous())[None, None]
    mask = None if image.mask is None else image.mask.contiguous().to(values)[None, None]
    return PyramidLevel(values, mask, VoxelGrid(size, image.affine.cpu().double()))


def _range_of(level: PyramidLevel) -> tuple[float, float]:
    return value_range(level.values, None if level.mask is None else level.mask > 0.5)


class Views:
    """Pyramids of the fixed and moving images, with values scaled to [0, 1].

    An image may have a region of constant value at its border, such as padding or empty background.
    This region is called the surround, and the rest of the image is called the subject. This class
    provides pyramids of the whole images, and pyramids in which the surrounds are masked out.

    Attributes:
        whole: The pyramids of the images with their surrounds.
        noise_blur: Each image may be blurred to reduce its noise. This is the larger of the two
            amounts of blur, in voxels.
        shows_whole_object: Whether the subject of either image has a surround on all sides.
        has_fixed_surround: Whether both images have a surround that covers the same voxels, such
            as the area outside a microscope's aperture.
    """

    def __init__(self, fixed: InputImage, moving: InputImage, metric: str) -> None:
        # For MSE, normalize both images with the same minimum and maximum, because MSE compares
        # their values directly.
        self._shares_range = metric == "mse"
        named = {"fixed": fixed, "moving": moving}
        levels = [_as_level(name, image, fixed.values.dim()) for name, image in named.items()]
        blurs = [nuisance.noise_blur(level) for level in levels]
        self.noise_blur = max(blurs)
        levels = list(map(nuisance.denoised, levels, blurs))
        ranges = [_range_of(level) for level in levels]
        for name, level, (low, high) in zip(named, levels, ranges, strict=True):
            if low == high:
                where = "" if level.mask is None else " inside its mask"
                raise InputError(
                    f"the {name} image has one value everywhere{where}, so there is nothing to "
                    "align"
                )
        self.whole = self._scaled(levels, ranges)
        self._images = self.whole.fixed, self.whole.moving
        self._subjects = [nuisance.find_subject(image) for image in self._images]
        self.shows_whole_object = any(map(nuisance.is_enclosed, self._subjects))
        self.has_fixed_surround = nuisance.is_stationary(*self._subjects)

    def _scaled(
        self, levels: Sequence[PyramidLevel], ranges: Sequence[tuple[float, float]]
    ) -> PyramidPair:
        if self._shares_range:
            ranges = [(float(np.min(ranges)), float(np.max(ranges)))] * 2
        scaled = [
            replace(level, values=(level.values - low).div_(high - low or 1).clamp_(0, 1))
            for level, (low, high) in zip(levels, ranges, strict=True)
        ]
        return PyramidPair(*map(ImagePyramid, scaled))

    def _masked(self, levels: Sequence[PyramidLevel]) -> PyramidPair:
        if not any(self._subjects):
            return self.whole
        levels = [nuisance.within(*both) for both in zip(levels, self._subjects, strict=True)]
        return self._scaled(levels, [_range_of(level) for level in levels])

    @functools.cached_property
    def interior(self) -> PyramidPair:
        """The pyramids of both images, with any region of constant value at the border masked out.

        If there is such a region, levels with more than `_SEARCH_VOXELS` voxels are left out.
        """
        return self._masked([image[image.finest_within(_SEARCH_VOXELS)] for image in self._images])

    def outlines_match(self, matrix: np.ndarray, margin: float = 0) -> bool:
        """Return whether both images show the same object outline after applying `matrix`.

        An outline is the edge between the object and a region of constant value at the image's
        border. The result is true if all of these conditions hold:

        - At least one image has such a region.
        - Wherever one image has such a region, the other image is nearly uniform after alignment.
        - If both images have such a region, the two regions differ before alignment. Identical
          regions probably come from the imaging device, for example from its aperture.

        The outlines may differ by 2 voxels, or by about `margin` times the image's side length.
        """
        first, second = self._subjects
        return (
            any(self._subjects)
            and not self.has_fixed_surround
            and nuisance.is_background(self.whole, first, matrix, margin)
            and nuisance.is_background(self.whole.swapped, second, np.linalg.inv(matrix), margin)
        )

    def for_fitting(self, matrix: np.ndarray) -> PyramidPair:
        """Return the pyramids on which to refine `matrix`.

        If `matrix` already aligns the object's outline in both images (see `outlines_match`), the
        pyramids show the whole images. Otherwise, any region of constant value at an image's border
        is masked out.
        """
        if self.outlines_match(matrix):
            return self.whole
        if all(image.finest_within(_SEARCH_VOXELS) == 0 for image in self._images):
            return self.interior
        return self._masked([image.finest for image in self._images])
