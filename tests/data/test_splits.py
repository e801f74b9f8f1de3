"""Stratified splits, over seeded random class sizes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stn import InputError
from stn.data.spec import DataSpec
from stn.data.splits.cut import make_splits


def split(counts, seed=0, val_size=0.2, test_size=0.1, limit=None):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    spec = DataSpec(val_size=val_size, test_size=test_size, split_seed=seed, limit=limit)
    return labels, make_splits(SimpleNamespace(splits={}), labels, spec)


@pytest.mark.parametrize("seed", range(20))
def test_splits_are_disjoint_complete_and_stratified(seed):
    counts = np.random.RandomState(seed).randint(1, 80, 6)
    labels, splits = split(counts, seed)
    assert torch.cat(list(splits.values())).sort().values.tolist() == list(range(counts.sum()))
    assert labels[splits["train"]].bincount(minlength=6).min() >= 1
    for name, fraction in (("val", 0.2), ("test", 0.1)):
        rare = ((counts >= 3) & (counts < 10)).sum() if name == "test" else 0  # each gets a sample
        assert 0 <= len(splits[name]) - round(fraction * counts.sum()) <= rare
        per_class = labels[splits[name]].bincount(minlength=6).numpy()
        assert np.abs(per_class - fraction * counts).max() < 1.5


@pytest.mark.parametrize("seed", range(10))
def test_each_class_of_three_or_more_is_tested(seed):
    counts = np.array([200, 4, 3, 2, 1, *np.random.RandomState(seed).randint(1, 9, 5)])
    labels, splits = split(counts, seed)
    assert (labels[splits["test"]].bincount(minlength=10)[counts >= 3] > 0).all()
    assert (labels[splits["train"]].bincount(minlength=10) > 0).all()


def test_splits_follow_their_seed():
    first, again, other = (split([50, 50], seed)[1]["val"].tolist() for seed in (0, 0, 1))
    assert first == again != other


def test_a_limit_keeps_every_class():
    labels, splits = split([200, 3, 3], limit=10)
    assert len(splits["train"]) == 10 and len(labels[splits["train"]].unique()) == 3


def test_too_few_samples_to_split():
    with pytest.raises(InputError, match="if each class keeps one"):
        split([2, 1])
