"""The steps of deformable registration, against numpy and torch's sampler in float64."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stn.functional._ops.fields import (
    advect_op,
    displace_op,
    edge_directions_op,
    force_op,
    least_jacobian_op,
)
from tests.functional.test_blur import exact_blur
from tests.support.draw import assert_near


def draw_size(draw):
    return [max(n, 2) for n in draw.sizes(draw.choice([2, 3]), 9)]


def positions(size):
    """Return the voxel positions, of shape (*size, ndim), in (x, y, z) order."""
    return torch.tensor(np.indices(size, dtype=float)).flip(0).movedim(0, -1)


def read_at(image, points):
    last = torch.tensor(image.shape[:1:-1]) - 1
    return F.grid_sample(image, (2 * points / last - 1)[None], "bilinear", "border", True)


def difference(values, dim, step):
    """Return each voxel's neighbor minus the voxel, which is 0 at the edge."""
    index = (torch.arange(values.shape[dim]) + step).clamp(0, values.shape[dim] - 1)
    return values.index_select(dim, index) - values


def test_displace(device, cases):
    for draw in cases(15):
        size = draw_size(draw)
        ndim, zeros = len(size), draw.flag()
        image = draw.normal(1, 1, *[draw.randint(2, 12) for _ in size])
        field = 2 * draw.normal(1, ndim, *size)
        matrix = torch.eye(ndim, ndim + 1) + 0.05 * draw.normal(ndim, ndim + 1)
        points = (positions(size) + field[0].movedim(0, -1)) @ matrix[:, :-1].T + matrix[:, -1]
        exact = read_at(image, points)
        if zeros:
            exact *= ((points >= -0.5) & (points <= torch.tensor(image.shape[:1:-1]) - 0.5)).all(-1)
        tensors = [draw.laid_out(x.float(), device) for x in (image, field, matrix)]
        assert_near(displace_op(*tensors, zeros), exact, noise=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
def test_displace_stays_inside_the_image(device, value):
    image, field = torch.ones(1, 1, 2, 2, 2), torch.full((1, 3, 2, 3, 19), value)
    warped = displace_op(*[x.to(device) for x in (image, field, torch.eye(3, 4))], False)
    assert_near(warped, torch.ones(1, 1, 2, 3, 19).double())


def test_force(device, cases):
    for draw in cases(10):
        size = draw_size(draw)
        similarity_grad, warped, target, weights = images = draw.normal(4, 1, 1, *size)
        gain, sigma = ([draw.uniform(0.3, 1) for _ in size] for _ in range(2))
        slopes = [
            (difference(warped, dim, 1) - difference(warped, dim, -1)) * gain[dim]
            for dim in range(-1, -1 - len(size), -1)
        ]
        exact = exact_blur(
            torch.cat(slopes, 1) * (similarity_grad + 3 * (target - warped)) * weights, sigma
        )
        radius = [int(4 * s + 0.5) for s in sigma]
        assert_near(force_op(*images.float().to(device), gain, sigma, radius, 3.0), exact)


def test_advect_composes_steps_along_one_axis_exactly(device, cases):
    for draw in cases(15):
        size = draw_size(draw)
        field, force = draw.normal(2, 1, len(size), *size)
        force *= force.abs() == force.abs().amax(1, keepdim=True)
        gain, sigma = ([draw.uniform(0.3, 0.9) for _ in size] for _ in range(2))
        step = (force / (force**2 + 0.5).sqrt())[0].movedim(0, -1) * torch.tensor(gain[::-1])
        exact = exact_blur(read_at(field, positions(size) + step) + step.movedim(-1, 0), sigma)
        tensors = [x.float().to(device) for x in (field, force, torch.tensor(0.5))]
        assert_near(advect_op(*tensors, gain, sigma, [int(4 * s + 0.5) for s in sigma]), exact)


def test_least_jacobian(device, cases):
    for draw in cases(10):
        size = draw_size(draw)
        field, volumes = 0.4 * draw.normal(1, len(size), *size), []
        for sides in itertools.product((-1, 1), repeat=len(size)):
            edges = [side * difference(field, -1 - i, side) for i, side in enumerate(sides)]
            matrices = torch.stack(edges, -1).movedim(1, -2) + torch.eye(len(size))
            volumes.append(torch.linalg.det(matrices))
        assert_near(
            least_jacobian_op(field.float().to(device)), torch.stack(volumes, 1).amin(1, True)
        )


def test_edge_directions_have_the_inner_products_of_traceless_outer_products(device, cases):
    for draw in cases(10):
        size = draw_size(draw)
        ndim, gain = len(size), [draw.uniform(0.3, 1) for _ in size]
        images, weights = draw.normal(2, 1, 1, *size), draw.normal(1, 1, *size).sigmoid()
        matrices, found = [], []
        for image in images:
            slopes = [
                (difference(image, dim, 1) - difference(image, dim, -1)) * gain[dim]
                for dim in range(-ndim, 0)
            ]
            gradient = torch.stack(slopes, -1)
            square = gradient.square().sum(-1)
            scale = weights / (square + (square * weights).sum() / weights.sum())
            outer = gradient[..., None] * gradient[..., None, :]
            traceless = outer - square[..., None, None] * torch.eye(ndim) / ndim
            matrices.append(traceless * scale[..., None, None])
            tensors = [draw.laid_out(x.float(), device) for x in (image, weights)]
            found.append(edge_directions_op(*tensors, gain))
        exact = (matrices[0] * matrices[1]).sum((-2, -1)) / 2
        assert_near((found[0] * found[1]).sum(1, keepdim=True), exact, noise=1e-5)


def test_a_spare_tensor_does_not_change_the_result():
    image, matrix = torch.rand(1, 1, 5, 7), torch.eye(2, 3)
    field = torch.randn(1, 2, 1024, 2048, generator=torch.Generator().manual_seed(0))
    expected = displace_op(image, field, matrix, False)
    for shape in (expected.shape, field.shape):
        spare = torch.full(shape, torch.nan)
        assert displace_op.reusing(spare, image, field, matrix, False).equal(expected)


def test_shapes_that_a_kernel_would_overrun_are_refused():
    image, field, blur = torch.ones(1, 1, 4, 4), torch.ones(1, 2, 4, 4), ([1, 1], [1, 1], [1, 1])
    for call in (
        lambda: displace_op(image[..., :1], field, torch.eye(2, 3), False),
        lambda: displace_op(image, field, torch.eye(2), False),
        lambda: force_op(image, image, image[..., :2], image, *blur, 0.0),
        lambda: advect_op(field, field.half(), torch.tensor(1.0), *blur),
        lambda: least_jacobian_op(image),
        lambda: edge_directions_op(image, image[..., :2], [1, 1]),
    ):
        with pytest.raises(ValueError, match="must have"):
            call()
