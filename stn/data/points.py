"""A source's values as points."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn.data.columns import Column
from stn.data.samples import Samples

log = logging.getLogger(__name__)

_COORDINATE = re.compile(r"(?i)[\W_\d][xy]$|^[xy]([\W_\d]|$)")
_VISIBLE = ("v", "vis", "visible", "visibility")  # where a point's headings have x and y


def numbered_headings(count: int) -> list[str]:
    return [f"{'xy'[i % 2]}{i // 2}" for i in range(count)]


def read_points(
    samples: Samples, expected: Sequence[str], missing: Sequence[float]
) -> tuple[Tensor, list[str]]:
    """(samples, points, 2), NaN where one is missing, and the headings of x and y.

    A point is missing if it is empty or its visibility is 0. Without a visibility, it also is if
    x and y are both one of `missing`. If that lists nothing, only empty points are missing.
    """
    if not samples.labelled or not (samples.columns or np.ndim(samples.values[0])):
        raise InputError(
            f"{samples.source} has no points; give a CSV file with their x and y in columns, or "
            "labels of shape (N, points, 2) beside the array"
        )
    column, shape = samples.values, np.shape(samples.values[0])
    if len(shape) > 1 and shape[-1] not in (2, 3):
        raise InputError(f"{samples.where(0)}: expected (points, 2) or (points, 3), got {shape}")
    if places := len(column.headings) == np.prod(shape) and _point_columns(column, expected):
        column = column.only(places)
    numbers, headings = column.numbers(samples.where), list(column.headings)
    if has_visibility := shape[1:] == (3,) or _are_triples(numbers, headings):
        numbers = numbers.reshape(len(numbers), -1, 3)
        if (numbers[..., 2] < 0).any() or (numbers[..., 2] > 2).any():
            raise InputError(
                f"each point of {samples.source} has a third number that is no visibility"
            )
        hidden = (numbers[..., 2:] == 0) & bool(missing)
        numbers = np.where(hidden, np.nan, numbers[..., :2]).reshape(len(numbers), -1)
        headings = [name for i, name in enumerate(headings) if i % 3 < 2 or not places]
    count = numbers.shape[1]
    if expected:
        named = Column(numbers, headings).named(expected, samples.source)
        numbers, count = named.numbers(samples.where), len(named[0])
    headings = list(expected) or headings or numbered_headings(count)
    if count != len(headings) or count % 2 or not count:
        wanted = (
            f"the {len(headings)} of {list_briefly(headings)}" if count % 2 == 0 else "x, y pairs"
        )
        raise InputError(
            f"{samples.source} has {count} numbers for each sample, but {wanted} are needed; "
            "name their columns with data.target_columns"
        )
    points = torch.tensor(numbers).unflatten(1, (-1, 2))
    for mark in () if has_visibility else missing:
        if (marked := (points == mark).all(2)).any():
            log.info(
                "%d points at (%g, %g) are missing; see task.missing", marked.sum(), mark, mark
            )
            points[marked] = torch.nan
    refuse_points(
        points.isnan().sum(2) == 1,
        headings,
        samples,
        "has only one of x and y; fill both, or neither",
    )
    return points, headings


def refuse_points(faulty: Tensor, headings: Sequence[str], samples: Samples, fault: str) -> None:
    for row, point in faulty.nonzero()[:1].tolist():
        x, y = headings[2 * point : 2 * point + 2]
        raise InputError(f"{samples.where(row)}: the point ({x}, {y}) {fault}")


def _point_columns(column: Column, expected: Sequence[str]) -> list[int]:
    """Those whose headings differ by an x and a y, with any visibility; or all with numbers."""
    place = {heading.casefold(): i for i, heading in enumerate(column.headings)}
    points: list[list[int]] = []
    for heading, i in place.items():
        for before, after in (
            (heading[:at], heading[at + 1 :]) for at, c in enumerate(heading) if c == "x"
        ):
            if before + "y" + after in place:
                shown = [place[own] for word in _VISIBLE if (own := before + word + after) in place]
                points.append([i, place[before + "y" + after], *shown[:1]])
                break
    found = [i for point in points for i in point[: min(map(len, points))]]
    found = found or [i for i in range(len(column.headings)) if column.holds_numbers(i)]
    if others := [column.headings[i] for i in sorted(set(place.values()) - set(found))]:
        if not expected and (lone := [name for name in others if _COORDINATE.search(name)]):
            raise InputError(
                f"these columns lack their x or y: {list_briefly(lone)}; see data.target_columns"
            )
        log.info("Not points, so left out: the columns %s", list_briefly(others))
    return found


def _are_triples(numbers: np.ndarray, headings: Sequence[str]) -> bool:
    """Whether every third column is a visibility: by its heading, or as flags beside pixels."""
    if numbers.shape[1] % 3 or not numbers.size:
        return False
    third = [name.casefold() for name in headings[:3]]
    if third and "x" in third[0]:
        return any(word in third[2] for word in _VISIBLE) and third[2].count("x") < third[0].count(
            "x"
        )
    flags: np.ndarray = np.isin(np.nan_to_num(numbers), (0, 1, 2)).min(0)
    return bool(flags[2::3].all() and not flags[::3].all() and not flags[1::3].all())


def point_names(headings: Sequence[str]) -> list[str]:
    """What each pair's headings share, such as `nose` of `nose_x` and `nose_y`; or its number."""
    names = []
    for number, (x, y) in enumerate(zip(headings[::2], headings[1::2], strict=True)):
        differ = [at for at, (a, b) in enumerate(zip(x, y, strict=False)) if a != b]
        named = len(differ) == 1 and x[differ[0]] in "xX"
        shared = (x[: differ[0]] + x[differ[0] + 1 :]).strip(" _-.:") if named else ""
        names.append(shared or str(number))
    return names
