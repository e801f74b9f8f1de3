"""Seeded, stratified splits that keep groups and duplicates together."""

import logging

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn.data.collection import SampleCollection
from stn.data.samples import SPLITS
from stn.data.spec import DataSpec
from stn.data.splits.duplicates import Duplicates
from stn.data.splits.groups import choose_groups, merged

log = logging.getLogger(__name__)

# The split name of samples that were removed from a predefined val or test split, because the model
# trains on them, on their duplicates or on other samples of their group.
LEFT_OUT = "left out"
# When a split is stored as a number, that number is an index into this tuple.
SPLIT_NAMES_BY_ID = (*SPLITS, None, LEFT_OUT)
NO_SPLIT = SPLIT_NAMES_BY_ID.index(None)


def make_splits(
    collection: SampleCollection,
    strata: Tensor,
    spec: DataSpec,
    groups: np.ndarray | None = None,
    duplicates: Duplicates | None = None,
    earlier: np.ndarray | None = None,
) -> dict[str, Tensor]:
    """Return the sample indices of the train, val and test splits, and of any removed samples.

    If the data has no val or test split, that split is taken from the training samples. Each
    stratum, such as a class, is split in proportion, as far as that is possible without dividing a
    group.

    A sample is removed from a predefined val or test split if the model trains on that sample, on a
    duplicate of it, or on another sample of its group. The removed samples are returned under the
    key `LEFT_OUT`.

    Args:
        collection: The samples, with any predefined splits.
        strata: Each sample's stratum.
        spec: The `data` section of the config.
        groups: Each sample's user-defined group, such as a patient, or -1 for no group.
        duplicates: The groups of duplicates.
        earlier: If training starts from a checkpoint, each sample's split in that checkpoint's run,
            as an index into `SPLIT_NAMES_BY_ID`.
    """
    given = collection.splits or {"train": torch.arange(len(strata))}
    if spec.test_size == "val":
        if given.keys() != {"train", "val"}:
            raise InputError(
                "data.test_size=val needs data that has a 'train' split, a 'val' split and no "
                "other; set data.test_size to a fraction or a count instead"
            )
        given = {"train": given["train"], "test": given["val"]}
    if "train" not in given:
        raise InputError(
            f"{collection.source} has no train split, only {', '.join(given)}; add training samples"
        )
    ungrouped = np.arange(len(strata))
    near, together, _ = duplicates or Duplicates(ungrouped, ungrouped)
    if groups is not None:
        if len(given) < len(SPLITS) and len(
            unmatched := given["train"][groups[given["train"].numpy()] < 0]
        ):
            names = list_briefly([collection.name(index) for index in unmatched[:4]], 3)
            raise InputError(
                f"data.group doesn't match {len(unmatched):,} of the paths: {names}; change the "
                "pattern so that it matches every training path"
            )
        near, together = merged(groups, near), merged(groups, together)
    fixed = np.full(len(ungrouped), NO_SPLIT)
    if earlier is not None:
        fixed = lowest_in_group(earlier, together)
    # Unlike numpy's newer generators, RandomState gives the same numbers in every version.
    random, splits = np.random.RandomState(spec.split_seed), dict(given)
    for split, size in (("test", spec.test_size), ("val", spec.val_size)):
        if split in given or isinstance(size, str):
            continue
        pool = splits["train"].numpy()
        count = max(1, round(size * len(given["train"]))) if size < 1 else int(size)
        if count > (spare := len(pool) - len(strata[pool].unique())):
            raise InputError(
                f"data.{split}_size={size} takes {count} of the {len(pool)} training samples, but "
                f"only {spare} are available if each class keeps one; lower data.{split}_size or "
                "add samples"
            )
        taken, free = fixed[pool] == SPLITS.index(split), fixed[pool] == NO_SPLIT
        if free.any() and (count := count - taken.sum()) > 0:
            choose = _choose_small_groups if groups is None else choose_groups
            taken[free] = choose(together[pool[free]], strata.numpy()[pool[free]], count, random)
        if split == "test":
            _add_rare_classes(taken, free, together[pool], strata.numpy()[pool], spec)
        if not taken.any():
            raise InputError(
                f"no group can go to the {split} split, because each group of samples holds either "
                "the last training samples of a class or samples that the model has seen; choose "
                "smaller groups with data.group or data.group_column (null turns grouping off), "
                f"set data.copies=none, add samples, or give separate {split} data with "
                f"data.{split}_root=PATH"
            )
        splits[split], splits["train"] = (
            torch.from_numpy(pool[taken]),
            torch.from_numpy(pool[~taken]),
        )
    left_out = [torch.arange(0)]
    if spec.copies != "none":
        seen = np.isin(near, near[splits["train"].numpy()])
        if earlier is not None:
            seen |= earlier == 0
        for split in sorted(given.keys() - {"train"}):
            splits[split], dropped = unseen(split, splits[split], seen)
            left_out.append(dropped)
    if spec.limit is not None:
        for split, indices in splits.items():
            order = _interleaved(strata[indices].numpy(), random)
            splits[split] = indices[order[-spec.limit :]].sort().values
    return splits | {LEFT_OUT: torch.cat(left_out)}


def _add_rare_classes(
    taken: np.ndarray, free: np.ndarray, groups: np.ndarray, strata: np.ndarray, spec: DataSpec
) -> None:
    """Move samples to the test split until each class has `min_test_per_class` test samples.

    A proportional split may give a rare class no test samples, and the scores then say nothing
    about that class. `taken` is the mask of the test samples, and is changed in place. Only samples
    in the mask `free` are moved, each with its whole group.

    For a small class, the required number of test samples is at most a third of the class's
    samples. A class can get more test samples than required, because groups are never divided.
    """
    classes = np.unique(strata, return_inverse=True)[1]
    totals = np.bincount(classes)
    tested = np.bincount(classes[taken], minlength=len(totals))
    wanted = np.minimum(spec.min_test_per_class, totals // 3)
    group_sizes = np.bincount(groups)[groups]
    order = np.random.RandomState(spec.split_seed).permutation(len(groups))
    # Try small groups first, because they change the class proportions the least.
    order = order[np.argsort(group_sizes[order], kind="stable")]
    for index in order[(free & (tested < wanted)[classes])[order]]:
        if taken[index] or tested[classes[index]] >= wanted[classes[index]]:
            continue
        members = np.flatnonzero(groups == groups[index]) if group_sizes[index] > 1 else [index]
        with_group = tested + np.bincount(classes[members], minlength=len(totals))
        if (with_group < totals).all():  # Each class must keep at least one training sample.
            taken[members], tested = True, with_group


def lowest_in_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return, for each sample, the minimum of `values` over the sample's group.

    `groups` gives the index of the first member of each sample's group.
    """
    lowest = values.copy()
    np.minimum.at(lowest, groups, values)
    return lowest[groups]


def unseen(split: str, indices: Tensor, seen: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return two tensors: the `indices` that the model has not trained on, and those that it has.

    Warn if any sample was seen, and raise an `InputError` if all were.
    """
    is_seen = torch.from_numpy(seen[indices.numpy()])
    cause = (
        "were trained on, are duplicates of training samples, or share a group with training "
        "samples"
    )
    if is_seen.all():
        raise InputError(
            f"all {len(indices):,} samples of the split '{split}' {cause}; use other samples; "
            "to evaluate these anyway, pass data.copies=none to `stn train`, or split=all to "
            "`stn eval`"
        )
    if count := int(is_seen.sum()):
        log.warning(
            "%s samples of the split '%s' %s, so they are left out", f"{count:,}", split, cause
        )
    return indices[~is_seen], indices[is_seen]


def _choose_small_groups(
    groups: np.ndarray, strata: np.ndarray, count: int, random: np.random.RandomState
) -> np.ndarray:
    """Randomly choose whole groups that hold about `count` samples, and return the samples' mask.

    The choice is stratified by class. This is a faster form of `choose_groups`, for data in which
    most groups have only one sample.
    """
    _, firsts, inverse, sizes = np.unique(groups, True, True, True)
    order = _interleaved(strata[firsts], random)
    # `order` ends with one group of each class. Leave those groups for training. Also skip groups
    # that have many more than `count` samples.
    last = len(order) - len(np.unique(strata[firsts]))
    order = order[:last][sizes[order[:last]] <= max(2 * count, np.median(sizes))]
    return np.isin(inverse, order[sizes[order].cumsum() - sizes[order] < count])


def _interleaved(classes: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Return a random order of the samples in which each class is spread out evenly.

    For any k, the first k samples then have about the same class proportions as the whole set.
    If there are n classes, the last n samples of the order are one from each class.
    """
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
