"""Which samples make each batch, as a pure function of seed, position and rank.

Nothing here keeps state, so a resumed run sees exactly the batches that an unbroken one would.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError


class Plan(NamedTuple):
    indices: Tensor  # (samples, sources): the images that each sample is made from
    seed: int  # for the batch's random distortions


def derive_seed(*parts: object) -> int:
    """A 32-bit seed, since torch's CPU generator and numpy's RandomState use no more."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def _shuffled(indices: Tensor, *seed_parts: object) -> Tensor:
    return indices[np.random.RandomState(derive_seed(*seed_parts)).permutation(len(indices))]


def _order(indices: Tensor, sources: int, distinct: bool, *seed_parts: object) -> Tensor:
    """(samples, sources). With `distinct`, no image comes twice in a row of it."""
    if not distinct:
        return torch.stack([_shuffled(indices, *seed_parts, k) for k in range(sources)], 1)
    if len(indices) < sources:
        raise InputError(
            "each split needs two scans; add more, or raise its size, as in val_size=2"
        )
    return torch.stack([_shuffled(indices, *seed_parts).roll(k) for k in range(sources)], 1)


def balanced(indices: Tensor, strata: Tensor, power: float, seed: int, epoch: int) -> Tensor:
    """As many samples, each class with a share that goes by its size to this power.

    A class's samples are all taken before any is taken again.
    """
    order = _shuffled(indices, "balance", seed, epoch)
    classes, by_class = strata[order].sort(stable=True)
    counts = classes.unique_consecutive(return_counts=True)[1]
    weights = counts.double() ** power
    ends = (weights.cumsum(0) / weights.sum() * len(indices)).round().long()
    quotas = ends.diff(prepend=ends.new_zeros(1)).tolist()
    members = order[by_class].split(counts.tolist())
    return torch.cat(
        [own[torch.arange(n) % len(own)] for own, n in zip(members, quotas, strict=True)]
    )


def batches_per_epoch(samples: int, batch_size: int, world_size: int) -> int:
    """A last batch that would leave a process under two samples joins the one before it.

    Batch normalization cannot train on one sample, and every process must take every step.
    """
    full, rest = divmod(samples, batch_size * world_size)
    return max(1, full + (rest >= min(2, batch_size) * world_size))


def training_plans(
    indices: Tensor,
    *,
    batch_size: int,
    sources: int,
    seed: int,
    epoch: int,
    distinct: bool = False,
    rank: int = 0,
    world_size: int = 1,
) -> list[Plan]:
    """One process's batches for an epoch. All processes together see each sample once."""
    order = _order(indices, sources, distinct, "order", seed, epoch)
    count = batches_per_epoch(len(indices), batch_size, world_size)
    shard = order[rank::world_size].contiguous()
    batches = shard.tensor_split([batch_size * i for i in range(1, count)])
    return [
        Plan(batch, derive_seed("batch", seed, epoch, i, rank)) for i, batch in enumerate(batches)
    ]


def evaluation_plans(
    indices: Tensor,
    *,
    split: str,
    block: int,
    sources: int,
    distinct: bool = False,
    rank: int = 0,
    world_size: int = 1,
) -> list[Plan]:
    """One process's share of fixed blocks, which don't depend on the seed or the processes.

    No sample is repeated to fill a share; a process that runs out gets an empty block instead.
    """
    # Shuffled because distortions borrow from the block, and folders are sorted by class.
    order = _order(indices, sources, distinct, split)
    rounds = math.ceil(len(indices) / (block * world_size))
    return [
        Plan(order[i * block : (i + 1) * block], derive_seed(split, "block", i))
        for i in range(rank, rounds * world_size, world_size)
    ]
