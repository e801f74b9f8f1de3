"""Duplicates are grouped, and samples that only look alike are not."""

import numpy as np
import pytest
import torch

from stn.data.readers.array import Arrays
from stn.data.splits.duplicates import find_duplicates, sketches_of
from stn.data.splits.groups import linked
from tests.images import labels_of, opened


def duplicates_among(images, strata=None):
    arrays = Arrays(np.asarray(images, np.float32))
    digests = np.frombuffer(b"".join(arrays.digests()), "<i8")
    strata = torch.zeros(len(images)) if strata is None else strata
    return find_duplicates(
        digests, sketches_of(torch.from_numpy(arrays.thumbnails())), strata, True
    )


@pytest.mark.parametrize("shape", [(3, 20, 24), (1, 8, 10, 12)])
@pytest.mark.parametrize(("clips", "frames"), [(12, 8), (500, 2), (6, 300)])
def test_frames_are_grouped_even_on_a_shared_background(shape, clips, frames):
    random = np.random.RandomState(0)
    clip = random.permutation(clips * frames) % clips
    scenes = 8 * random.rand(*shape) + random.rand(clips, *shape)
    found = duplicates_among(scenes[clip] + 0.05 * random.rand(len(clip), *shape))
    firsts = np.unique(clip, return_index=True)[1]
    assert np.array_equal(found.near, firsts[clip]) and np.array_equal(found.alike, firsts[clip])


def test_digits_are_not_duplicates_of_each_other():
    digits = opened(name="mnist_sample")
    found = duplicates_among(digits.images.numpy(), labels_of(digits)[0])
    assert len(np.unique(found.near)) > 0.998 * len(digits)
    assert np.bincount(found.alike).max() <= 64


def test_a_pattern_at_every_angle_is_not_one_group():
    y, x = np.mgrid[-1:1:24j, -1:1:24j]
    angles = np.random.RandomState(0).uniform(0, np.pi, (400, 1, 1, 1))
    bars = np.exp(-((x * np.sin(angles) - y * np.cos(angles)) ** 2) * 20)
    assert np.bincount(duplicates_among(bars).alike).max() <= 20


@pytest.mark.parametrize("seed", range(10))
def test_chains_of_pairs_are_followed(seed):
    from scipy.sparse import coo_array, csgraph

    first, second = np.random.RandomState(seed).randint(0, 200, (2, 130))
    graph = coo_array((np.ones(130), (first, second)), shape=(200, 200))
    parts = csgraph.connected_components(graph, directed=False)[1]
    assert np.array_equal(linked(200, first, second), np.unique(parts, return_index=True)[1][parts])
