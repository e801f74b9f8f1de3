"""The geometric distortions of Jaderberg et al. 2015, with the paper's settings as defaults."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.checks import SizeLike, check_number
from stn.data.distortions import _base
from stn.data.distortions._base import Distortion, Draws, SampleForm, Size, Warp
from stn.geometry import Mapping, MatrixMapping, ThinPlateSpline
from stn.geometry._numerics import constant, precise_matmul
from stn.geometry.coordinates import pixel_centers

_REDRAWS = 5


class Unchanged(Distortion):
    """Returns images or volumes unchanged."""

    _source_ndims = (2, 3)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return images


class Rotated(Warp):
    """The "R" distortion: rotates each image by a random angle from `-degrees` to `degrees`."""

    def __init__(self, *, degrees: float = 90.0) -> None:
        self.degrees = check_number("degrees", degrees)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        return _base.scatter(images, size, draws, self.degrees, (1.0, 1.0))


class RotatedTranslatedScaled(Warp):
    """The "RTS" distortion: rotates and scales each image, and places it randomly on a canvas.

    `size` is the size of the canvas. By default, each side is 1.5 times as long as the image's.

    If `shift` is given, the image's center moves by at most `shift` pixels along each axis. The
    canvas then has the same size as the image by default, which is useful for augmentation.
    """

    def __init__(
        self,
        *,
        degrees: float = 45.0,
        scale: Sequence[float] = (0.7, 1.2),
        size: SizeLike | None = None,
        shift: float | None = None,
    ) -> None:
        self.degrees = check_number("degrees", degrees)
        self.scale = _base.check_scales(scale)
        self.size = _base.optional_size(size, 2)
        self.shift = None if shift is None else check_number("shift", shift)

    def _output(self, source: SampleForm) -> SampleForm:
        for_mnist = 42 if self.shift is None else 28
        return source._replace(size=_base.canvas(self.size, source.size, for_mnist))

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        return _base.scatter(images, size, draws, self.degrees, self.scale, self.shift)


class Addition(RotatedTranslatedScaled):
    """Rotates, translates and scales two images, and stacks them along the channel axis.

    The target is the sum of their labels.
    """

    sources = 2

    def _output(self, source: SampleForm) -> SampleForm:
        return SampleForm(2 * source.channels, super()._output(source).size, 2 * source.classes - 1)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        image_draws = Draws(len(images), draws.generator, draws.device)
        return (
            super()._inputs(images, size, image_draws).unflatten(0, (draws.count, 2)).flatten(1, 2)
        )

    def _targets(self, labels: Tensor) -> Tensor:
        return labels[0::2] + labels[1::2]


class Projected(Warp):
    """The "P" distortion: scales each image, and moves its corners by Gaussian noise.

    `sigma` is the standard deviation of the noise in pixels. `min_ink` guards against warps that
    lose most of the image. The "ink" of an image is the sum of its pixel values. The warped image
    must keep at least the fraction `min_ink` of the ink that it would have after scaling alone. If
    it does not, new random noise is generated, up to five times.
    """

    def __init__(
        self, *, scale: Sequence[float] = (0.75, 1.0), sigma: float = 5.0, min_ink: float = 0.0
    ) -> None:
        self.scale = _base.check_scales(scale)
        self.sigma = check_number("sigma", sigma)
        self.min_ink = _base.check_fraction("min_ink", min_ink)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        scales = draws.uniform(*self.scale, 1, 1)
        mapping = self._draw(scales, size, draws)
        # Generate a new random warp for each image that lost too much of its content. The loop
        # continues even when all warps are acceptable, because checking for that case would need a
        # GPU synchronization.
        for _ in range(_REDRAWS if self.min_ink else 0):
            ink = mapping.sample(images, size).sum((1, 2, 3))
            lost = ink < self.min_ink * scales.flatten() ** 2 * images.sum((1, 2, 3))
            fresh = self._draw(scales, size, draws).theta
            mapping = MatrixMapping(torch.where(lost[:, None, None], fresh, mapping.theta))
        return mapping

    def _draw(self, scales: Tensor, size: Size, draws: Draws) -> MatrixMapping:
        noise = draws.normal(4, 2)
        corners = constant(pixel_centers, (2, 2), True, like=noise).flatten(0, 1)
        moved = scales * corners + noise * (2 * self.sigma / _base.sides(size, noise))
        return homography(corners, moved)


def homography(corners: Tensor, moved: Tensor) -> MatrixMapping:
    """Return the projective warps that move the image content at `corners` to `moved`.

    `corners` has shape (4, 2), and `moved` has shape (N, 4, 2). A sampling matrix maps output
    positions to input positions, so each returned matrix maps `moved` to `corners`.
    """
    theta = precise_matmul(_from_basis(corners[None]), _adjugate(_from_basis(moved)))
    return MatrixMapping(theta / theta.abs().amax((1, 2), keepdim=True))


def _adjugate(matrix: Tensor) -> Tensor:
    """Return the adjugates of 3x3 matrices, which equal their inverses up to a scale factor.

    The scale does not matter for a homography, and the adjugate exists even for a singular matrix.
    """
    return torch.cross(matrix.roll(-1, 2), matrix.roll(-2, 2), dim=1).mT


def _from_basis(points: Tensor) -> Tensor:
    """Return the homographies that map the three basis vectors and (1, 1, 1) to four points.

    `points` has shape (N, 4, 2).
    """
    columns = torch.cat([points, torch.ones_like(points[..., :1])], dim=2).mT
    return columns[..., :3] * precise_matmul(_adjugate(columns[..., :3]), columns[..., 3:]).mT


class ElasticallyDeformed(Warp):
    """The "E" distortion: scales each image, and deforms it with a random thin-plate spline.

    The spline's control points get random shifts, which are Gaussian with a standard deviation of
    `sigma` pixels.
    """

    def __init__(
        self, *, scale: Sequence[float] = (0.75, 1.0), sigma: float = 1.5, control: SizeLike = 4
    ) -> None:
        self.scale = _base.check_scales(scale)
        self.sigma = check_number("sigma", sigma)
        self._spline = ThinPlateSpline(control=control)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        scales = draws.uniform(*self.scale, 1)
        noise = draws.normal(len(self._spline.control_points), 2)
        deformation = self._spline((noise * (2 * self.sigma / _base.sides(size, noise))).flatten(1))
        zeros = scales.new_zeros(draws.count, 2)
        return _base.placement(size, size, zeros[:, :1], scales, zeros) @ deformation
