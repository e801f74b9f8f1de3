"""Batch plans over seeded random sizes, class balancing, and loading batches."""

import numpy as np
import pytest
import torch

from stn import InputError
from stn.data.batches import balanced, evaluation_plans, training_plans
from stn.data.loading import BatchLoader
from tests.images import clean_folder, opened


@pytest.mark.parametrize("seed", range(30))
def test_processes_share_an_epoch_in_equally_many_batches(seed):
    random = np.random.RandomState(seed)
    world, size, count = (int(random.randint(*bounds)) for bounds in ((1, 5), (2, 9), (8, 70)))
    options = {"batch_size": size, "sources": 2, "seed": seed, "epoch": 1, "world_size": world}
    shards = [training_plans(torch.arange(count), rank=rank, **options) for rank in range(world)]
    plans = [plan for shard in shards for plan in shard]
    assert len({len(shard) for shard in shards}) == 1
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
        shards = [evaluation_plans(torch.arange(17), rank=r, **options) for r in range(world)]
        assert len({len(shard) for shard in shards}) == 1
        return sorted((p.seed, p.indices.tolist()) for s in shards for p in s if len(p.indices))

    assert blocks(world) == blocks(1)
    assert sorted(row[0] for _, block in blocks(1) for row in block) == list(range(17))


def test_a_file_lost_while_streaming_is_named_in_one_line(tmp_path):
    collection = opened(clean_folder(tmp_path, 2), cache_mb=0)
    (tmp_path / "stripe/00001.png").unlink()
    plans = evaluation_plans(torch.arange(6), split="test", block=2, sources=1)
    with pytest.raises(InputError, match=r"^\S+00001\.png: no such file$"):
        list(BatchLoader(collection, torch.zeros(6), None, workers=1).batches(plans))


@pytest.mark.parametrize("power", [0.0, 0.5])
def test_balance_draws_classes_by_a_power_of_their_size(power):
    classes = torch.tensor([0] * 108 + [1] * 17 + [2])
    drawn = balanced(torch.arange(126), classes, power, seed=0, epoch=0)
    weights = np.bincount(classes) ** power
    assert np.abs(np.bincount(classes[drawn]) - 126 * weights / weights.sum()).max() < 1
    repeats = drawn.bincount(minlength=126)
    assert all(repeats[classes == c].max() - repeats[classes == c].min() <= 1 for c in range(3))
    assert not torch.equal(drawn, balanced(torch.arange(126), classes, power, seed=0, epoch=1))
