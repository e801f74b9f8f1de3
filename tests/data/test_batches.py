"""Splits and batch plans, over seeded random sizes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stn import InputError
from stn.data.batches import evaluation_plans, training_plans
from stn.data.loading import BatchLoader
from stn.data.spec import DataSpec
from stn.data.splits.cut import make_splits
from tests.images import clean_folder, opened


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
    for name, share in (("val", 0.2), ("test", 0.1)):
        rare = ((counts >= 3) & (counts < 10)).sum() if name == "test" else 0  # each gets a sample
        assert 0 <= len(splits[name]) - round(share * counts.sum()) <= rare
        per_class = labels[splits[name]].bincount(minlength=6).numpy()
        assert np.abs(per_class - share * counts).max() < 1.5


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


@pytest.mark.parametrize("seed", range(30))
def test_processes_share_an_epoch_in_equally_many_batches(seed):
    random = np.random.RandomState(seed)
    world, size, count = (int(random.randint(*bounds)) for bounds in ((1, 5), (2, 9), (8, 70)))
    options = {"batch_size": size, "sources": 2, "seed": seed, "epoch": 1, "world_size": world}
    shares = [training_plans(torch.arange(count), rank=rank, **options) for rank in range(world)]
    plans = [plan for share in shares for plan in share]
    assert len({len(share) for share in shares}) == 1
    assert all(2 <= len(plan.indices) <= size + 2 for plan in plans)
    assert len({plan.seed for plan in plans}) == len(plans)
    for column in torch.cat([plan.indices for plan in plans]).T:
        assert column.sort().values.tolist() == list(range(count))


def test_each_epoch_and_seed_has_its_own_order():
    orders = {
        tuple(plan.indices.flatten().tolist())
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
        for plan in training_plans(
            torch.arange(20), batch_size=20, sources=1, seed=seed, epoch=epoch
        )
    }
    assert len(orders) == 3


@pytest.mark.parametrize("world", [2, 3, 7])
def test_evaluation_blocks_are_the_same_for_any_number_of_processes(world):
    def blocks(world):
        options = {"split": "test", "block": 4, "sources": 1, "world_size": world}
        shares = [evaluation_plans(torch.arange(17), rank=r, **options) for r in range(world)]
        assert len({len(share) for share in shares}) == 1
        return sorted((p.seed, p.indices.tolist()) for s in shares for p in s if len(p.indices))

    assert blocks(world) == blocks(1)
    assert sorted(row[0] for _, block in blocks(1) for row in block) == list(range(17))


def test_a_file_lost_while_streaming_is_named_in_one_line(tmp_path):
    collection = opened(clean_folder(tmp_path, 2), cache_mb=0)
    (tmp_path / "stripe/00001.png").unlink()
    plans = evaluation_plans(torch.arange(6), split="test", block=2, sources=1)
    with pytest.raises(InputError, match=r"^\S+00001\.png: no such file$"):
        list(BatchLoader(collection, torch.zeros(6), None, workers=1).batches(plans))
