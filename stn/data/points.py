"""Parsing the raw targets of a dataset as keypoints."""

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
# In the heading of a point's visibility column, one of these words replaces the "x" or "y".
_VISIBLE = ("v", "vis", "visible", "visibility")


def numbered_headings(count: int) -> list[str]:
    """Return the first `count` default headings for coordinates: x0, y0, x1, y1 and so on."""
    return [f"{'xy'[i % 2]}{i // 2}" for i in range(count)]


def read_points(
    samples: Samples, expected: Sequence[str], missing: Sequence[float]
) -> tuple[Tensor, list[str]]:
    """Return the keypoints (samples, points, 2) and the headings of their x and y columns.

    Missing points are returned as NaN. A point is missing in any of these cases:

    - Its cells are empty.
    - Its visibility is 0, and `missing` is not empty.
    - The data has no visibility columns, and the point is (v, v) for some value v in `missing`.

    `expected` holds the headings that the model was trained on, and is empty for a new model.
    """
    if not samples.labelled or not (samples.columns or np.ndim(samples.values[0])):
        raise InputError(
            f"{samples.source} has no points; give a CSV file with a column for each x and y "
            "coordinate, or an image array with labels of shape (N, points, 2)"
        )
    column, shape = samples.values, np.shape(samples.values[0])
    if len(shape) > 1 and shape[-1] not in (2, 3):
        raise InputError(
            f"{samples.where(0)}: expected (points, 2) or (points, 3) as the shape of the label, "
            f"got {shape}"
        )
    if positions := len(column.headings) == np.prod(shape) and _point_columns(column, expected):
        column = column.only(positions)
    numbers, headings = column.numbers(samples.where), list(column.headings)
    if has_visibility := shape[1:] == (3,) or _are_triples(numbers, headings):
        numbers = numbers.reshape(len(numbers), -1, 3)
        if (numbers[..., 2] < 0).any() or (numbers[..., 2] > 2).any():
            raise InputError(
                f"each point of {samples.source} has a third number that is not a visibility flag "
                "(0 to 2); only 2D points are supported, so remove the third number"
            )
        hidden = (numbers[..., 2:] == 0) & bool(missing)
        numbers = np.where(hidden, np.nan, numbers[..., :2]).reshape(len(numbers), -1)
        headings = [name for i, name in enumerate(headings) if i % 3 < 2 or not positions]
    count = numbers.shape[1]
    if expected:
        named = Column(numbers, headings).named(expected, samples.source)
        numbers, count = named.numbers(samples.where), len(named[0])
    headings = list(expected) or headings or numbered_headings(count)
    if count != len(headings) or count % 2 or not count:
        wanted = (
            f"the {len(headings)} coordinates {list_briefly(headings)}"
            if count % 2 == 0
            else "x, y pairs"
        )
        raise InputError(
            f"{samples.source} has {count} numbers for each sample, but {wanted} are needed; "
            "list the columns that hold them in data.target_columns"
        )
    points = torch.tensor(numbers).unflatten(1, (-1, 2))
    for placeholder in () if has_visibility else missing:
        if (marked := (points == placeholder).all(2)).any():
            log.info(
                "%d points at (%g, %g) are treated as missing; set task.missing to change this",
                marked.sum(),
                placeholder,
                placeholder,
            )
            points[marked] = torch.nan
    check_points(
        points.isnan().sum(2) == 1,
        headings,
        samples,
        "has only one of x and y; fill in both, or neither",
    )
    return points, headings


def check_points(faulty: Tensor, headings: Sequence[str], samples: Samples, fault: str) -> None:
    """Raise an `InputError` for the first point where the mask `faulty` (samples, points) is true.

    `fault` is the end of the message, and says what is wrong with the point.
    """
    for row, point in faulty.nonzero()[:1].tolist():
        x, y = headings[2 * point : 2 * point + 2]
        raise InputError(f"{samples.where(row)}: the point ({x}, {y}) {fault}")


def _point_columns(column: Column, expected: Sequence[str]) -> list[int]:
    """Return the positions of the columns that hold keypoints.

    The columns are found by their headings, in pairs such as `nose_x` and `nose_y`. If every point
    also has a visibility column, the result lists that column after the point's x and y columns. If
    no pairs are found, return the positions of all numeric columns.
    """
    column_of = {heading.casefold(): i for i, heading in enumerate(column.headings)}
    points: list[list[int]] = []
    for heading, i in column_of.items():
        for before, after in (
            (heading[:at], heading[at + 1 :]) for at, c in enumerate(heading) if c == "x"
        ):
            if before + "y" + after in column_of:
                visibility = [
                    column_of[candidate]
                    for word in _VISIBLE
                    if (candidate := before + word + after) in column_of
                ]
                points.append([i, column_of[before + "y" + after], *visibility[:1]])
                break
    found = [i for point in points for i in point[: min(map(len, points))]]
    found = found or [i for i in range(len(column.headings)) if column.holds_numbers(i)]
    if others := [column.headings[i] for i in sorted(set(column_of.values()) - set(found))]:
        if not expected and (unpaired := [name for name in others if _COORDINATE.search(name)]):
            raise InputError(
                "these coordinate columns have no matching x or y column: "
                f"{list_briefly(unpaired)}; add the missing columns, or list the columns to use "
                "in data.target_columns"
            )
        log.info("Ignoring these columns, which do not hold points: %s", list_briefly(others))
    return found


def _are_triples(numbers: np.ndarray, headings: Sequence[str]) -> bool:
    """Return whether the columns are (x, y, visibility) triples.

    If the first heading contains an "x", the headings decide: the third one must be the name of a
    visibility column, such as `nose_vis`. Otherwise the values decide: every third column must hold
    only 0, 1 and 2. In addition, at least one x column and at least one y column must hold some
    other value.
    """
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
    """Return each point's name, such as `nose` for the headings `nose_x` and `nose_y`.

    The name is what remains of the x heading without its "x". If nothing remains, or the two
    headings also differ in another position, the point is named by its zero-based index.
    """
    names = []
    for number, (x, y) in enumerate(zip(headings[::2], headings[1::2], strict=True)):
        differ = [at for at, (a, b) in enumerate(zip(x, y, strict=False)) if a != b]
        named = len(differ) == 1 and x[differ[0]] in "xX"
        shared = (x[: differ[0]] + x[differ[0] + 1 :]).strip(" _-.:") if named else ""
        names.append(shared or str(number))
    return names
