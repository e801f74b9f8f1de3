"""Aligns synthetic sets on a GPU, and compares the result with the true motion."""

import pytest
import torch

from stn.registration import align
from tests.cuda.test_registration import blobs, voxel_centers

pytestmark = pytest.mark.default_backend


def turned(points, amount):
    """Rotate the points in the plane of x and y, and shift them."""
    angle, moved = torch.tensor(0.04 * amount), points + 1.2 * amount
    x, y = points[..., 0] - 24, points[..., 1] - 24
    moved[..., 0] += x * (angle.cos() - 1) - y * angle.sin()
    moved[..., 1] += x * angle.sin() + y * (angle.cos() - 1)
    return moved


def bent(points, amount):
    return points + 1.5 * amount * (points.roll(1, -1) / 9).sin()


@pytest.mark.parametrize(
    ("size", "transform", "motion", "tolerance"),
    [
        ((48, 52), "rigid", turned, 0.1),
        ((48, 52), "deformable", bent, 0.3),
        pytest.param((40, 44, 42), "rigid", turned, 0.1, marks=pytest.mark.slow),
        pytest.param((40, 44, 42), "deformable", bent, 0.3, marks=pytest.mark.slow),
    ],
)
def test_the_motion_is_recovered_on_the_device(device, size, transform, motion, tolerance):
    points, amounts = voxel_centers(size).float(), (-1, 0, 1)
    frames = torch.stack([blobs(motion(points, amount)) for amount in amounts]).to(device)
    result = align(frames, transform, axes="TZYX" if len(size) == 3 else "TYX")
    assert result.motion["status"] == ["ok"] * 3

    # In every frame, a point of the template must show the same point of the scene.
    inner = points[blobs(points) > 0.5]
    for alignment, amount in zip(result.alignments, amounts, strict=True):
        found = motion(alignment.to_moving(inner.to(device)).cpu().float(), amount)
        assert (found - inner).norm(dim=-1).mean() < tolerance
    steady = torch.stack([scan.values for scan in result.aligned])
    assert steady.device == result.template.values.device == frames.device
    assert steady.std(0).mean() < 0.5 * frames.std(0).mean()
