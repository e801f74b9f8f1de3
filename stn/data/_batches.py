"""Which samples make each batch, as a pure function of seed, position and rank.

Nothing here keeps state, so a resumed run sees exactly the batches that an unbroken one would.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from stn.data._collection import Collection
from stn.data._errors import InputError


class Plan(NamedTuple):
    indices: Tensor  # (samples, sources): the images that each sample is made from
    seed: int  # for the batch's random distortions


class Batch(NamedTuple):
    images: Tensor  # (samples * sources, C, *spatial)
    labels: Tensor
    indices: Tensor  # the first image of each sample
    seed: int


def derive_seed(*parts: object) -> int:
    """A 32-bit seed, since torch's CPU generator and numpy's RandomState use no more."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def _shuffled(indices: Tensor, *seed_parts: object) -> Tensor:
    return indices[np.random.RandomState(derive_seed(*seed_parts)).permutation(len(indices))]


def batches_per_epoch(samples: int, batch_size: int, world_size: int) -> int:
    """A last batch that would leave a process under two samples joins the one before it.

    Batch normalisation cannot train on one sample, and every process must take every step.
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
    rank: int = 0,
    world_size: int = 1,
) -> list[Plan]:
    """One process's batches for an epoch. All processes together see each sample once."""
    order = torch.stack([_shuffled(indices, "order", seed, epoch, k) for k in range(sources)], 1)
    count = batches_per_epoch(len(indices), batch_size, world_size)
    shard = order[rank::world_size].contiguous()
    batches = shard.tensor_split([batch_size * i for i in range(1, count)])
    return [
        Plan(batch, derive_seed("batch", seed, epoch, i, rank)) for i, batch in enumerate(batches)
    ]


def evaluation_plans(
    indices: Tensor, *, split: str, block: int, sources: int, rank: int = 0, world_size: int = 1
) -> list[Plan]:
    """One process's share of fixed blocks, which don't depend on the seed or the processes.

    No sample is repeated to fill a share; a process that runs out gets an empty block instead.
    """
    # Shuffled because distortions borrow from the block, and folders are sorted by class.
    order = torch.stack([_shuffled(indices, split, k) for k in range(sources)], 1)
    rounds = math.ceil(len(indices) / (block * world_size))
    return [
        Plan(order[i * block : (i + 1) * block], derive_seed(split, "block", i))
        for i in range(rank, rounds * world_size, world_size)
    ]


class _Reader(Dataset[Batch | InputError]):
    def __init__(self, collection: Collection, plans: Sequence[Plan]) -> None:
        self.collection, self.plans = collection, plans

    def __len__(self) -> int:
        return len(self.plans)

    def __getitem__(self, position: int) -> Batch | InputError:
        plan = self.plans[position]
        flat, stored = plan.indices.flatten(), self.collection.images
        try:
            if isinstance(stored, Tensor):
                # numpy copies whole samples with no threads to wake, in a fraction of torch's time.
                images = torch.from_numpy(stored.numpy().take(flat.numpy(), 0))
            else:
                images = stored[flat] if len(flat) else torch.empty(0)
        except InputError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback
        return Batch(images, self.collection.labels[flat], plan.indices[:, 0], plan.seed)


def _leave_process_group(_worker: int) -> None:
    # Ctrl-C and `timeout` signal the whole group; workers must outlive the step in progress.
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def read_batches(
    collection: Collection, plans: Sequence[Plan], workers: int = 0
) -> Iterator[Batch]:
    """Index the tensor of a set that is in memory, and stream any other through workers."""
    reader = _Reader(collection, plans)
    batches: Iterable[Batch | InputError] = map(reader.__getitem__, range(len(plans)))
    if workers and len(plans) > 1 and not isinstance(collection.images, Tensor):
        batches = DataLoader(
            reader, batch_size=None, num_workers=workers, worker_init_fn=_leave_process_group
        )
    for batch in batches:
        if isinstance(batch, InputError):
            raise batch
        yield batch
