"""Which split each sample is in, so that no score is computed on what the model has seen.

`stored` is always the `data` entry of a checkpoint.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.collection import Collection
from stn.data.preprocessing import to_unit
from stn.data.spec import DataSpec
from stn.data.splits.copies import Copies, find_copies
from stn.data.splits.cut import LEFT_OUT, NO_SPLIT, PLACES, lowest_in_group, make_splits, unseen
from stn.data.splits.folds import in_folds
from stn.data.splits.groups import merged, named_groups
from stn.data.splits.record import Record, as_indices, split_numbers

log = logging.getLogger(__name__)

Splits = dict[str, Tensor]
Stored = Mapping[str, Any]

CUT_KEYS = (
    *("val_size", "test_size", "min_test_per_class", "split_seed", "limit"),
    *("group", "group_column", "copies"),
)
# If sketches mistake a larger fraction of the samples for duplicates, they don't suit the data.
_MOST_MISTAKEN = 0.05


class Splitter:
    """`fingerprint` is the collection's, with the targets that gave these `strata`."""

    def __init__(
        self, collection: Collection, strata: Tensor, fingerprint: str, spec: DataSpec
    ) -> None:
        self._collection, self._strata, self._spec = collection, strata, spec
        self.fingerprint = fingerprint
        self._found_copies: dict[bool, Copies] = {}

    def for_training(self, init: Stored | None) -> tuple[Splits, Stored]:
        """Also what checkpoints keep of them. `init` is of the model that training starts from."""
        earlier = None if init is None else self._earlier_places(init)
        splits = self._cut(self._spec, earlier, needs_groups=True)
        record = self.record_of(split_numbers(splits, len(self._strata)))
        if record and init and "record" in init:  # the model has seen those that are gone too
            before = Record.parse(init["record"])
            record = record.then(before.rows(~torch.isin(before.digests, record.digests)))
        cut, copies = {key: getattr(self._spec, key) for key in CUT_KEYS}, self._copies(self._spec)
        if copies and copies.in_fixed_scenes > _MOST_MISTAKEN * len(self._strata):
            cut["copies"] = "exact"  # later commands have only the sketches of these samples
        return splits, self._entry(record, cut)

    def for_resuming(self, stored: Stored) -> tuple[Splits, Stored]:
        if not self._is_unchanged(stored):
            raise InputError(
                f"the samples in {self._collection.source} have changed since the run began, "
                "so its splits would too; restore them or start a new run"
            )
        if "record" in stored:
            record = Record.parse(stored["record"])
            return as_indices(record.splits[: len(self._strata)].numpy()), self._entry(
                record, stored["cut"]
            )
        splits = self.cut_again(stored)
        return splits, self._entry(
            self.record_of(split_numbers(splits, len(self._strata))), stored["cut"]
        )

    def for_scoring(self, stored: Stored, asked: str | None, same_root: bool) -> tuple[str, Splits]:
        """The split to score, which by default is "test", or "all" of new data that has none."""
        given, everything = self._collection.splits, torch.arange(len(self._strata))
        if stored["cut"].get("test_size") == "val" and given.keys() == {"train", "val"}:
            given = {"train": given["train"], "test": given["val"]}
        places, split = self._earlier_places(stored), asked or "test"
        if split == "all":
            if count := int((places == 0).sum()):
                log.warning(
                    "The run trained on %s of these samples, which make the scores too good",
                    f"{count:,}",
                )
            return split, {split: everything}
        # A root that is set for the split says which samples are meant, whatever the run had.
        is_elsewhere = getattr(self._spec, f"{split}_root", None) and not self._is_unchanged(stored)
        if not is_elsewhere and 2 * (places < NO_SPLIT).sum() > stored.get("samples", 0):
            splits, declared = as_indices(places), given.get(split, everything[:0])
            if not self._is_unchanged(stored):
                log.warning("The data has changed, so the %s split goes by the run's record", split)
                new = declared[places[declared.numpy()] == NO_SPLIT]
                splits[split] = torch.cat([splits[split], new]).sort().values
            if split != "train":
                seen = (places == 0) | (places == PLACES.index(LEFT_OUT))
                splits[LEFT_OUT] = declared[seen[declared.numpy()]]
            if not len(splits[split]):
                raise InputError(
                    f"none of the run's {split} samples is in this data, or all are copies of "
                    f"training samples; set data.{split}_root, or split=all"
                )
            return split, splits
        if same_root and split not in given and not stored.get("samples", 0):
            raise InputError(
                "the data has changed since training, and this checkpoint has no record of what it "
                "trained on; give new samples as data.root, or score all of these with split=all"
            )
        if split in given:
            indices = given[split]
        elif asked:
            indices = self._cut(self._spec)[split]
        else:
            split, indices = "all", everything
        kept, left_out = unseen(split, indices, (places == 0) & (split != "train"))
        return split, {split: kept, LEFT_OUT: left_out}

    def _groups(self, spec: DataSpec, needed: bool = False) -> np.ndarray | None:
        parts = [part.samples for part in self._collection.parts]
        return named_groups(parts, spec.group, needed) if spec.group or spec.group_column else None

    def _cut(
        self, spec: DataSpec, earlier: np.ndarray | None = None, needs_groups: bool = False
    ) -> Splits:
        groups = self._groups(spec, needs_groups)
        return make_splits(
            self._collection, self._strata, spec, groups, self._copies(spec), earlier
        )

    def _copies(self, spec: DataSpec) -> Copies | None:
        digests, sketches = self._collection.digests, self._collection.sketches
        if digests is None or sketches is None or spec.copies == "none":
            return None
        if (near := spec.copies != "exact") not in self._found_copies:
            self._found_copies[near] = find_copies(
                digests, sketches, self._strata, near, self._read
            )
        return self._found_copies[near]

    def _read(self, indices: np.ndarray) -> Tensor:
        return to_unit(self._collection.read(indices)[0])

    def folds(self, indices: Tensor, count: int) -> Tensor:
        """Of these samples, for cross-validation. Copies and groups stay together."""
        copies, named = self._copies(self._spec), self._groups(self._spec)
        groups = np.arange(len(self._strata)) if copies is None else copies.alike
        groups = groups if named is None else merged(named, groups)
        names = [self._collection.name(index) for index in indices.tolist()]
        return in_folds(names, self._strata[indices], groups[indices.numpy()], count)

    def cut_again(self, stored: Stored) -> Splits:
        """The splits that an earlier run's settings give for the present samples."""
        return self._cut(self._spec.model_copy(update=stored["cut"]))

    def record_of(self, places: np.ndarray) -> Record | None:
        return Record.of(self._collection, self._strata, places)

    def _entry(self, record: Record | None, cut: Mapping[str, Any]) -> Stored:
        entry = {"fingerprint": self.fingerprint, "cut": dict(cut), "samples": 0}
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

    def _earlier_places(self, stored: Stored) -> np.ndarray:
        """The split that each sample, or a copy of it, had in an earlier run."""
        count, unchanged = len(self._strata), self._is_unchanged(stored)
        places, record = np.full(count, NO_SPLIT), stored.get("record")
        if record and unchanged:
            return Record.parse(record).splits[:count].numpy().astype(np.int64)
        if not record and unchanged:  # the same names and labels give the same cut again
            places = split_numbers(self.cut_again(stored), count)
        if (rows := self.record_of(places)) is None:
            return places
        if record:
            before = Record.parse(record)
            rows = before.then(
                rows._replace(splits=torch.from_numpy(before.splits_of(rows)).byte())
            )
        if self._spec.copies == "none":
            return rows.splits[-count:].numpy().astype(np.int64)
        near = "exact" not in (self._spec.copies, stored["cut"].get("copies"))
        places = rows.spread_to_copies(near)[-count:].astype(np.int64)
        groups = self._groups(self._spec)
        return places if groups is None else lowest_in_group(places, merged(groups, groups))
