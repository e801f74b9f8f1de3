"""Finding copies and near copies, in time that is near linear.

Exact copies have one digest. For near ones each sample has a sketch, and two samples are near if
their sketches are far closer than those of their class usually are. So digits, signs or aligned
scans that all look alike are not near, while the frames of a clip are.

A sketch is too coarse to show a small defect, so images from a fixed camera can be near by it. A
group of near samples is therefore confirmed by its labels and its pixels: see `fixed_scenes`.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn.data.splits.fixed_scenes import Read, in_fixed_scenes
from stn.data.splits.groups import first_alike, linked, merged

SKETCH_LENGTH = 64
# Distances, as shares of the usual one within a class.
_ALIKE = 0.5  # enough to keep samples in one split, which does no harm if they only look alike
_TIGHT = 0.3
_NEAR = 0.15  # enough to leave one out of a score
_NEARLY_EQUAL = 0.025
_TREES, _LEAF = 6, 64
_REFERENCES = 32  # samples of a class, by which its usual distance is measured


class Copies(NamedTuple):
    """Each sample's group, by the number of its first member."""

    near: np.ndarray
    alike: np.ndarray  # each holds whole groups of `near`
    in_fixed_scenes: int = 0  # how many samples had close sketches, but proved to be different


@functools.cache
def _projection(length: int) -> Tensor:
    """Checkpoints hold sketches, so this must never change. RandomState promises that."""
    signs = np.random.RandomState(0).randint(2, size=(length, SKETCH_LENGTH)) * 2.0 - 1
    return torch.from_numpy(signs - signs.mean(0)).float() / math.sqrt(SKETCH_LENGTH)


def sketches_of(thumbnails: Tensor) -> Tensor:
    """Fewer numbers with about the same distances, less any difference in mean brightness."""
    return (thumbnails - thumbnails.mean(1, keepdim=True)) @ _projection(thumbnails.shape[1])


def find_copies(
    digests: np.ndarray, sketches: Tensor, strata: Tensor, near: bool, read: Read | None = None
) -> Copies:
    """Without `near`, only exact copies count. Blank samples never do, as they show nothing.

    `read` gives the pixels of some samples, if they are at hand.
    """
    count, contrast = len(digests), sketches.norm(dim=1)
    exact = np.where(contrast.numpy() > 1e-4, first_alike(digests), np.arange(count))
    if not near:
        return Copies(exact, exact)
    usual = torch.minimum(contrast, _usual_distances(sketches, strata)).where(contrast > 1e-4, 0)
    # One sample stands for its exact copies, or each two of them would be held as a pair.
    own = np.arange(count)
    distinct, copies = own[exact == own], own[exact != own]
    first, second, distance = _close_pairs(sketches[distinct], usual[distinct])
    first, second = np.r_[distinct[first], copies], np.r_[distinct[second], exact[copies]]
    distance = np.r_[distance, np.zeros(len(copies))]

    def within(limit: float, among: np.ndarray | bool = True) -> np.ndarray:
        close = (distance < limit) & among
        return linked(count, first[close], second[close])

    # Frames make a small or a tight group. A long chain is a dense sample of one pattern, such as
    # a bar at every angle, and must be cut like any other data: there a closer limit decides.
    alike = own
    for groups in map(within, (_NEARLY_EQUAL, _TIGHT, _ALIKE)):
        sizes, members = np.bincount(groups), torch.from_numpy(groups)
        sums = torch.zeros_like(sketches).index_add_(0, members, sketches)
        middles = sums[members] / torch.from_numpy(sizes[groups])[:, None]
        strays = ((sketches - middles).norm(dim=1) > _TIGHT * usual).numpy()
        is_chain = (np.bincount(groups, strays) > 0) & (sizes > min(64, count // 25))
        alike = np.where(is_chain[groups], alike, groups)
    is_scene = in_fixed_scenes(alike, exact, strata.numpy(), read)
    alike = np.where(is_scene, own, alike)
    near_groups = within(_NEAR, alike[first] == alike[second])
    return Copies(merged(exact, near_groups), merged(exact, alike), int(is_scene.sum()))


def _usual_distances(sketches: Tensor, strata: Tensor) -> Tensor:
    """Each sample's median distance to others of its class."""
    usual = torch.full((len(sketches),), torch.inf)
    order = torch.randperm(len(strata), generator=torch.Generator().manual_seed(0))
    classes, by_class = strata[order].sort(stable=True)
    for own in order[by_class].split(classes.unique_consecutive(return_counts=True)[1].tolist()):
        if len(own) > 1:
            centered = sketches[own] - sketches[own[0]]
            distances = torch.cdist(centered, centered[:_REFERENCES]).numpy()
            middle = distances.shape[1] // 2
            usual[own] = torch.from_numpy(np.partition(distances, middle)[:, middle])
    return usual


def _close_pairs(sketches: Tensor, usual: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs within `_ALIKE`, and their distances as shares of the usual one.

    The samples are halved along random directions until few are left, and those are all compared.
    A cut seldom parts a close pair, and several such trees make up for when it does.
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
            points -= points[:, :1].clone()  # or rounding would hide small distances
            lengths = points.square().sum(2, keepdim=True)
            squares = torch.baddbmm(lengths, points, points.mT, alpha=-2).add_(lengths.mT).numpy()
            close = np.flatnonzero(squares < (_ALIKE * usual[leaves, None]).square().numpy())
            leaf, row, column = np.unravel_index(close, squares.shape)
            pairs = leaves.numpy()[leaf, row], leaves.numpy()[leaf, column], squares.ravel()[close]
            found.append([each[row < column] for each in pairs])
    first, second, squared = map(np.concatenate, zip(*found, strict=True))
    scale = np.minimum(usual.numpy()[first], usual.numpy()[second])
    return first, second, np.sqrt(squared.clip(0) + 1e-12) / scale.clip(1e-12)
