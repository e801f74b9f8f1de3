"""Groups of samples that must stay in one split, such as all the images of one patient."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from stn._base.errors import InputError
from stn.data.names import normalized_name
from stn.data.samples import Samples

_PASSES = 6
_SIZE_WEIGHT = 10  # The weight of the error in split size, relative to errors in class proportions.


def named_groups(parts: Sequence[Samples], pattern: str | None, needed: bool) -> np.ndarray:
    """Return each sample's group number, or -1 for a sample without a group.

    If `pattern` (`data.group`) is given, a sample's group is the part of its name that this regular
    expression matches. Otherwise the group comes from the column that `data.group_column` names.

    `parts` holds one list of samples for each data folder or file. If `needed` is true and neither
    method applies to the first list, raise an `InputError`.
    """
    try:
        search = re.compile(normalized_name(pattern or "")).search
    except re.error as error:
        raise InputError(f"data.group={pattern} is not a regular expression: {error}") from error
    names: list[Hashable] = []
    for part in parts:
        part_groups = part.groups
        if pattern and part.names:
            matches = (search(normalized_name(name)) for name in part.names)
            part_groups = [match and (match.groups() or match[0] or None) for match in matches]
        if part_groups is None and needed and part is parts[0]:
            remedy = "data.group_column" if pattern else "data.group"
            raise InputError(
                f"the samples of {part.source} can be grouped only by {remedy}; set that key "
                "instead"
            )
        names += part_groups or [None] * len(part)
    numbers: dict[Hashable, int] = {}
    return np.array([-1 if n is None else numbers.setdefault(n, len(numbers)) for n in names])


def linked(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Find the connected components of a graph with `count` nodes and edges (first[i], second[i]).

    Return, for each node, the lowest index in its component.
    """
    lowest = np.arange(count)
    while (apart := lowest[first] != lowest[second]).any():
        first, second = first[apart], second[apart]
        ends = np.sort([lowest[first], lowest[second]], axis=0)
        lowest[ends[1]] = ends[0]
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
    return lowest


def first_occurrence(values: np.ndarray) -> np.ndarray:
    """Return, for each element, the index of the first element with the same value."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return firsts[inverse]


def merged(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Merge two groupings, so that samples that share a group in either one end up together.

    In the inputs, -1 means no group. For each sample, the result holds the lowest sample index in
    its merged group.
    """
    indices = np.arange(len(groups))
    firsts = [
        np.where(grouping < 0, indices, first_occurrence(grouping)) for grouping in (groups, others)
    ]
    return linked(len(indices), np.tile(indices, 2), np.concatenate(firsts))


def choose_groups(
    groups: np.ndarray, strata: np.ndarray, count: int, random: np.random.RandomState
) -> np.ndarray:
    """Return a mask that selects about `count` samples in total, without dividing any group.

    Each stratum (a value of `strata`, such as a class) should keep its proportion in the selection.
    Groups are added or removed in random order, whenever that brings the selection closer to the
    wanted size and proportions. Every stratum keeps at least one unselected sample. If no group can
    be selected without breaking that rule, the mask selects nothing.
    """
    members: dict[int, Counter[int]] = {}
    for group, stratum in zip(groups.tolist(), strata.tolist(), strict=True):
        members.setdefault(group, Counter())[stratum] += 1
    totals, fraction = Counter(strata.tolist()), count / len(groups)
    selected: Counter[int] = Counter()
    chosen: set[int] = set()
    size = 0

    def cost(group: int) -> float:
        """Return the change in the error if `group` switches between selected and unselected.

        The error measures the squared deviations of the selection from the wanted size and from the
        wanted share of each stratum. The result is infinite if the group holds the last unselected
        samples of a stratum.
        """
        sign, counts = -1 if group in chosen else 1, members[group]
        if sign > 0 and any(selected[s] + n == totals[s] for s, n in counts.items()):
            return np.inf
        group_size = counts.total()
        change = _SIZE_WEIGHT * group_size * (group_size + 2 * sign * (size - count)) / len(groups)
        for s, n in counts.items():
            change += n * (n + 2 * sign * (selected[s] - fraction * totals[s])) / totals[s]
        return change

    def move(group: int) -> None:
        nonlocal size
        sign = -1 if group in chosen else 1
        selected.update({s: sign * n for s, n in members[group].items()})
        size += sign * members[group].total()
        chosen.symmetric_difference_update({group})

    order = random.permutation(list(members)).tolist()
    # First select about `fraction` of each stratum, without considering the total size.
    for group in order:
        fits = all(selected[s] + n / 2 <= fraction * totals[s] for s, n in members[group].items())
        if fits and cost(group) < np.inf:
            move(group)
    for _ in range(_PASSES):
        before = set(chosen)
        for group in order:
            if cost(group) < 0:
                move(group)
        if chosen == before:
            break
    if not chosen and cost(nearest := min(order, key=cost)) < np.inf:
        move(nearest)
    return np.isin(groups, list(chosen))
