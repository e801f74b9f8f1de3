"""Applying an alignment to a CSV file of points, keeping the file's other columns."""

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
_AXIS_NAMES = ("xyz", "ras", "lps")  # 3D Slicer names its columns r, a, s or l, p, s.


class _Table(NamedTuple):
    heading: list[str]
    axes: str
    columns: list[int]  # These are the indices of the coordinate columns.
    rows: list[Row]


def transform_table(
    source: Path, target: Path, alignment: Alignment, lps: bool, encoding: str
) -> None:
    """Transform the points in `source` from the moving to the fixed world, and write `target`."""
    text = read_text(source, encoding, "encoding")
    table = _read(source, text, alignment.ndim)
    if not lps and table.axes != "lps" and re.search(r"CoordinateSystem *= *(LPS|1)", text):
        raise InputError(f"{source} says that its points are in LPS, so add lps=true")
    if lps and table.axes == "ras":
        raise InputError(
            f"{source} has the columns r, a, s, so its points are in RAS; remove lps=true"
        )
    cells = Cells([tuple(row[column] for column in table.columns) for _, row in table.rows])
    points = cells.numbers(lambda index: f"{source}, line {table.rows[index][0]}")
    signs = np.array([-1, -1, 1][: alignment.ndim]) if lps or table.axes == "lps" else 1
    transformed = alignment.to_fixed(points * signs).numpy() * signs
    rows = [[_unchanged_cell(cell) for cell in row] for _, row in table.rows]
    for row, point in zip(rows, transformed.tolist(), strict=True):
        for column, value in zip(table.columns, point, strict=True):
            row[column] = "" if np.isnan(value) else round(value, 8) + 0.0
    write_table(target, [table.heading, *rows])


def _unchanged_cell(cell: str) -> object:
    """Return the cell, as a Decimal if it is a negative number.

    `write_table` would escape a string that starts with "-", taking it for a spreadsheet formula.
    """
    return Decimal(cell) if re.fullmatch(r"-\d+(\.\d+)?([eE][-+]?\d{1,3})?", cell) else cell


def _read(path: Path, text: str, ndim: int) -> _Table:
    """Parse a table of points. A table without a header row may contain only coordinates."""

    def is_point(row: list[str]) -> bool:
        return len(row) == ndim and all(_is_number(cell.strip()) for cell in row)

    rows = split_rows(
        path, text, lambda row: is_point(row) or bool(_axis_names(row, ndim)), "\t;|, "
    )
    if table := _table_with_heading(path, rows, ndim):
        return table
    if rows and all(is_point(row) for _, row in rows):
        return _Table(list("xyz"[:ndim]), "xyz", list(range(ndim)), rows)
    raise InputError(f"{path}: expected columns named {', '.join('xyz'[:ndim])}")


def _names(heading: list[str]) -> list[str]:
    return [re.sub("(mm|px|pixels)$", "", plain_heading(cell)) for cell in heading]


def _axis_names(heading: list[str], ndim: int) -> str | None:
    """Return "xyz", "ras" or "lps" if the header row has columns with those names, else None."""
    return next((axes for axes in _AXIS_NAMES if set(axes[:ndim]) <= set(_names(heading))), None)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+.,\deE]+", cell))


def _table_with_heading(path: Path, rows: list[Row], ndim: int) -> _Table | None:
    for index, (_, heading) in enumerate(rows[:TOP_ROWS]):
        names, axes = _names(heading), _axis_names(heading, ndim)
        if axes is None:
            continue
        if repeated := [axis for axis in axes[:ndim] if names.count(axis) > 1]:
            raise InputError(
                f"{path}: more than one column is named {repeated[0]}; rename the extra ones"
            )
        columns = [names.index(axis) for axis in axes[:ndim]]
        width = max(column for column, cell in enumerate(heading) if cell) + 1
        body = []
        for line, row in rows[index + 1 :]:
            coordinates = [row[column] for column in columns if column < len(row)]
            if row[0].startswith("#") and not any(map(_is_number, coordinates)):
                continue
            if any(row[len(heading) :]) or len(coordinates) < ndim:
                raise InputError(
                    f"{path}, line {line}: {len(row)} cells, but the header has {len(heading)}; "
                    "if a cell contains the separator, put quotes around it"
                )
            width = max(width, *(column + 1 for column, cell in enumerate(row) if cell))
            body.append((line, row))
        if not body:
            raise InputError(f"{path} lists no points")
        padded = [(line, (row + [""] * width)[:width]) for line, row in body]
        return _Table(heading[:width], axes, columns, padded)
    return None
