import functools
import math

import pytest
import torch
import torch.nn.functional as F

import stn.functional as SF
from stn.backends import _select
from tests.support.backends import Counter


def three_ways(image, theta, size, **options):
    """The same warp as an affine matrix, a projective one and a grid."""
    ndim = len(size)
    last_row = torch.eye(ndim + 1).to(theta)[None, ndim:]
    grid = SF.affine_grid(theta, (1, 1, *size), options.get("align_corners"))
    yield SF.warp(image, theta, size, **options)
    yield SF.warp(image, torch.cat([theta, last_row], 1), size, **options)
    yield SF.grid_sample(image, grid, **options)


@pytest.mark.parametrize("ndim", [2, 3])
def test_stripes_shrink_to_their_mean(device, ndim):
    stripes = (torch.arange(32, device=device) % 4 == 0).float().expand(1, 1, *[32] * ndim)
    theta = torch.eye(ndim, ndim + 1, device=device)[None]
    assert not SF.warp(stripes, theta, 8).any()
    for output in three_ways(stripes, theta, (8,) * ndim, antialias=True):
        torch.testing.assert_close(output, torch.full_like(output, 0.25))
    assert (SF.warp((200 * stripes).byte(), theta, 8, antialias=True) == 50).all()


def test_blends_the_two_nearest_levels(device):
    image = torch.rand(
        1, 2, 24, 24, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    theta = torch.eye(2, 3, dtype=torch.float64)[None]
    grid = F.affine_grid(theta, [1, 2, 8, 8], False)
    levels = [F.grid_sample(F.avg_pool2d(image, n), grid, align_corners=False) for n in (2, 4)]
    for output in three_ways(image.to(device), theta.to(device), (8, 8), antialias=True):
        torch.testing.assert_close(output.cpu(), torch.lerp(*levels, math.log2(3) - 1))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("scale", [1.0, 0.6])
def test_nothing_changes_without_shrinking(device, scale, align_corners):
    image = torch.rand(1, 2, 21, 21, device=device)
    cos, sin = scale * math.cos(0.5), scale * math.sin(0.5)
    theta = torch.tensor([[[cos, -sin, 0.1], [sin, cos, 0]]], device=device)
    plain, smooth = (
        three_ways(image, theta, (21, 21), align_corners=align_corners, antialias=flag)
        for flag in (False, True)
    )
    assert all(map(torch.equal, plain, smooth))


def test_a_nan_point_does_not_affect_its_neighbors(device):
    grid = SF.affine_grid(torch.eye(2, 3, device=device)[None], (1, 1, 4, 4))
    grid[0, 1, 2, 0] = math.nan
    output = SF.grid_sample(torch.ones(1, 1, 12, 12, device=device), grid, antialias=True)
    assert output.isnan().nonzero().tolist() == [[0, 0, 1, 2]]


@pytest.mark.parametrize("rows", [2, 3])
def test_gradients_include_the_level(rows):
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(1, 1, 9, 11, generator=generator, dtype=torch.float64, requires_grad=True)
    theta = torch.tensor(
        [[0.9, 0.23, 0.05], [-0.11, 0.8, 0.1], [0.1, 0.07, 1]], dtype=torch.float64
    )
    inputs = image, theta[None, :rows].requires_grad_()
    assert torch.autograd.gradcheck(lambda x, t: SF.warp(x, t, 3, antialias=True), inputs)


def test_kernels_agree_with_the_reference(device, cases):
    for draw in cases(40):
        ndim, batch = draw.choice([2, 2, 3]), draw.randint(1, 5)
        sides = [draw.randint(1, 40 if ndim == 2 else 12) for _ in range(ndim)]
        size = [draw.randint(1, 9) for _ in range(ndim)]
        image = draw.normal(draw.choice([1, batch]), draw.randint(1, 3), *sides).double()
        theta = (
            torch.eye(ndim, ndim + 1)
            + 0.3 * draw.normal(draw.choice([1, batch]), ndim, ndim + 1).double()
        )
        options = {
            "padding_mode": draw.choice(["zeros", "border", "reflection", "circular"]),
            "align_corners": draw.choice([False, True]),
            "fill": draw.choice([0, 0.5]),
            "antialias": True,
        }
        source, call = theta, functools.partial(SF.warp, size=size, **options)
        if draw.choice([False, True]):
            source = F.affine_grid(theta, [len(theta), 1, *size], False)
            source, call = (
                source + 0.02 * draw.normal(*source.shape),
                functools.partial(SF.grid_sample, **options),
            )

        def results(device, call=call, tensors=(image, source)):
            inputs = [t.to(device).requires_grad_() for t in tensors]
            output = call(*inputs)
            return [t.cpu() for t in (output, *torch.autograd.grad(output.sin().sum(), inputs))]

        ours = results(device)
        with _select.using(None):
            torch.testing.assert_close(ours, results("cpu"))


def test_it_takes_few_torch_calls(device):
    image, theta = torch.rand(2, 3, 300, 300, device=device), torch.eye(2, 3, device=device)[None]
    with Counter() as counter:
        SF.warp(image, theta, 64, antialias=True)
    assert 0 < counter.count <= 15
