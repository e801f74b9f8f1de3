"""Reading samples' values as points, and converting between a file's pixels and a model's input."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError, some
from stn.data._samples import Sample, Samples
from stn.tasks._numbers import is_numeric, read_numbers

log = logging.getLogger(__name__)

_COORDINATE = re.compile(r"(?i)[\W_\d][xy]$|^[xy]([\W_\d]|$)")
# What each EXIF orientation does to normalised (x, y): whether it swaps them, then their signs.
_TURNS = {
    1: (False, 1, 1),
    2: (False, -1, 1),
    3: (False, -1, -1),
    4: (False, 1, -1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}


def numbered_headings(count: int) -> list[str]:
    return [f"{'xy'[i % 2]}{i // 2}" for i in range(count)]


def read_points(samples: Samples, expected: Sequence[str]) -> tuple[Tensor, list[str]]:
    """(samples, points, 2) in pixels, NaN where one is missing, and the headings of x and y."""
    if not samples.labelled or samples.origin == "folder":
        raise InputError(
            f"{samples.source} has no points; give a CSV file with their x and y in columns, or "
            "labels of shape (N, points, 2) beside the array"
        )
    headings = list(samples.columns)
    if samples.origin == "table":
        rows = [row if isinstance(row, tuple) else (row,) for row in samples.values]
        places = _point_columns(headings, rows, expected)
        headings = [headings[i] for i in places]
        samples = replace(samples, values=[tuple(row[i] for i in places) for row in rows])
    elif np.ndim(first := samples.values[0]) > 1 and np.shape(first)[-1] != 2:
        raise InputError(f"{samples.where(0)}: expected (points, 2), got {tuple(np.shape(first))}")
    numbers = read_numbers(samples)
    count = numbers.shape[1] if numbers.ndim == 2 else 0
    headings = list(expected) or headings or numbered_headings(count)
    if count != len(headings) or count % 2 or not count:
        wanted = f"the {len(headings)} of {some(headings)}" if count % 2 == 0 else "x, y pairs"
        raise InputError(
            f"{samples.source} has {count} numbers for each sample, but {wanted} are needed; "
            "name their columns with data.target_columns"
        )
    points = torch.from_numpy(np.ascontiguousarray(numbers)).unflatten(1, (-1, 2))
    _check(points, headings, samples)
    return points, headings


def _point_columns(
    headings: list[str], rows: Sequence[Sequence[str]], expected: Sequence[str]
) -> list[int]:
    """Those that were trained on; or whose headings differ by an x and a y; or all with numbers."""
    place = {heading.casefold(): i for i, heading in enumerate(headings)}
    if expected and all(name.casefold() in place for name in expected):
        return [place[name.casefold()] for name in expected]
    found: list[int] = []
    for heading, i in place.items():
        twins = (heading[:at] + "y" + heading[at + 1 :] for at, c in enumerate(heading) if c == "x")
        if twin := next((twin for twin in twins if twin in place), None):
            found += [i, place[twin]]
    if not found:
        found = [i for i in range(len(headings)) if is_numeric([row[i] for row in rows])]
    if others := [heading for i, heading in enumerate(headings) if i not in found]:
        if lone := [name for name in others if _COORDINATE.search(name)]:
            raise InputError(
                f"these columns lack their x or y: {some(lone)}; see data.target_columns"
            )
        log.info("Not points, so left out: the columns %s", some(others))
    return found


def _check(points: Tensor, headings: list[str], samples: Samples) -> None:
    longest = torch.tensor([max(size) for size in samples.sizes]).view(-1, 1, 1)
    faults = {
        "has only one of x and y; fill both, or neither": points.isnan().sum(2) == 1,
        "lies far outside the picture; points are in its pixels, and empty where missing": (
            (points - longest / 2).abs() > 1.5 * longest
        ).any(2),
    }
    for fault, where in faults.items():
        for row, point in where.nonzero()[:1].tolist():
            x, y = headings[2 * point : 2 * point + 2]
            raise InputError(f"{samples.where(row)}: the point ({x}, {y}) {fault}")
    known = points[~points.isnan()]
    if len(known) > 8 and known.abs().max() <= 1 and longest.min() > 4:
        raise InputError(f"no coordinate of {samples.source} is above 1, but they must be pixels")
    for row, _ in (points == -1).all(2).nonzero()[:1].tolist():
        log.warning("%s: (-1, -1) counts as a point. Leave missing ones empty", samples.where(row))


def point_names(headings: Sequence[str]) -> list[str]:
    """What each pair's headings share, such as `nose` of `nose_x` and `nose_y`; or its number."""
    names = []
    for number, (x, y) in enumerate(zip(headings[::2], headings[1::2], strict=True)):
        differ = [at for at, (a, b) in enumerate(zip(x, y, strict=False)) if a != b]
        named = len(differ) == 1 and x[differ[0]] in "xX"
        shared = (x[: differ[0]] + x[differ[0] + 1 :]).strip(" _-.:") if named else ""
        names.append(shared or str(number))
    return names


def file_frame(sample: Sample, upright: bool) -> Tensor:
    """The matrix (2, 3), in float64, from the model's normalised input to the file's pixels."""
    swaps, *signs = _TURNS[1 if upright else sample.orientation]
    rows = sample.view.theta[0].double() * torch.tensor(signs)[:, None]  # type: ignore[attr-defined]
    sides = torch.tensor(sample.size[::-1], dtype=torch.float64)
    rows = rows * sides[:, None] / 2
    rows[:, 2] += (sides - 1) / 2
    return rows.flip(0) if swaps else rows
