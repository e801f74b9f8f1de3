"""Test cases and helpers for tests that run over every transform."""

import pytest
import torch
import torch.nn.functional as F

from stn import geometry

CASES = [
    (name, ndim) for name in geometry.names() for ndim in (2, 3) if (name, ndim) != ("polar", 3)
]
every_transform = pytest.mark.parametrize(("name", "ndim"), CASES)

SIZES = {1: (40,), 2: (24, 36), 3: (10, 12, 14)}


def random_parameters(transform, count=3, strength=1.0, seed=0):
    """Return parameters that move points by a few pixels, without folding the image."""
    generator = torch.Generator().manual_seed(seed)
    shape = transform.shape or (transform.channels, *[4] * transform.ndim)
    noise = torch.randn(count, *shape, generator=generator, dtype=torch.float64)
    return noise * strength * (1.0 if isinstance(transform, geometry.Polar) else 0.04)


def random_mapping(name, ndim, **options):
    transform = geometry.create(name, ndim)
    return transform(random_parameters(transform, **options), SIZES[ndim][::-1])


def random_points(ndim, *shape, limit=0.7):
    generator = torch.Generator().manual_seed(1)
    return (2 * torch.rand(*shape, ndim, generator=generator, dtype=torch.float64) - 1) * limit


def pixel_centers(size, align_corners=False):
    """Return the normalized pixel centers (1, *size, ndim), as torch computes them."""
    identity = torch.eye(len(size), len(size) + 1, dtype=torch.float64)[None]
    return F.affine_grid(identity, [1, 1, *size], align_corners=align_corners)
