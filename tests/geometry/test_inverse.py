"""Inverting strong fields. The oracle is torch's own sampler in float64, or a formula."""

import math

import pytest
import torch
import torch.nn.functional as F

from stn import geometry
from stn.geometry import FieldMapping, _newton
from tests.geometry.helpers import pixel_centers, random_points
from tests.support.backends import Counter


def whirled(points, degrees):
    """Turned about the z axis, most at the center. The opposite angle undoes it."""
    angle = math.radians(degrees) * (-points.square().sum(-1) / 0.18).exp()
    x, y, *z = points.unbind(-1)
    return torch.stack(
        [x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos(), *z], -1
    )


def whirl(size, degrees=225):
    centers = pixel_centers(size)
    return (whirled(centers, degrees) - centers).movedim(-1, 1).float()


def forward(field, points):
    grid = points.double().reshape(len(points), *[1] * (field.shape[1] - 1), -1, field.shape[1])
    shifts = F.grid_sample(field.double(), grid, padding_mode="border", align_corners=False)
    return points + shifts.movedim(1, -1).reshape(points.shape)


def registration_like(size, seed, strength=0.2, count=1):
    """The flow of velocities at two scales, so strong that it folds at a few pixels."""
    generator, ndim = torch.Generator().manual_seed(seed), len(size)
    velocity = 0
    for side, share in ((6, 1), (14, 0.25)):
        noise = torch.randn(count, ndim, *[side] * ndim, generator=generator)
        mode = "bilinear" if ndim == 2 else "trilinear"
        velocity = velocity + share * strength * F.interpolate(noise, size, mode=mode)
    return geometry.Diffeomorphic(ndim)(velocity).displacement


def worst_miss(field, points, targets):
    """In pixels."""
    return (forward(field, points) - targets).abs().max() * max(field.shape[2:]) / 2


@pytest.mark.parametrize("size", [(128, 160), (32, 64, 64)], ids=str)
def test_a_whirl_is_undone_for_grids_points_and_images(size):
    field, centers = whirl(size), pixel_centers(size)
    inverse, points = FieldMapping(field).inverse(), random_points(len(size), 1, 300, reach=1.2)
    assert worst_miss(field, inverse.grid(size), centers) < 1e-3
    assert worst_miss(field, inverse.to_input(points), points) < 1e-3
    # A picture of its own coordinates shows where each pixel was read.
    read = inverse.sample(centers.movedim(-1, 1).float(), padding_mode="border").movedim(1, -1)
    assert (read - whirled(centers, -225)).abs().max() < (0.01 if len(size) == 2 else 0.1)


@pytest.mark.parametrize("size", [(96, 80), (30, 36, 32)], ids=str)
def test_strong_flows_in_a_batch_and_in_pieces(monkeypatch, size):
    monkeypatch.setattr(_newton, "_PIECE", 2**13)
    field = registration_like(size, seed=0, strength=0.2 if len(size) == 2 else 0.12, count=2)
    assert worst_miss(field, FieldMapping(field).inverse().grid(size), pixel_centers(size)) < 1e-3


def test_a_fixed_number_of_steps_undoes_it_too():
    field, points = whirl((128, 160)), random_points(2, 1, 2000).float()

    def undo(field):
        return FieldMapping(field).to_output(points)

    with Counter():
        assert worst_miss(field, undo(field), points) < 1e-3
    assert worst_miss(field, torch.vmap(undo)(field[None])[0], points) < 1e-3


def test_derivatives_through_a_whirl():
    class Whirl(geometry.Mapping):
        def map_points(self, points):
            return whirled(points * self.coefficients[:, None], 225)

    def undo(scales, points):
        return Whirl(scales, 2).to_output(points)

    scales = torch.tensor([[1.0, 0.9]], dtype=torch.float64, requires_grad=True)
    points = random_points(2, 2, 2, reach=0.4).requires_grad_()
    torch.testing.assert_close(undo(scales, points), whirled(points, -225) / scales)
    assert torch.autograd.gradcheck(undo, (scales, points), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradcheck(lambda p: undo(scales.detach(), p), points, fast_mode=True)


def test_a_nan_shows_where_it_is_and_nowhere_else():
    field = torch.cat([whirl((32, 32), 90), torch.full((1, 2, 32, 32), math.nan)])
    points = random_points(2, 2, 5).float()
    points[0, 0, 0] = math.nan
    found = FieldMapping(field).to_output(points)
    assert found[1].isnan().all() and found[0, 0].isnan().all()
    assert worst_miss(field[:1], found[:1, 1:], points[:1, 1:]) < 1e-3
