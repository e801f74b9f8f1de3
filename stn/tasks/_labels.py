"""Reading samples' values as the names of classes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn.data.samples import Samples


def number_labels(samples: Samples, spellings: str | None) -> tuple[Tensor, list[str]]:
    """Class indices, and class names, which are sorted as numbers if all are whole numbers."""
    if not samples.labelled:
        return torch.zeros(len(samples), dtype=torch.int64), []
    labels = samples.values.labels(samples.where)
    meant = _one_spelling(labels, samples, spellings)
    names = sorted(set(meant.values()))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in names):
        names.sort(key=int)
    index = {name: i for i, name in enumerate(names)}
    numbers = torch.tensor([index[meant[label]] for label in labels])
    return numbers, _titles(names, samples.values.classes)


def _loosely(name: str) -> str:
    """Without what spreadsheets and file systems change: letter case, and zeros before a number."""
    return re.sub(r"^0+(?=\d+$)", "", name.casefold())


def places_of(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Which of `classes` each name means, if any."""
    index = {_loosely(name): i for i, name in enumerate(classes)}
    index |= {name.casefold(): i for i, name in enumerate(classes)}
    index |= {name: i for i, name in enumerate(classes)}
    spellings = ((name, name.casefold(), _loosely(name)) for name in names)
    return [next((index[each] for each in tried if each in index), None) for tried in spellings]


def are_measurements(names: Sequence[str], count: int) -> bool:
    """Whether these are fractions, with too few samples each to be classes."""
    numbers = all(re.fullmatch(r"[-+−]?[\d.,]*\d([eE][-+]?\d+)?", name) for name in names)  # noqa: RUF001
    fractions = numbers and any(re.search(r"[.,]|[eE]-", name) for name in names)
    return fractions and count / len(names) < max(2, len(names) / 2)


def reordered_lists(names: Sequence[str]) -> tuple[str, str] | None:
    """Two names that list the same labels in different orders, such as `rust scab`, `scab rust`.

    At least one of their items must be a name by itself.
    """
    first_with_items: dict[tuple[str, ...], str] = {}
    for name in names:
        # Items may hold spaces if something else separates them.
        parts = re.split(r"[,;|/+&]", name) if re.search(r"[,;|/+&]", name) else name.split()
        items = tuple(sorted(part.strip(" []'\"") for part in parts))
        first = first_with_items.setdefault(items, name)
        if first != name and any((item,) in first_with_items or item in names for item in items):
            return first, name
    return None


def _one_spelling(labels: Sequence[str], samples: Samples, spellings: str | None) -> dict[str, str]:
    """The class that each label means. test/Cat is train/cat, and the letters a and A are two."""
    rows = samples.splits.get("train", torch.arange(0 if samples.splits else len(labels)))
    trained = Counter(labels[row] for row in rows.tolist())
    alike: dict[str, list[str]] = {}
    for label in sorted(trained, key=lambda label: (-trained[label], label)):
        alike.setdefault(_loosely(label), []).append(label)
    twins = ["/".join(own) for own in alike.values() if len(own) > 1 and max(map(len, own)) > 1]
    if twins and spellings is None:
        raise InputError(
            f"these labels of {samples.source} differ only in letter case or leading zeros: "
            f"{list_briefly(twins)}; set task.spellings=merge if each is one class, or task.spellings=keep"
        )
    kept = {own for own in trained if spellings != "merge" or (len(own) == 1 and own.isalpha())}
    return {own: own if own in kept else alike.get(_loosely(own), [own])[0] for own in set(labels)}


def _titles(labels: list[str], classes: Any) -> list[str]:
    """The data set's own names for its numbered classes, if it has a distinct one for each."""
    if classes is None or not all(
        label.isdigit() and int(label) < len(classes) for label in labels
    ):
        return labels
    titles = [str(name[0] if isinstance(name, tuple) else name) for name in classes]
    named = [titles[int(label)] for label in labels]
    return named if len(set(titles)) == len(titles) else labels
