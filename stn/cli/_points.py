"""A CSV file of points, carried across an alignment. Its other columns are kept."""

import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stn._base.errors import InputError
from stn._base.files import read_text, write_table
from stn.data.columns import Cells
from stn.data.csv_rows import TOP_ROWS, Row, split_rows
from stn.data.names import plain_heading
from stn.registration import Alignment

SUFFIXES = (".csv", ".tsv", ".txt")
_AXES = ("xyz", "ras", "lps")  # 3D Slicer heads its columns with the last two


class _Table(NamedTuple):
    heading: list[str]
    axes: str
    places: list[int]  # of the coordinates among the columns
    rows: list[Row]


def carry(source: Path, target: Path, alignment: Alignment, lps: bool, encoding: str) -> None:
    """Write the points of `source`, which lie in the moving world, as they lie in the fixed one."""
    text = read_text(source, encoding, "encoding")
    table = _read(source, text, alignment.ndim)
    if not lps and table.axes != "lps" and re.search(r"CoordinateSystem *= *(LPS|1)", text):
        raise InputError(f"{source} says that its points are in LPS, so add lps=true")
    if lps and table.axes == "ras":
        raise InputError(f"{source} has the columns r, a, s, but lps=true says otherwise")
    cells = Cells([tuple(row[at] for at in table.places) for _, row in table.rows])
    points = cells.numbers(lambda index: f"{source}, line {table.rows[index][0]}")
    signs = np.array([-1, -1, 1][: alignment.ndim]) if lps or table.axes == "lps" else 1
    carried = alignment.to_fixed(points * signs).numpy() * signs
    rows = [[_kept(cell) for cell in row] for _, row in table.rows]
    for row, point in zip(rows, carried.tolist(), strict=True):
        for at, value in zip(table.places, point, strict=True):
            row[at] = "" if np.isnan(value) else round(value, 8) + 0.0
    write_table(target, [table.heading, *rows])


def _kept(cell: str) -> object:
    """As text, a negative number would be guarded like a formula."""
    return Decimal(cell) if re.fullmatch(r"-\d+(\.\d+)?([eE][-+]?\d{1,3})?", cell) else cell


def _read(path: Path, text: str, ndim: int) -> _Table:
    """The table has a heading, or else nothing but coordinates."""

    def is_point(row: list[str]) -> bool:
        return len(row) == ndim and all(_is_number(cell.strip()) for cell in row)

    rows = split_rows(path, text, lambda row: is_point(row) or bool(_axes(row, ndim)), "\t;|, ")
    if table := _under_heading(path, rows, ndim):
        return table
    if rows and all(is_point(row) for _, row in rows):
        return _Table(list("xyz"[:ndim]), "xyz", list(range(ndim)), rows)
    raise InputError(f"{path}: expected columns headed {', '.join('xyz'[:ndim])}")


def _names(heading: list[str]) -> list[str]:
    return [re.sub("(mm|px|pixels)$", "", plain_heading(cell)) for cell in heading]


def _axes(heading: list[str], ndim: int) -> str | None:
    """Which of `_AXES` these cells name, if any."""
    return next((axes for axes in _AXES if set(axes[:ndim]) <= set(_names(heading))), None)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+.,\deE]+", cell))


def _under_heading(path: Path, rows: list[Row], ndim: int) -> _Table | None:
    for index, (_, heading) in enumerate(rows[:TOP_ROWS]):
        names, axes = _names(heading), _axes(heading, ndim)
        if axes is None:
            continue
        if twice := [axis for axis in axes[:ndim] if names.count(axis) > 1]:
            raise InputError(f"{path}: more than one column is headed {twice[0]}")
        places = [names.index(axis) for axis in axes[:ndim]]
        width = max(at for at, cell in enumerate(heading) if cell) + 1
        body = []
        for line, row in rows[index + 1 :]:
            coordinates = [row[at] for at in places if at < len(row)]
            if row[0].startswith("#") and not any(map(_is_number, coordinates)):
                continue
            if any(row[len(heading) :]) or len(coordinates) < ndim:
                raise InputError(
                    f"{path}, line {line}: {len(row)} cells under {len(heading)} headings; "
                    "put quotes round a cell that holds the separator"
                )
            width = max(width, *(at + 1 for at, cell in enumerate(row) if cell))
            body.append((line, row))
        if not body:
            raise InputError(f"{path} lists no points")
        padded = [(line, (row + [""] * width)[:width]) for line, row in body]
        return _Table(heading[:width], axes, places, padded)
    return None
