"""Assigning samples to splits, so that no score is computed on samples that the model trained on.

In this module, `stored` is always the `data` entry of a checkpoint.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.collection import SampleCollection
from stn.data.preprocessing import to_unit
from stn.data.spec import DataSpec
from stn.data.splits.cut import (
    LEFT_OUT,
    NO_SPLIT,
    SPLIT_NAMES_BY_ID,
    lowest_in_group,
    make_splits,
    unseen,
)
from stn.data.splits.duplicates import Duplicates, find_duplicates
from stn.data.splits.folds import in_folds
from stn.data.splits.groups import merged, named_groups
from stn.data.splits.record import Record, as_indices, split_numbers

log = logging.getLogger(__name__)

Splits = dict[str, Tensor]
Stored = Mapping[str, Any]

SPLIT_KEYS = (
    *("val_size", "test_size", "min_test_per_class", "split_seed", "limit"),
    *("group", "group_column", "copies"),
)
# The search for near duplicates can match images that later prove to be different. If that happens
# to more than this fraction of the samples, later commands look only for exact duplicates.
_MAX_FALSE_MATCH_FRACTION = 0.05


class Splitter:
    """Chooses the train, val and test splits for a new run, a resumed run or an evaluation.

    `strata` holds each sample's class, for stratified splitting. `fingerprint` is a hash of the
    dataset from `SampleCollection.fingerprint`, which shows whether the data has changed.
    """

    def __init__(
        self, collection: SampleCollection, strata: Tensor, fingerprint: str, spec: DataSpec
    ) -> None:
        self._collection, self._strata, self._spec = collection, strata, spec
        self.fingerprint = fingerprint
        self._found_duplicates: dict[bool, Duplicates] = {}

    def for_training(self, init: Stored | None) -> tuple[Splits, Stored]:
        """Return the splits for a new run, and the `data` entry to store in its checkpoints.

        `init` is the `data` entry of the checkpoint that training starts from, if there is one.
        """
        earlier = None if init is None else self._earlier_split_ids(init)
        splits = self._make_splits(self._spec, earlier, needs_groups=True)
        record = self.record_of(split_numbers(splits, len(self._strata)))
        # The checkpoint's record lists the samples that the model has seen. So keep the earlier
        # run's samples in the record, even if they are no longer in the data.
        if record and init and "record" in init:
            before = Record.parse(init["record"])
            record = record.then(before.rows(~torch.isin(before.digests, record.digests)))
        settings, duplicates = (
            {key: getattr(self._spec, key) for key in SPLIT_KEYS},
            self._duplicates(self._spec),
        )
        if duplicates and duplicates.in_fixed_scenes > _MAX_FALSE_MATCH_FRACTION * len(
            self._strata
        ):
            # The search for near duplicates wrongly matched many images, and only a check of their
            # pixels or labels showed that they differ. Later commands cannot repeat that check,
            # because a checkpoint stores no pixels. So store a setting that makes those commands
            # look only for exact duplicates.
            settings["copies"] = "exact"
        return splits, self._entry(record, settings)

    def for_resuming(self, stored: Stored) -> tuple[Splits, Stored]:
        """Return the splits of an interrupted run, and the `data` entry for its checkpoints.

        `stored` is the `data` entry of the run's last checkpoint. The data must be unchanged.
        """
        if not self._is_unchanged(stored):
            raise InputError(
                f"the samples in {self._collection.source} have changed since the run began, so "
                "its splits would change too; restore the samples or start a new run"
            )
        if "record" in stored:
            record = Record.parse(stored["record"])
            return as_indices(record.splits[: len(self._strata)].numpy()), self._entry(
                record, stored["cut"]
            )
        splits = self.split_again(stored)
        return splits, self._entry(
            self.record_of(split_numbers(splits, len(self._strata))), stored["cut"]
        )

    def for_scoring(self, stored: Stored, asked: str | None, same_root: bool) -> tuple[str, Splits]:
        """Return the name of the split to evaluate, and the sample indices of the splits.

        `stored` is the `data` entry of the checkpoint, and `asked` is the split that the user
        requested. If `asked` is None, the split is normally "test". If most samples of the training
        run are still present, they keep the splits that they had in that run. If the data is mostly
        new and has no test split of its own, the result is the split "all", which holds every
        sample.
        """
        given, everything = self._collection.splits, torch.arange(len(self._strata))
        if stored["cut"].get("test_size") == "val" and given.keys() == {"train", "val"}:
            given = {"train": given["train"], "test": given["val"]}
        split_ids, split = self._earlier_split_ids(stored), asked or "test"
        if split == "all":
            if count := int((split_ids == 0).sum()):
                log.warning(
                    "The run trained on %s of these samples, so the scores are too optimistic",
                    f"{count:,}",
                )
            return split, {split: everything}
        # If the user gave separate data for this split, as with `data.test_root`, evaluate that
        # data. Do not use the split of the same name that the training run made.
        is_elsewhere = getattr(self._spec, f"{split}_root", None) and not self._is_unchanged(stored)
        if not is_elsewhere and 2 * (split_ids < NO_SPLIT).sum() > stored.get("samples", 0):
            splits, declared = as_indices(split_ids), given.get(split, everything[:0])
            if not self._is_unchanged(stored):
                log.warning(
                    "The data has changed since training, so the %s split is taken from the "
                    "checkpoint's record of the samples",
                    split,
                )
                new = declared[split_ids[declared.numpy()] == NO_SPLIT]
                splits[split] = torch.cat([splits[split], new]).sort().values
            if split != "train":
                seen = (split_ids == 0) | (split_ids == SPLIT_NAMES_BY_ID.index(LEFT_OUT))
                splits[LEFT_OUT] = declared[seen[declared.numpy()]]
            if not len(splits[split]):
                raise InputError(
                    f"there are no {split} samples to evaluate: the run's {split} samples are "
                    "missing from this data, or are duplicates of training samples; set "
                    f"data.{split}_root to the path of other data, or set split=all"
                )
            return split, splits
        if same_root and split not in given and not stored.get("samples", 0):
            raise InputError(
                "the data has changed since training, and this checkpoint has no record of its "
                "training samples; set data.root to the path of new samples, or evaluate all "
                "samples with split=all"
            )
        if split in given:
            indices = given[split]
        elif asked:
            indices = self._make_splits(self._spec)[split]
        else:
            split, indices = "all", everything
        kept, left_out = unseen(split, indices, (split_ids == 0) & (split != "train"))
        return split, {split: kept, LEFT_OUT: left_out}

    def _groups(self, spec: DataSpec, needed: bool = False) -> np.ndarray | None:
        parts = [part.samples for part in self._collection.parts]
        return named_groups(parts, spec.group, needed) if spec.group or spec.group_column else None

    def _make_splits(
        self, spec: DataSpec, earlier: np.ndarray | None = None, needs_groups: bool = False
    ) -> Splits:
        groups = self._groups(spec, needs_groups)
        return make_splits(
            self._collection, self._strata, spec, groups, self._duplicates(spec), earlier
        )

    def _duplicates(self, spec: DataSpec) -> Duplicates | None:
        digests, sketches = self._collection.digests, self._collection.sketches
        if digests is None or sketches is None or spec.copies == "none":
            return None
        if (near := spec.copies != "exact") not in self._found_duplicates:
            self._found_duplicates[near] = find_duplicates(
                digests, sketches, self._strata, near, self._read
            )
        return self._found_duplicates[near]

    def _read(self, indices: np.ndarray) -> Tensor:
        return to_unit(self._collection.read(indices)[0])

    def folds(self, indices: Tensor, count: int) -> Tensor:
        """Return the cross-validation fold, from 0 to `count` - 1, of each sample in `indices`.

        Duplicates, and samples of the same group, get the same fold.
        """
        duplicates, named = self._duplicates(self._spec), self._groups(self._spec)
        groups = np.arange(len(self._strata)) if duplicates is None else duplicates.alike
        groups = groups if named is None else merged(named, groups)
        names = [self._collection.name(index) for index in indices.tolist()]
        return in_folds(names, self._strata[indices], groups[indices.numpy()], count)

    def split_again(self, stored: Stored) -> Splits:
        """Split the current samples with the split settings of an earlier run."""
        return self._make_splits(self._spec.model_copy(update=stored["cut"]))

    def record_of(self, split_ids: np.ndarray) -> Record | None:
        """Return a table of each sample's split and hashes, for a checkpoint to store.

        Return None if the samples were not hashed.
        """
        return Record.of(self._collection, self._strata, split_ids)

    def _entry(self, record: Record | None, settings: Mapping[str, Any]) -> Stored:
        entry = {"fingerprint": self.fingerprint, "cut": dict(settings), "samples": 0}
        if record is None:
            return entry
        used = int((record.splits[: len(self._strata)] < NO_SPLIT).sum())
        return entry | {"record": record._asdict(), "samples": used}

    def _is_unchanged(self, stored: Stored) -> bool:
        if stored.get("fingerprint") != self.fingerprint:
            return False
        if "record" in stored:
            had = Record.parse(stored["record"]).digests[: len(self._strata)]
            return np.array_equal(had, self._collection.digests)  # type: ignore[arg-type]
        return True

    def _earlier_split_ids(self, stored: Stored) -> np.ndarray:
        """Return the split that each of the current samples had in an earlier training run.

        `stored` is the `data` entry of that run's checkpoint.

        A split is given as an index into `SPLIT_NAMES_BY_ID`. If a sample was added after that run
        and duplicates an older sample, it gets the older sample's split. An added sample that is
        not related to any older one gets `NO_SPLIT`.
        """
        count, unchanged = len(self._strata), self._is_unchanged(stored)
        split_ids, record = np.full(count, NO_SPLIT), stored.get("record")
        if record and unchanged:
            return Record.parse(record).splits[:count].numpy().astype(np.int64)
        # If the checkpoint does not list its samples and the data is unchanged, split the data
        # again. The same sample names and labels always give the same splits.
        if not record and unchanged:
            split_ids = split_numbers(self.split_again(stored), count)
        if (rows := self.record_of(split_ids)) is None:
            return split_ids
        if record:
            before = Record.parse(record)
            rows = before.then(
                rows._replace(splits=torch.from_numpy(before.splits_of(rows)).byte())
            )
        if self._spec.copies == "none":
            return rows.splits[-count:].numpy().astype(np.int64)
        near = "exact" not in (self._spec.copies, stored["cut"].get("copies"))
        split_ids = rows.spread_to_duplicates(near)[-count:].astype(np.int64)
        groups = self._groups(self._spec)
        return split_ids if groups is None else lowest_in_group(split_ids, merged(groups, groups))
