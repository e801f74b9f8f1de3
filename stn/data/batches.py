"""Chooses the samples that go into each batch.

The batches depend only on the seed, the position in the training run and the process rank. No state
is kept, so a resumed run sees exactly the same batches as an uninterrupted run.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError


class BatchPlan(NamedTuple):
    """The image indices and the random seed of one batch."""

    # The indices of the images in the data set, with the shape (samples, images per sample). A
    # sample can be made from several images, such as a pair of images to register.
    indices: Tensor
    seed: int  # The seed for the batch's random distortions.


def derive_seed(*parts: object) -> int:
    """Hash `parts` into a seed.

    The seed has 32 bits, because torch's CPU generator and numpy's RandomState use no more.
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def _shuffled(indices: Tensor, *seed_parts: object) -> Tensor:
    return indices[np.random.RandomState(derive_seed(*seed_parts)).permutation(len(indices))]


def _order(indices: Tensor, sources: int, distinct: bool, *seed_parts: object) -> Tensor:
    """Return shuffled image indices of shape (samples, sources), with one row for each sample.

    `sources` is the number of images that are combined into one sample. With `distinct`, the images
    within each row are all different.
    """
    if not distinct:
        return torch.stack([_shuffled(indices, *seed_parts, k) for k in range(sources)], 1)
    if len(indices) < sources:
        raise InputError(
            "each split needs at least two scans to form a pair; add more scans, or make the "
            "split larger, for example with data.val_size=2"
        )
    return torch.stack([_shuffled(indices, *seed_parts).roll(k) for k in range(sources)], 1)


def balanced(indices: Tensor, strata: Tensor, power: float, seed: int, epoch: int) -> Tensor:
    """Resample `indices` to balance the classes, keeping the total number of samples.

    `strata` holds each sample's class. The number of samples drawn from a class is proportional to
    `class_size ** power`. All samples of a class are drawn once before any is repeated.
    """
    order = _shuffled(indices, "balance", seed, epoch)
    classes, by_class = strata[order].sort(stable=True)
    counts = classes.unique_consecutive(return_counts=True)[1]
    weights = counts.double() ** power
    ends = (weights.cumsum(0) / weights.sum() * len(indices)).round().long()
    quotas = ends.diff(prepend=ends.new_zeros(1)).tolist()
    members = order[by_class].split(counts.tolist())
    return torch.cat(
        [
            class_indices[torch.arange(n) % len(class_indices)]
            for class_indices, n in zip(members, quotas, strict=True)
        ]
    )


def batches_per_epoch(samples: int, batch_size: int, world_size: int) -> int:
    """Return the number of training batches that each process runs in an epoch.

    If the last batch would give any process fewer than two samples, it is merged into the previous
    batch. This is because batch normalization cannot train on one sample, and all processes must
    run the same number of batches.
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
) -> list[BatchPlan]:
    """Return the image indices and the seed of each batch that this process trains on in an epoch.

    Each sample goes to exactly one of the `world_size` processes.
    """
    order = _order(indices, sources, distinct, "order", seed, epoch)
    count = batches_per_epoch(len(indices), batch_size, world_size)
    shard = order[rank::world_size].contiguous()
    batches = shard.tensor_split([batch_size * i for i in range(1, count)])
    return [
        BatchPlan(batch, derive_seed("batch", seed, epoch, i, rank))
        for i, batch in enumerate(batches)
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
) -> list[BatchPlan]:
    """Return the image indices and the seed of each batch that this process evaluates.

    A batch has at most `block` samples.

    The batches do not depend on the run's seed or on the number of processes. Every process gets
    the same number of batches. A process that runs out of samples gets an empty batch, so no sample
    is repeated.
    """
    # Shuffle, because some distortions combine several images of one batch. Data from folders is
    # sorted by class, so a batch would otherwise hold only one class.
    order = _order(indices, sources, distinct, split)
    rounds = math.ceil(len(indices) / (block * world_size))
    return [
        BatchPlan(order[i * block : (i + 1) * block], derive_seed(split, "block", i))
        for i in range(rank, rounds * world_size, world_size)
    ]
