"""Converting the samples' labels to class indices and class names."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn.data.samples import Samples


def labels_to_indices(samples: Samples, spellings: str | None) -> tuple[Tensor, list[str]]:
    """Return each sample's class index, and the sorted class names.

    The names are sorted numerically if all of them are integers.
    """
    if not samples.labelled:
        return torch.zeros(len(samples), dtype=torch.int64), []
    labels = samples.values.labels(samples.where)
    class_of = _merge_spellings(labels, samples, spellings)
    names = sorted(set(class_of.values()))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        names.sort(key=int)
    index = {name: i for i, name in enumerate(names)}
    numbers = torch.tensor([index[class_of[label]] for label in labels])
    return numbers, _dataset_class_names(names, samples.values.classes)


def _normalized(name: str) -> str:
    """Return the name in lower case, and without leading zeros if it is a number.

    Spreadsheets and file systems often change the letter case or drop leading zeros.
    """
    return re.sub(r"^0+(?=\d+$)", "", name.casefold())


def class_indices_of(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return the index of each name in `classes`, or None for a name that matches no class.

    If a name has no exact match, it is compared again with letter case ignored. If there is still
    no match, leading zeros are ignored too.
    """
    index = {_normalized(name): i for i, name in enumerate(classes)}
    index |= {name.casefold(): i for i, name in enumerate(classes)}
    index |= {name: i for i, name in enumerate(classes)}
    spellings = ((name, name.casefold(), _normalized(name)) for name in names)
    return [next((index[each] for each in tried if each in index), None) for tried in spellings]


def are_measurements(names: Sequence[str], count: int) -> bool:
    """Return whether the labels look like measured values rather than classes.

    `names` holds the distinct labels, and `count` is the number of samples. The result is true if
    all labels are numbers, some have decimals, and there are few samples per label.
    """
    numbers = all(re.fullmatch(r"[-+−]?[\d.,]*\d([eE][-+]?\d+)?", name) for name in names)  # noqa: RUF001
    has_decimals = numbers and any(re.search(r"[.,]|[eE]-", name) for name in names)
    return has_decimals and count / len(names) < max(2, len(names) / 2)


def reordered_lists(names: Sequence[str]) -> tuple[str, str] | None:
    """Find two class names that list the same items in different orders, or return None.

    An example is `rust scab` and `scab rust`. Such a pair is returned only if one of its items,
    such as `rust`, is also a complete class name.
    """
    first_with_items: dict[tuple[str, ...], str] = {}
    for name in names:
        # Split at spaces only if the name has no other separator, since an item may contain spaces.
        parts = re.split(r"[,;|/+&]", name) if re.search(r"[,;|/+&]", name) else name.split()
        items = tuple(sorted(part.strip(" []'\"") for part in parts))
        first = first_with_items.setdefault(items, name)
        if first != name and any((item,) in first_with_items or item in names for item in items):
            return first, name
    return None


def _merge_spellings(
    labels: Sequence[str], samples: Samples, spellings: str | None
) -> dict[str, str]:
    """Map each label to a class name, merging labels that differ only in case or leading zeros.

    For example, the test label `Cat` maps to the training label `cat`. If both spellings occur in
    the training split, they are merged only if `spellings` is "merge". Single letters that both
    occur in the training split, such as `a` and `A`, are never merged.
    """
    rows = samples.splits.get("train", torch.arange(0 if samples.splits else len(labels)))
    train_counts = Counter(labels[row] for row in rows.tolist())
    by_normalized: dict[str, list[str]] = {}
    for label in sorted(train_counts, key=lambda label: (-train_counts[label], label)):
        by_normalized.setdefault(_normalized(label), []).append(label)
    variants = [
        "/".join(group)
        for group in by_normalized.values()
        if len(group) > 1 and max(map(len, group)) > 1
    ]
    if variants and spellings is None:
        raise InputError(
            f"these labels of {samples.source} differ only in letter case or leading zeros: "
            f"{list_briefly(variants)}; set task.spellings=merge to treat them as one class, or "
            "task.spellings=keep to treat them as different classes"
        )
    kept = {
        label
        for label in train_counts
        if spellings != "merge" or (len(label) == 1 and label.isalpha())
    }
    return {
        label: label if label in kept else by_normalized.get(_normalized(label), [label])[0]
        for label in set(labels)
    }


def _dataset_class_names(labels: list[str], classes: Any) -> list[str]:
    """Replace each numeric label with the name at that index of `classes`.

    The labels are returned unchanged if any of them is not a valid index into `classes`, or if
    `classes` contains the same name twice.
    """
    if classes is None or not all(
        label.isdigit() and int(label) < len(classes) for label in labels
    ):
        return labels
    titles = [str(name[0] if isinstance(name, tuple) else name) for name in classes]
    named = [titles[int(label)] for label in labels]
    return named if len(set(titles)) == len(titles) else labels
