"""Finding exact and near duplicates, in almost linear time.

Exact duplicates have the same pixel hash. To find near duplicates, each sample gets a sketch: a
random projection of its thumbnail to 64 numbers. Two samples are near duplicates if their sketches
are much closer than is typical for their class. So digits, signs or aligned scans that all look
alike are not duplicates, while the frames of a video clip are.

A sketch is too coarse to show small differences, such as a defect in a product. Different images
from a fixed camera can therefore have close sketches. To rule this out, the module `fixed_scenes`
checks the labels and the pixels of each group of close samples.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn.data.splits.fixed_scenes import Read, in_fixed_scenes
from stn.data.splits.groups import first_occurrence, linked, merged

SKETCH_LENGTH = 64
# Thresholds for the distance between two samples' sketches (short vectors that summarize the
# samples). Each is a fraction of the typical distance within the samples' class. Samples that are
# closer than _ALIKE are put in the same split. This does no harm if they are not really duplicates.
_ALIKE = 0.5
_TIGHT = 0.3
# Samples are near duplicates if their distance is below this fraction of the typical distance in
# their class. A validation or test sample is not scored if it has a near duplicate in training.
_NEAR = 0.15
_NEARLY_EQUAL = 0.025
_TREES, _LEAF = 6, 64
# A sample's typical distance to its class is its median distance to this many samples of that
# class.
_REFERENCES = 32


class Duplicates(NamedTuple):
    """Groups of duplicate samples.

    Each array gives, for each sample, the index of the first member of the sample's group.
    """

    # Groups of exact and near duplicates.
    near: np.ndarray
    # Groups of similar samples, found with a looser threshold. Each group in `near` lies entirely
    # within one of these groups.
    alike: np.ndarray
    # The number of samples that looked like near duplicates, but proved to be different images.
    in_fixed_scenes: int = 0


@functools.cache
def _projection(length: int) -> Tensor:
    """Return the fixed random matrix that projects thumbnails to short vectors ("sketches").

    Checkpoints store sketches, so the matrix must never change. numpy guarantees that RandomState
    gives the same numbers in every version.
    """
    signs = np.random.RandomState(0).randint(2, size=(length, SKETCH_LENGTH)) * 2.0 - 1
    return torch.from_numpy(signs - signs.mean(0)).float() / math.sqrt(SKETCH_LENGTH)


def sketches_of(thumbnails: Tensor) -> Tensor:
    """Project flattened thumbnails to short vectors (sketches) that roughly preserve distances.

    The mean brightness of each thumbnail is removed first.
    """
    return (thumbnails - thumbnails.mean(1, keepdim=True)) @ _projection(thumbnails.shape[1])


def find_duplicates(
    digests: np.ndarray, sketches: Tensor, strata: Tensor, near: bool, read: Read | None = None
) -> Duplicates:
    """Group the samples that are exact or near duplicates. Blank samples are never duplicates.

    Args:
        digests: The hash of each sample's pixels.
        sketches: A short vector that summarizes each sample's thumbnail.
        strata: Each sample's class.
        near: Whether to search for near duplicates too, and not only for exact ones.
        read: A function that returns the pixels of some samples, if the pixels are available.
    """
    count, contrast = len(digests), sketches.norm(dim=1)
    exact = np.where(contrast.numpy() > 1e-4, first_occurrence(digests), np.arange(count))
    if not near:
        return Duplicates(exact, exact)
    typical = torch.minimum(contrast, _typical_distances(sketches, strata)).where(
        contrast > 1e-4, 0
    )
    # Search with only one sample from each set of exact duplicates. Otherwise the search would
    # return every pair within the set, which could need a lot of memory.
    indices = np.arange(count)
    distinct, repeated = indices[exact == indices], indices[exact != indices]
    first, second, distance = _close_pairs(sketches[distinct], typical[distinct])
    first, second = np.r_[distinct[first], repeated], np.r_[distinct[second], exact[repeated]]
    distance = np.r_[distance, np.zeros(len(repeated))]

    def within(limit: float, among: np.ndarray | bool = True) -> np.ndarray:
        close = (distance < limit) & among
        return linked(count, first[close], second[close])

    # Group the samples with increasingly loose thresholds. True near duplicates, such as video
    # frames, form a group that is small or compact. A large, spread-out group is instead a chain of
    # different images, each of which resembles the next, such as images of a line at gradually
    # increasing angles. The samples of a chain may go to different splits, so they keep their
    # groups from the previous, stricter threshold.
    alike = indices
    for groups in map(within, (_NEARLY_EQUAL, _TIGHT, _ALIKE)):
        sizes, members = np.bincount(groups), torch.from_numpy(groups)
        sums = torch.zeros_like(sketches).index_add_(0, members, sketches)
        centroids = sums[members] / torch.from_numpy(sizes[groups])[:, None]
        is_outlier = ((sketches - centroids).norm(dim=1) > _TIGHT * typical).numpy()
        is_chain = (np.bincount(groups, is_outlier) > 0) & (sizes > min(64, count // 25))
        alike = np.where(is_chain[groups], alike, groups)
    is_scene = in_fixed_scenes(alike, exact, strata.numpy(), read)
    alike = np.where(is_scene, indices, alike)
    near_groups = within(_NEAR, alike[first] == alike[second])
    return Duplicates(merged(exact, near_groups), merged(exact, alike), int(is_scene.sum()))


def _typical_distances(sketches: Tensor, strata: Tensor) -> Tensor:
    """Return the median distance from each row of `sketches` to other rows of the same class.

    A sketch is a short vector that summarizes a sample, and `strata` holds each sample's class.
    """
    typical = torch.full((len(sketches),), torch.inf)
    order = torch.randperm(len(strata), generator=torch.Generator().manual_seed(0))
    classes, by_class = strata[order].sort(stable=True)
    for members in order[by_class].split(
        classes.unique_consecutive(return_counts=True)[1].tolist()
    ):
        if len(members) > 1:
            centered = sketches[members] - sketches[members[0]]
            distances = torch.cdist(centered, centered[:_REFERENCES]).numpy()
            middle = distances.shape[1] // 2
            typical[members] = torch.from_numpy(np.partition(distances, middle)[:, middle])
    return typical


def _close_pairs(sketches: Tensor, typical: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the pairs of rows of `sketches` that are close to each other.

    Return the first row index, the second row index and the relative distance of each pair. The
    relative distance is the distance divided by the smaller of the two rows' `typical` values. A
    pair is close if its relative distance is below `_ALIKE`.

    The search uses random projection trees. Each tree repeatedly halves the samples along a random
    direction, and then compares all pairs within each leaf. A tree seldom puts a close pair in
    different leaves, and another tree then usually finds that pair.
    """
    count, generator = len(sketches), torch.Generator().manual_seed(0)
    depth = max(0, math.ceil(math.log2(count / _LEAF))) if count > _TREES * _LEAF else 0
    padded = np.arange(math.ceil(count / 2**depth) * 2**depth) % count
    found = []
    for _ in range(_TREES if depth else 1):
        heights = (torch.randn(depth, SKETCH_LENGTH, generator=generator) @ sketches.T).numpy()
        nodes = padded[None]
        for height in heights:
            half = nodes.shape[1] // 2
            nodes = np.take_along_axis(nodes, height[nodes].argpartition(half), 1).reshape(-1, half)
        for leaves in torch.from_numpy(nodes).split(128):
            points = sketches[leaves]
            # Subtract each leaf's first point from all points of that leaf, so that rounding errors
            # do not hide small distances.
            points -= points[:, :1].clone()
            lengths = points.square().sum(2, keepdim=True)
            squares = torch.baddbmm(lengths, points, points.mT, alpha=-2).add_(lengths.mT).numpy()
            close = np.flatnonzero(squares < (_ALIKE * typical[leaves, None]).square().numpy())
            leaf, row, column = np.unravel_index(close, squares.shape)
            pairs = leaves.numpy()[leaf, row], leaves.numpy()[leaf, column], squares.ravel()[close]
            found.append([array[row < column] for array in pairs])
    first, second, squared = map(np.concatenate, zip(*found, strict=True))
    scale = np.minimum(typical.numpy()[first], typical.numpy()[second])
    return first, second, np.sqrt(squared.clip(0) + 1e-12) / scale.clip(1e-12)
