"""The geometric distortions of Jaderberg et al. 2015. The defaults are the paper's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stn._base.checks import SizeLike, check_number
from stn.data.distortions import _base
from stn.data.distortions._base import Distortion, Draws, SampleForm, Size, Warp
from stn.geometry import Mapping, MatrixMapping, ThinPlateSpline
from stn.geometry._numerics import constant, product
from stn.geometry.coordinates import lattice

_REDRAWS = 5


class Unchanged(Distortion):
    """Images or volumes as they are."""

    _source_ndims = (2, 3)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return images


class Rotated(Warp):
    """R: turned by up to `degrees` either way."""

    def __init__(self, *, degrees: float = 90.0) -> None:
        self.degrees = check_number("degrees", degrees)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        return _base.scatter(images, size, draws, self.degrees, (1.0, 1.0))


class RotatedTranslatedScaled(Warp):
    """RTS: turned, scaled and put anywhere on a canvas, by default 1.5 times the source's size.

    With `shift`, the canvas is by default the source's size and the center moves by at most that
    many pixels along each axis, which suits augmentation.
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
    """Two RTS images, one after the other along the channels. The target is their labels' sum."""

    sources = 2

    def _output(self, source: SampleForm) -> SampleForm:
        return SampleForm(2 * source.channels, super()._output(source).size, 2 * source.classes - 1)

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        each = Draws(len(images), draws.generator, draws.device)
        return super()._inputs(images, size, each).unflatten(0, (draws.count, 2)).flatten(1, 2)

    def _targets(self, labels: Tensor) -> Tensor:
        return labels[0::2] + labels[1::2]


class Projected(Warp):
    """P: scaled, then each corner moved by Gaussian noise of `sigma` pixels.

    With `min_ink`, the noise is drawn again, up to five times, while the result has less than
    that share of the ink that scaling alone would leave. Ink is the sum of the pixels.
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
        # A fixed number of rounds, so that a GPU never waits for the answer.
        for _ in range(_REDRAWS if self.min_ink else 0):
            ink = mapping.sample(images, size).sum((1, 2, 3))
            lost = ink < self.min_ink * scales.flatten() ** 2 * images.sum((1, 2, 3))
            fresh = self._draw(scales, size, draws).theta
            mapping = MatrixMapping(torch.where(lost[:, None, None], fresh, mapping.theta))
        return mapping

    def _draw(self, scales: Tensor, size: Size, draws: Draws) -> MatrixMapping:
        noise = draws.normal(4, 2)
        corners = constant(lattice, (2, 2), True, like=noise).flatten(0, 1)
        moved = scales * corners + noise * (2 * self.sigma / _base.sides(size, noise))
        return homography(corners, moved)


def homography(corners: Tensor, moved: Tensor) -> MatrixMapping:
    """The mappings that show four points (4, 2) of a source at `moved` (N, 4, 2)."""
    theta = product(_from_basis(corners[None]), _adjugate(_from_basis(moved)))
    return MatrixMapping(theta / theta.abs().amax((1, 2), keepdim=True))


def _adjugate(matrix: Tensor) -> Tensor:
    """The inverse up to scale, which is all that a homography needs, and which always exists."""
    return torch.cross(matrix.roll(-1, 2), matrix.roll(-2, 2), dim=1).mT


def _from_basis(points: Tensor) -> Tensor:
    """The homographies that send the three axes and (1, 1, 1) to four points (N, 4, 2)."""
    columns = torch.cat([points, torch.ones_like(points[..., :1])], dim=2).mT
    return columns[..., :3] * product(_adjugate(columns[..., :3]), columns[..., 3:]).mT


class Elastic(Warp):
    """E: scaled, then bent by a thin-plate spline whose points get noise of `sigma` pixels."""

    def __init__(
        self, *, scale: Sequence[float] = (0.75, 1.0), sigma: float = 1.5, control: SizeLike = 4
    ) -> None:
        self.scale = _base.check_scales(scale)
        self.sigma = check_number("sigma", sigma)
        self._spline = ThinPlateSpline(control=control)

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> Mapping:
        scales = draws.uniform(*self.scale, 1)
        noise = draws.normal(len(self._spline.control_points), 2)
        bend = self._spline((noise * (2 * self.sigma / _base.sides(size, noise))).flatten(1))
        still = scales.new_zeros(draws.count, 2)
        return _base.placement(size, size, still[:, :1], scales, still) @ bend
