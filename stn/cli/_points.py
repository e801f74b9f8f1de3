"""Reads CSV files of points, and transforms the points with an alignment.

Columns that do not hold coordinates are copied to the output file.
"""

import itertools
import logging
import math
import re
from collections import UserString
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn._base.files import atomic_write, read_text, write_rows
from stn.data.columns import Cells
from stn.data.csv_rows import TOP_ROWS, Row, split_rows
from stn.data.names import plain_heading
from stn.registration import Alignment
from stn.registration._grid import VoxelGrid, apply_matrix, identity
from stn.registration._itk import to_itk
from stn.registration._storage import MILLIMETERS, is_calibrated

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".txt", ".fcsv")
_AXIS_NAMES = ("xyz", "ras", "lps")  # 3D Slicer names its columns "r,a,s" or "l,p,s".
_INDEX_UNITS = ("px", "pix", "pixel", "pixels", "vox", "voxel", "voxels", "index")
_COORDINATE = re.compile(f"([xyzraslp])({'|'.join([*_INDEX_UNITS, *MILLIMETERS])})?")
_COMMENT_MARK = re.compile(r"^#\s*(columns\s*=\s*)?")
# A point counts as far outside a scan if its distance from the scan along some axis is more than
# this fraction of the scan's length along that axis.
_MARGIN = 0.1


class _Table(NamedTuple):
    heading: list[str]
    axes: str
    columns: list[int]  # The indices of the columns that hold x, y[, z].
    rows: list[Row]


def transform_table(
    source: Path, target: Path, alignment: Alignment, lps: bool, encoding: str
) -> None:
    """Read the points in the file `source`, transform them, and write them to the file `target`.

    The points are mapped from the moving scan's world coordinates to those of the fixed scan.
    """
    text = read_text(source, encoding, "encoding")
    table = _read(source, text, alignment.ndim)
    lps = _is_lps(source, text, table, lps)
    fixed, moving = alignment._grids["fixed"], alignment._grids["moving"]
    points = apply_matrix(_to_world(source, table, moving or fixed, lps), _numbers(source, table))
    if moving:
        _check_near(source, points, moving)
    mapped = alignment.to_fixed(points)
    if fixed and not moving:
        _check_near(source, mapped, fixed)
    results = apply_matrix(_to_world(source, table, fixed or moving, lps).inverse(), mapped)
    heading, rows = table.heading, [list(map(_unchanged, row)) for _, row in table.rows]
    for row, point in zip(rows, results, strict=True):
        for column, value in zip(table.columns, point.tolist(), strict=True):
            row[column] = "" if math.isnan(value) else round(value, 8) + 0.0
    is_inexact = alignment.inverse()._inverse_errors(points, mapped) > 0
    is_slicer = target.suffix.lower() == ".fcsv"
    if is_inexact.any():
        if is_slicer:
            raise InputError(
                "some points have no exact match, and a .fcsv file has no column to mark them in; "
                "write a .csv file instead"
            )
        heading = [*heading, "inexact"]
        rows = [[*row, int(flag)] for row, flag in zip(rows, is_inexact.tolist(), strict=True)]
        log.warning("Warning: the points with no exact match have a 1 in the column 'inexact'")
    with atomic_write(target) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        # For a .fcsv file, copy the comments at the top of `source`, because they name the columns
        # and the coordinate system.
        if is_slicer:
            comments = itertools.takewhile(lambda line: line[:1] == "#", text.splitlines())
            file.writelines(f"{line}\r\n" for line in comments)
        write_rows(file, rows if is_slicer else [list(map(_unchanged, heading)), *rows])


def read_landmarks(path: Path, grid: VoxelGrid) -> Tensor:
    """Return the points in a file, in the world coordinates of `grid`."""
    text = read_text(path, "utf-8", None)
    table = _read(path, text, grid.ndim)
    lps = _is_lps(path, text, table, _stated_system(text) == "LPS")
    return apply_matrix(_to_world(path, table, grid, lps), _numbers(path, table))


def _numbers(path: Path, table: _Table) -> Tensor:
    cells = Cells([tuple(row[column] for column in table.columns) for _, row in table.rows])
    return torch.from_numpy(cells.numbers(lambda index: f"{path}, line {table.rows[index][0]}"))


def _stated_system(text: str) -> str | None:
    found = re.search(r"CoordinateSystem *= *(\w+)", text)
    return {"0": "RAS", "1": "LPS", "2": "IJK"}.get(found[1], found[1]) if found else None


def _is_lps(path: Path, text: str, table: _Table, lps: bool) -> bool:
    """Return whether the points are in ITK's LPS coordinates.

    Raise an error if the `lps` option conflicts with the coordinate system that the file states.
    """
    stated = _stated_system(text)
    if stated == "IJK":
        raise InputError(f"{path} holds voxel indices; save its points in RAS or LPS millimeters")
    if lps and (table.axes == "ras" or stated == "RAS"):
        raise InputError(f"{path} says that its points are in RAS; remove lps=true")
    if table.axes == "lps" or (stated == "LPS" and path.suffix.lower() == ".fcsv"):
        log.info("The points in %s are in LPS, and so are the results", path)
        return True
    if stated == "LPS" and not lps:
        raise InputError(f"{path} says that its points are in LPS, so add lps=true")
    return lps


def _to_world(path: Path, table: _Table, grid: VoxelGrid | None, lps: bool) -> Tensor:
    """Return the matrix from the table's coordinates, in their units, to the world of `grid`."""
    ndim = len(table.columns)
    grid = grid or VoxelGrid((1,) * ndim, identity(ndim))
    is_image, scale = grid.world == "pixels", identity(ndim)
    units = [_name_and_unit(table.heading[column])[1] for column in table.columns]
    for axis, unit in enumerate(units):
        name = table.heading[table.columns[axis]]
        if unit in _INDEX_UNITS and not is_image:
            raise InputError(
                f"{path}: the column {name!r} holds pixel indices, but the alignment is in "
                "millimeters; convert the points with the scan's affine matrix, or, if ITK files "
                "refer to an image, pass that image as fixed="
            )
        if unit in MILLIMETERS and is_image and not is_calibrated(grid):
            raise InputError(
                f"{path}: the column {name!r} is in {unit}, but the images have no OME or ImageJ "
                "pixel size; give the points in pixels"
            )
        if unit:
            scale[axis, axis] = MILLIMETERS.get(unit) or grid.spacing[-1 - axis]
    # `lps` means that the points are in ITK's coordinates. For an ordinary image (`is_image`), they
    # differ from the grid's world coordinates only in their unit. If a column heading states the
    # unit, `scale` already converts that unit, so ignore `lps` in that case.
    return to_itk(grid).inverse() @ scale if lps and not (is_image and any(units)) else scale


def _check_near(path: Path, points: Tensor, grid: VoxelGrid) -> None:
    """Raise if every point lies far outside `grid`, which suggests a wrong coordinate system."""
    normalized = apply_matrix(grid.normalized_to_world.inverse(), points).flip(-1)
    in_plane = [axis for axis in range(grid.ndim) if axis != grid.slice_axis]
    distances = normalized[normalized.isfinite().all(-1)][:, in_plane].abs().amax(-1)
    if len(distances) and distances.min() > 1 + 2 * _MARGIN:
        if grid.world != "pixels":
            expected = "RAS millimeters, or LPS millimeters with lps=true, and not voxel indices"
        elif is_calibrated(grid):
            expected = "millimeters, unless the columns have names such as x_px or x_um"
        else:
            expected = "pixel indices, or ITK's coordinates with lps=true"
        raise InputError(
            f"all the points in {path} lie far outside the scan ({grid}); they must be in "
            f"{expected}; for points of the fixed scan, use inverse=true"
        )


def _unchanged(cell: str) -> object:
    """Wrap a signed number in `UserString`, and return any other cell as it is.

    `write_rows` escapes strings that a spreadsheet could run as formulas, such as "-1+A1".
    That would also change a plain number with a sign. The wrapper prevents this, because
    `write_rows` does not escape a `UserString`.
    """
    is_number = re.fullmatch(r"[-+]([\d.,' ]*\d\.?([eE][-+]?\d+)? ?%?|[iI]nf)", cell)
    return UserString(cell) if is_number else cell


def _read(path: Path, text: str, ndim: int) -> _Table:
    """Parse a table of points. Without a header row, every column must be a coordinate."""

    def is_point(row: list[str]) -> bool:
        return len(row) == ndim and all(_is_number(cell.strip()) for cell in row)

    rows = split_rows(
        path, text, lambda row: is_point(row) or bool(_axis_names(row, ndim)), "\t;|, "
    )
    if table := _table_with_heading(path, rows, ndim):
        return table
    rows = [(line, row) for line, row in rows if not row[0].startswith("#")]
    if rows and all(is_point(row) for _, row in rows):
        return _Table(list("xyz"[:ndim]), "xyz", list(range(ndim)), rows)
    raise InputError(f"{path}: expected columns named {', '.join('xyz'[:ndim])}")


def _name_and_unit(cell: str) -> tuple[str, str | None]:
    """Split a heading such as "X (mm)" into its axis and its unit.

    If the heading does not name a coordinate, return `("", None)`.
    """
    found = _COORDINATE.fullmatch(plain_heading(_COMMENT_MARK.sub("", cell)))
    return (found[1], found[2]) if found else ("", None)


def _names(heading: list[str]) -> list[str]:
    return [_name_and_unit(cell)[0] for cell in heading]


def _uncommented(heading: list[str], width: int) -> list[str]:
    """Remove the comment mark that numpy and 3D Slicer put before a header row.

    `width` is the number of cells in the first data row. A header that numpy wrote may use a
    different separator than the data rows do. So if the header does not have `width` cells, it is
    split at spaces, commas and semicolons instead, provided that this gives `width` cells.
    """
    if not heading[0].startswith("#") or (heading[0] == "#" and len(heading) == width):
        return heading
    words = re.split(r"[\s,;]+", _COMMENT_MARK.sub("", " ".join(heading)).strip())
    if len(heading) != width and len(words) == width:
        return words
    return [_COMMENT_MARK.sub("", heading[0]) or "#", *heading[1:]]


def _axis_names(heading: list[str], ndim: int) -> str | None:
    """Return "xyz", "ras" or "lps" if the header row has columns with those names, else None."""
    return next((axes for axes in _AXIS_NAMES if set(axes[:ndim]) <= set(_names(heading))), None)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+.,\deE]+", cell))


def _table_with_heading(path: Path, rows: list[Row], ndim: int) -> _Table | None:
    for index, (_, heading) in enumerate(rows[:TOP_ROWS]):
        following = next((row for _, row in rows[index + 1 :] if row[0][:1] != "#"), heading)
        heading = _uncommented(heading, len(following))
        # Pad the header with empty cells, because 3D Slicer's data rows are longer than its header.
        if path.suffix.lower() == ".fcsv":
            heading += [""] * (len(following) - len(heading))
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
