"""Inversion of strong deformations, checked against torch's float64 sampler or a formula."""

import math

import pytest
import torch
import torch.nn.functional as F

from stn import geometry
from stn.geometry import FieldMapping, _newton
from tests.geometry.helpers import pixel_centers, random_points
from tests.support.backends import Counter


def swirled(points, degrees):
    """Rotate points about the z axis, most strongly at the center.

    The opposite angle gives the inverse.
    """
    angle = math.radians(degrees) * (-points.square().sum(-1) / 0.18).exp()
    x, y, *z = points.unbind(-1)
    return torch.stack(
        [x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos(), *z], -1
    )


def swirl(size, degrees=225):
    centers = pixel_centers(size)
    return (swirled(centers, degrees) - centers).movedim(-1, 1).float()


def forward(field, points):
    grid = points.double().reshape(len(points), *[1] * (field.shape[1] - 1), -1, field.shape[1])
    shifts = F.grid_sample(field.double(), grid, padding_mode="border", align_corners=False)
    return points + shifts.movedim(1, -1).reshape(points.shape)


def registration_like(size, seed, strength=0.2, count=1):
    """Return the flow of a two-scale velocity field, so strong that it folds at a few pixels."""
    generator, ndim = torch.Generator().manual_seed(seed), len(size)
    velocity = 0
    for side, weight in ((6, 1), (14, 0.25)):
        noise = torch.randn(count, ndim, *[side] * ndim, generator=generator)
        mode = "bilinear" if ndim == 2 else "trilinear"
        velocity = velocity + weight * strength * F.interpolate(noise, size, mode=mode)
    return geometry.Diffeomorphic(ndim)(velocity).displacement


def max_residual(field, points, targets):
    """Return the largest distance in pixels between the mapped `points` and `targets`."""
    return (forward(field, points) - targets).abs().max() * max(field.shape[2:]) / 2


@pytest.mark.parametrize("size", [(128, 160), (32, 64, 64)], ids=str)
def test_a_swirl_is_inverted_for_grids_points_and_images(size):
    field, centers = swirl(size), pixel_centers(size)
    inverse, points = FieldMapping(field).inverse(), random_points(len(size), 1, 300, limit=1.2)
    assert max_residual(field, inverse.grid(size), centers) < 1e-3
    assert max_residual(field, inverse.to_input(points), points) < 1e-3
    # Warping an image that holds its own coordinates shows where each pixel was sampled.
    read = inverse.sample(centers.movedim(-1, 1).float(), padding_mode="border").movedim(1, -1)
    assert (read - swirled(centers, -225)).abs().max() < (0.01 if len(size) == 2 else 0.1)


@pytest.mark.parametrize("size", [(96, 80), (30, 36, 32)], ids=str)
def test_strong_flows_are_inverted_in_a_batch_and_in_chunks(monkeypatch, size):
    monkeypatch.setattr(_newton, "_CHUNK_POINTS", 2**13)
    field = registration_like(size, seed=0, strength=0.2 if len(size) == 2 else 0.12, count=2)
    assert max_residual(field, FieldMapping(field).inverse().grid(size), pixel_centers(size)) < 1e-3


def test_a_fixed_number_of_steps_also_inverts_a_swirl():
    field, points = swirl((128, 160)), random_points(2, 1, 2000).float()

    def invert(field):
        return FieldMapping(field).to_output(points)

    with Counter():
        assert max_residual(field, invert(field), points) < 1e-3
    assert max_residual(field, torch.vmap(invert)(field[None])[0], points) < 1e-3


def test_derivatives_of_an_inverted_swirl():
    class Swirl(geometry.Mapping):
        def map_points(self, points):
            return swirled(points * self.coefficients[:, None], 225)

    def invert(scales, points):
        return Swirl(scales, 2).to_output(points)

    scales = torch.tensor([[1.0, 0.9]], dtype=torch.float64, requires_grad=True)
    points = random_points(2, 2, 2, limit=0.4).requires_grad_()
    torch.testing.assert_close(invert(scales, points), swirled(points, -225) / scales)
    assert torch.autograd.gradcheck(invert, (scales, points), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradcheck(lambda p: invert(scales.detach(), p), points, fast_mode=True)


def test_a_nan_affects_only_its_own_point_or_sample():
    field = torch.cat([swirl((32, 32), 90), torch.full((1, 2, 32, 32), math.nan)])
    points = random_points(2, 2, 5).float()
    points[0, 0, 0] = math.nan
    found = FieldMapping(field).to_output(points)
    assert found[1].isnan().all() and found[0, 0].isnan().all()
    assert max_residual(field[:1], found[:1, 1:], points[:1, 1:]) < 1e-3
