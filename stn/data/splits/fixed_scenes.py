"""Telling different images of one scene from duplicates of one image.

Inspection photos from a fixed camera are nearly equal, and differ only in a small defect. They are
separate samples all the same, so they must not be kept in one split or left out of a score.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF

Read = Callable[[np.ndarray], Tensor]  # from indices to images (N, C, *size) in [0, 1]

_MOST_COMPARED = 32  # members of one group
# Noise, compression, resizing and small movements spread their differences over the image. The
# largest difference under Gaussian noise is about 2.4 times the 90th percentile.
_PEAK_OVER_PERCENTILE = 5
# Of the image's range. Compression changes a plain image this much at its few edges.
_SMALLEST_PEAK = 0.04


def in_fixed_scenes(
    groups: np.ndarray, exact: np.ndarray, labels: np.ndarray, read: Read | None
) -> np.ndarray:
    """Return for each sample whether its group holds different images, and not duplicates.

    Args:
        groups: each sample's group of samples with close sketches.
        exact: for each sample, the first one that has the same pixels.
        labels: each sample's class.
        read: gives the pixels of samples. Without it, only the labels are compared.
    """
    distinct = np.flatnonzero(exact == np.arange(len(exact)))
    grouped = distinct[np.bincount(groups[distinct], minlength=len(groups))[groups[distinct]] > 1]
    grouped = grouped[np.argsort(groups[grouped], kind="stable")]
    scenes = []
    for members in np.split(grouped, np.flatnonzero(np.diff(groups[grouped])) + 1):
        if not len(members):
            continue
        compared = members[:: -(-len(members) // _MOST_COMPARED)]
        if _have_several_labels(labels[members]) or (read and _differ_locally(read(compared))):
            scenes.append(groups[members[0]])
    return np.isin(groups, scenes)


def _have_several_labels(labels: np.ndarray) -> bool:
    """Duplicates have one label. A single other one may be a mistake in the labels."""
    return len(labels) - np.unique(labels, return_counts=True)[1].max() >= 2


def _differ_locally(images: Tensor) -> bool:
    """Whether any image differs from the first in a small region, apart from its lighting."""
    gray = images.mean(1, keepdim=True)
    blur = SF.avg_pool2d if gray.dim() == 4 else SF.avg_pool3d
    values = blur(gray, [min(3, side) for side in gray.shape[2:]], stride=1).flatten(1)
    values = values - values.mean(1, keepdim=True)
    first, others = values[0], values[1:]
    gains = (others @ first) / first.square().sum().clamp(min=1e-12)
    differences = (others - gains[:, None] * first).abs()
    peaks = differences.amax(1)
    percentiles = differences.kthvalue(max(1, int(0.9 * len(first))), dim=1).values
    least = torch.maximum(
        _PEAK_OVER_PERCENTILE * percentiles, _SMALLEST_PEAK * (gray.max() - gray.min())
    )
    return bool((peaks > least).any())
