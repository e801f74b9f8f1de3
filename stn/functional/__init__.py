"""Fast replacements for torch's sampling, padding, flipping and pooling functions.

The package also has a Gaussian blur and the similarity measures that image registration needs.
"""

from stn.functional._blur import gaussian_blur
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
from stn.functional._similarity import dice, lncc, mutual_information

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
    "dice",
    "flip",
    "gaussian_blur",
    "grid_sample",
    "lncc",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mutual_information",
    "pad",
    "warp",
]
