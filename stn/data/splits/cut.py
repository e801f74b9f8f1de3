"""Seeded, stratified splits that keep groups and copies together."""

import logging

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn.data.collection import Collection
from stn.data.samples import SPLITS
from stn.data.spec import DataSpec
from stn.data.splits.copies import Copies
from stn.data.splits.groups import choose_groups, merged

log = logging.getLogger(__name__)

LEFT_OUT = "left out"  # of a split that came with the data
# Where a number stands for a sample's split, it is the place of that in this list.
PLACES = (*SPLITS, None, LEFT_OUT)
NO_SPLIT = PLACES.index(None)


def make_splits(
    collection: Collection,
    strata: Tensor,
    cut: DataSpec,
    groups: np.ndarray | None = None,
    copies: Copies | None = None,
    earlier: np.ndarray | None = None,
) -> dict[str, Tensor]:
    """Indices for train, val and test. Missing splits are cut from the training samples.

    Each stratum, such as a class, is cut in proportion, as far as whole groups allow. Samples
    of a split that came with the data are `LEFT_OUT` if training has seen them.

    Args:
        groups: those that the user named.
        earlier: the split that each sample had for the model that training starts from.
    """
    given = collection.splits or {"train": torch.arange(len(strata))}
    if cut.test_size == "val":
        if given.keys() != {"train", "val"}:
            raise InputError("data.test_size=val is for data with the splits train and val alone")
        given = {"train": given["train"], "test": given["val"]}
    if "train" not in given:
        raise InputError(f"{collection.source} has no train split, only {', '.join(given)}")
    own = np.arange(len(strata))
    near, together, _ = copies or Copies(own, own)
    if groups is not None:
        if len(given) < len(SPLITS) and len(
            loose := given["train"][groups[given["train"].numpy()] < 0]
        ):
            names = list_briefly([collection.name(index) for index in loose[:4]], 3)
            raise InputError(f"data.group doesn't match {len(loose):,} of the paths: {names}")
        near, together = merged(groups, near), merged(groups, together)
    fixed = np.full(len(own), NO_SPLIT)
    if earlier is not None:
        fixed = lowest_in_group(earlier, together)
    # Unlike newer generators, RandomState promises the same numbers in every version.
    random, splits = np.random.RandomState(cut.split_seed), dict(given)
    for split, size in (("test", cut.test_size), ("val", cut.val_size)):
        if split in given or isinstance(size, str):
            continue
        pool = splits["train"].numpy()
        count = max(1, round(size * len(given["train"]))) if size < 1 else int(size)
        if count > (spare := len(pool) - len(strata[pool].unique())):
            raise InputError(
                f"data.{split}_size={size} takes {count} of the {len(pool)} training samples, but "
                f"only {spare} are spare if each class keeps one; lower it or add samples"
            )
        taken, free = fixed[pool] == SPLITS.index(split), fixed[pool] == NO_SPLIT
        if free.any() and (count := count - taken.sum()) > 0:
            choose = _choose_copies if groups is None else choose_groups
            taken[free] = choose(together[pool[free]], strata.numpy()[pool[free]], count, random)
        if split == "test":
            _add_rare_classes(taken, free, together[pool], strata.numpy()[pool], cut)
        if not taken.any():
            raise InputError(
                f"no group can go to the {split} split without taking a class's last training "
                "samples, or samples that the model has seen; choose smaller groups with "
                "data.group or data.group_column (null for none), set data.copies=none, add "
                f"samples, or set data.{split}_root"
            )
        splits[split], splits["train"] = (
            torch.from_numpy(pool[taken]),
            torch.from_numpy(pool[~taken]),
        )
    left_out = [torch.arange(0)]
    if cut.copies != "none":
        seen = np.isin(near, near[splits["train"].numpy()])
        if earlier is not None:
            seen |= earlier == 0
        for split in sorted(given.keys() - {"train"}):
            splits[split], dropped = unseen(split, splits[split], seen)
            left_out.append(dropped)
    if cut.limit is not None:
        for split, indices in splits.items():
            order = _interleaved(strata[indices].numpy(), random)
            splits[split] = indices[order[-cut.limit :]].sort().values
    return splits | {LEFT_OUT: torch.cat(left_out)}


def _add_rare_classes(
    taken: np.ndarray, free: np.ndarray, groups: np.ndarray, strata: np.ndarray, cut: DataSpec
) -> None:
    """Add groups to the test split `taken` until each class has `min_test_per_class` samples there.

    A cut in proportion gives a rare class none, and then the scores say nothing about that class.
    A class gives up no more than a third of its samples this way, unless its groups are larger.
    """
    classes = np.unique(strata, return_inverse=True)[1]
    totals = np.bincount(classes)
    tested = np.bincount(classes[taken], minlength=len(totals))
    wanted = np.minimum(cut.min_test_per_class, totals // 3)
    group_sizes = np.bincount(groups)[groups]
    order = np.random.RandomState(cut.split_seed).permutation(len(groups))
    order = order[np.argsort(group_sizes[order], kind="stable")]  # small groups distort the least
    for index in order[(free & (tested < wanted)[classes])[order]]:
        if taken[index] or tested[classes[index]] >= wanted[classes[index]]:
            continue
        members = np.flatnonzero(groups == groups[index]) if group_sizes[index] > 1 else [index]
        with_group = tested + np.bincount(classes[members], minlength=len(totals))
        if (with_group < totals).all():  # each class keeps a training sample
            taken[members], tested = True, with_group


def lowest_in_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    lowest = values.copy()
    np.minimum.at(lowest, groups, values)
    return lowest[groups]


def unseen(split: str, indices: Tensor, seen: np.ndarray) -> tuple[Tensor, Tensor]:
    """Those of a split that may be scored, and the others."""
    is_seen = torch.from_numpy(seen[indices.numpy()])
    cause = "were trained on, or are copies of training samples, or share a group with some"
    if is_seen.all():
        raise InputError(
            f"all {len(indices):,} samples of the split '{split}' {cause}; give others, or to "
            "score them anyway, set data.copies=none in training, or split=all in stn eval"
        )
    if count := int(is_seen.sum()):
        log.warning(
            "%s samples of the split '%s' %s, so they are left out", f"{count:,}", split, cause
        )
    return indices[~is_seen], indices[is_seen]


def _choose_copies(
    groups: np.ndarray, strata: np.ndarray, count: int, random: np.random.RandomState
) -> np.ndarray:
    """As `choose_groups`, but fast where nearly every sample is a group of its own."""
    _, firsts, places, sizes = np.unique(groups, True, True, True)
    order = _interleaved(strata[firsts], random)
    # Each class keeps a group, and a group that is far too large for the split stays too.
    last = len(order) - len(np.unique(strata[firsts]))
    order = order[:last][sizes[order[:last]] <= max(2 * count, np.median(sizes))]
    return np.isin(places, order[sizes[order].cumsum() - sizes[order] < count])


def _interleaved(classes: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """An order in which every prefix holds the classes in proportion, and one of each is last."""
    shuffled = random.permutation(len(classes))
    by_class = np.argsort(classes[shuffled], kind="stable")
    _, starts, counts = np.unique(
        classes[shuffled][by_class], return_index=True, return_counts=True
    )
    rank = np.arange(len(classes)) - np.repeat(starts, counts)
    size = np.repeat(counts, counts)
    position = np.empty(len(classes))
    position[by_class] = np.where(rank == size - 1, 1.0, (rank + 0.5) / size)
    return shuffled[np.argsort(position, kind="stable")]
