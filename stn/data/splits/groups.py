"""Groups of samples that must stay in one split: a patient's, a video's, a track's."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from stn._base.errors import InputError
from stn.data.names import composed
from stn.data.samples import Samples

_PASSES = 6
_SIZE_WEIGHT = 10  # of the split's size against its classes' shares


def named_groups(parts: Sequence[Samples], pattern: str | None, needed: bool) -> np.ndarray:
    """A number for each sample's group, by `data.group` or else by its column; -1 for none."""
    try:
        search = re.compile(composed(pattern or "")).search
    except re.error as error:
        raise InputError(f"data.group={pattern} is not a regular expression: {error}") from error
    names: list[Hashable] = []
    for part in parts:
        own = part.groups
        if pattern and part.names:
            matches = (search(composed(name)) for name in part.names)
            own = [match and (match.groups() or match[0] or None) for match in matches]
        if own is None and needed and part is parts[0]:
            remedy = "data.group_column" if pattern else "data.group"
            raise InputError(f"the samples of {part.source} can be grouped only by {remedy}")
        names += own or [None] * len(part)
    numbers: dict[Hashable, int] = {}
    return np.array([-1 if n is None else numbers.setdefault(n, len(numbers)) for n in names])


def linked(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `count` samples, the lowest one that a chain of these pairs joins it to."""
    lowest = np.arange(count)
    while (apart := lowest[first] != lowest[second]).any():
        first, second = first[apart], second[apart]
        ends = np.sort([lowest[first], lowest[second]], axis=0)
        lowest[ends[1]] = ends[0]
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
    return lowest


def first_alike(values: np.ndarray) -> np.ndarray:
    """For each sample, the first one that has its value."""
    _, firsts, places = np.unique(values, return_index=True, return_inverse=True)
    return firsts[places]


def merged(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The groups that these two ways of grouping make together. In both, -1 is no group."""
    own = np.arange(len(groups))
    firsts = [np.where(each < 0, own, first_alike(each)) for each in (groups, others)]
    return linked(len(own), np.tile(own, 2), np.concatenate(firsts))


def choose_groups(
    groups: np.ndarray, strata: np.ndarray, count: int, random: np.random.RandomState
) -> np.ndarray:
    """A mask of whole groups with about `count` samples, and each stratum about in proportion.

    Groups are taken or put back, in random order, whenever that brings the split nearer. Every
    stratum keeps a sample outside it, so the mask may be empty.
    """
    members: dict[int, Counter[int]] = {}
    for group, stratum in zip(groups.tolist(), strata.tolist(), strict=True):
        members.setdefault(group, Counter())[stratum] += 1
    totals, share = Counter(strata.tolist()), count / len(groups)
    held: Counter[int] = Counter()
    chosen: set[int] = set()
    size = 0

    def cost(group: int) -> float:
        """What moving it adds to the squared distance, or infinity if it must stay."""
        sign, own = -1 if group in chosen else 1, members[group]
        if sign > 0 and any(held[s] + n == totals[s] for s, n in own.items()):
            return np.inf
        whole = own.total()
        change = _SIZE_WEIGHT * whole * (whole + 2 * sign * (size - count)) / len(groups)
        for s, n in own.items():
            change += n * (n + 2 * sign * (held[s] - share * totals[s])) / totals[s]
        return change

    def move(group: int) -> None:
        nonlocal size
        sign = -1 if group in chosen else 1
        held.update({s: sign * n for s, n in members[group].items()})
        size += sign * members[group].total()
        chosen.symmetric_difference_update({group})

    order = random.permutation(list(members)).tolist()
    # A start in which each stratum has its share, before the size has a say.
    for group in order:
        fits = all(held[s] + n / 2 <= share * totals[s] for s, n in members[group].items())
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
