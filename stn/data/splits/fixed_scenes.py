"""Distinguishing different images of one scene from duplicates of one image.

For example, photos of products from a fixed inspection camera may differ only in a small defect.
They are still separate samples. Unlike duplicates, they may go to different splits, and all of them
count in the scores.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import stn.functional as SF

Read = Callable[[np.ndarray], Tensor]  # Maps sample indices to images (N, C, *size) in [0, 1].

_MAX_COMPARED = 32  # In each group of similar images, at most this many are compared.
# The threshold for deciding that two images differ in one small region, such as a defect in a
# product. It applies to the ratio of their largest pixel difference to the 90th percentile of their
# pixel differences. Noise, compression, resizing and small movements change the whole image, and
# give a lower ratio: about 2.4 for Gaussian noise.
_PEAK_OVER_PERCENTILE = 5
# A local difference between two images counts only if it exceeds this fraction of their value
# range. In a mostly flat image, compression alone can cause differences up to this size near edges.
_SMALLEST_PEAK = 0.04


def in_fixed_scenes(
    groups: np.ndarray, exact: np.ndarray, labels: np.ndarray, read: Read | None
) -> np.ndarray:
    """Return a mask of the samples that look like duplicates, but are really different images.

    Similar samples form a group, which is judged as a whole. Its samples count as different images
    if at least two of them have a label other than the group's most common one. They also count as
    different images if one of them differs from the first in a small region.

    Args:
        groups: Each sample's group number. A group holds samples with very similar thumbnails.
        exact: For each sample, the index of the first sample with the same pixels.
        labels: Each sample's class.
        read: A function that returns the pixels of some samples. If it is None, only the labels are
            compared.
    """
    distinct = np.flatnonzero(exact == np.arange(len(exact)))
    grouped = distinct[np.bincount(groups[distinct], minlength=len(groups))[groups[distinct]] > 1]
    grouped = grouped[np.argsort(groups[grouped], kind="stable")]
    scenes = []
    for members in np.split(grouped, np.flatnonzero(np.diff(groups[grouped])) + 1):
        if not len(members):
            continue
        compared = members[:: -(-len(members) // _MAX_COMPARED)]
        if _have_several_labels(labels[members]) or (read and _differ_locally(read(compared))):
            scenes.append(groups[members[0]])
    return np.isin(groups, scenes)


def _have_several_labels(labels: np.ndarray) -> bool:
    """Return whether at least two samples have a label other than the most common one.

    Copies of one image should all have the same label, so different labels suggest different
    images. One differing label is not enough evidence, because it may be a labeling mistake.
    """
    return len(labels) - np.unique(labels, return_counts=True)[1].max() >= 2


def _differ_locally(images: Tensor) -> bool:
    """Return whether any image differs from the first in a small region, ignoring lighting."""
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
