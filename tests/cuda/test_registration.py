"""Registers synthetic scans on a GPU, and compares the result with the true transform."""

import pytest
import torch

import stn.functional as SF
from stn.registration import register

pytestmark = pytest.mark.default_backend


def voxel_centers(size):
    """Return the voxel coordinates, with the shape (*size, ndim) and x first."""
    return torch.stack(torch.meshgrid([torch.arange(n) for n in size], indexing="ij")[::-1], -1)


def blobs(points):
    generator = torch.Generator().manual_seed(3)
    centers = 8 + 32 * torch.rand(40, points.shape[-1], generator=generator)
    return (-(points[..., None, :] - centers).square().sum(-1) / 18).exp().sum(-1)


def shifted(points):
    return points + torch.tensor([2.5, -1.5, 1.0])[: points.shape[-1]]


def deformed(points):
    return points + 1.5 * (points.roll(1, -1) / 9).sin()


@pytest.mark.parametrize("size", [(48, 52), (44, 48, 46)], ids=["2d", "3d"])
@pytest.mark.parametrize(
    ("transform", "motion", "tolerance"),
    [("rigid", shifted, 0.1), ("affine", shifted, 0.1), ("deformable", deformed, 0.5)],
)
def test_the_motion_is_recovered_on_the_device(device, size, transform, motion, tolerance):
    points = voxel_centers(size).float()
    fixed, moving = blobs(motion(points)).to(device), blobs(points).to(device)
    alignment = register(fixed, moving, transform)

    inner = points[blobs(motion(points)) > 0.5]
    found = alignment.to_moving(inner.to(device)).cpu()
    assert (found - motion(inner)).norm(dim=-1).mean() < tolerance
    warped = alignment.apply(moving).values
    assert warped.device == moving.device
    assert (warped - fixed).abs().mean() < 0.5 * (moving - fixed).abs().mean()
    through_mapping = SF.grid_sample(moving[None, None], alignment.mapping.grid(size).float())
    assert (through_mapping[0, 0] - warped).abs().mean() < 0.01
