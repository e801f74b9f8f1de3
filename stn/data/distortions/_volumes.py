"""Distortions that make volumes from images, or image pairs for registration."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

import stn.functional as SF
from stn._base.checks import SizeLike, check_count, check_number
from stn.data.distortions import _base
from stn.data.distortions._base import Distortion, Draws, SampleForm, Size
from stn.geometry import BSpline


def _extrude(images: Tensor, thickness: int) -> Tensor:
    return images[:, :, None].expand(-1, -1, thickness, -1, -1)


def _cube(size: Size | None, source: SampleForm, for_mnist: int) -> Size:
    return _base.canvas(size, (max(source.size), *source.size), for_mnist)


class Extruded(Distortion):
    """Stacks copies of the image into a slab, and places the slab in a volume at a random pose.

    For MNIST digits, the default size of the volume is 60x60x60. The slab's rotation is drawn as an
    axis-angle vector. Each component of that vector is between `-degrees` and `degrees`.
    """

    def __init__(
        self,
        *,
        thickness: int = 6,
        degrees: float = 45.0,
        scale: Sequence[float] = (1.0, 1.0),
        size: SizeLike | None = None,
    ) -> None:
        self.thickness = check_count("thickness", thickness)
        self.degrees = check_number("degrees", degrees)
        self.scale = _base.check_scales(scale)
        self.size = _base.optional_size(size, 3)

    def _output(self, source: SampleForm) -> SampleForm:
        return source._replace(size=_cube(self.size, source, 60))

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        slabs = _extrude(images, self.thickness)
        angles, scales = draws.angles(self.degrees, 3), draws.uniform(*self.scale, 1)
        # After its rotation, the extruded image can be as deep as it is wide. So limit the random
        # shift along every axis as if the slab were a cube with the image's longest side.
        room = (_base.sides(size, scales) - scales * max(images.shape[2:])).clamp(min=0) / 2
        centers = draws.uniform(-1, 1, 3) * room
        return _base.placement(slabs.shape[2:], size, angles, scales, centers).sample(slabs, size)


class RegistrationPair(Distortion):
    """Concatenates a randomly warped copy of each image or volume with the original.

    The copy comes first along the channel axis. It is rotated and scaled at random, and is shifted
    by up to `shift` pixels. It is also deformed by a B-spline, whose control points are moved by
    Gaussian noise with a standard deviation of `sigma` pixels.
    """

    task = "registration"
    _source_ndims: tuple[int, ...] = (2, 3)

    def __init__(
        self,
        *,
        degrees: float = 20.0,
        scale: Sequence[float] = (0.8, 1.1),
        shift: float = 3.0,
        sigma: float = 2.5,
    ) -> None:
        self.degrees = check_number("degrees", degrees)
        self.scale = _base.check_scales(scale)
        self.shift = check_number("shift", shift)
        self.sigma = check_number("sigma", sigma)

    def _output(self, source: SampleForm) -> SampleForm:
        return source._replace(channels=2 * source.channels)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        spline = BSpline(len(size), control=7)
        noise = draws.normal(*spline.control, len(size))
        deformation = spline((noise * (2 * self.sigma / _base.sides(size, noise))).movedim(-1, 1))
        placement = _base.scatter(images, size, draws, self.degrees, self.scale, self.shift)
        return torch.cat([(placement @ deformation).sample(images), images], dim=1)


class VolumePair(RegistrationPair):
    """Makes a registration pair of volumes from a 2D image.

    The volume is a cube that has `thickness` copies of the image as its middle slices.
    """

    _source_ndims = (2,)

    def __init__(
        self,
        *,
        thickness: int = 10,
        degrees: float = 15.0,
        scale: Sequence[float] = (0.8, 1.1),
        shift: float = 3.0,
        sigma: float = 2.5,
    ) -> None:
        super().__init__(degrees=degrees, scale=scale, shift=shift, sigma=sigma)
        self.thickness = check_count("thickness", thickness)

    def _output(self, source: SampleForm) -> SampleForm:
        size = _cube(None, source, 28)
        if self.thickness > size[0]:
            raise ValueError(f"thickness must be at most {size[0]}, got {self.thickness}")
        return super()._output(source)._replace(size=size)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        front = (size[0] - self.thickness) // 2
        padding = (0, 0, 0, 0, front, size[0] - self.thickness - front)
        return super()._inputs(SF.pad(_extrude(images, self.thickness), padding), size, draws)
