"""Sampling, padding, flipping and pooling: drop-ins for torch's, on our own kernels."""

from stn.functional._padding import flip, pad
from stn.functional._pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from stn.functional._sampling import affine_grid, grid_sample, warp

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "flip",
    "grid_sample",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pad",
    "warp",
]
