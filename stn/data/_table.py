"""Listing the pictures in a CSV file of paths and labels, as spreadsheets save it."""

import csv
import functools
import io
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stn.data._collection import SPLITS, split_named, tidy
from stn.data._errors import InputError, unknown
from stn.data._files import FORMULA_MARKS, read_text
from stn.data._folder import Entry
from stn.data._pictures import SUFFIXES

# Headings without case, spaces or punctuation, most telling first.
_PATH = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img")
_LABEL = ("label", "labels", "class", "classname", "category", "target")
_SPLIT = ("split", "subset", "set", "partition")
_TOP_ROWS = 50  # searched for the heading
# What spreadsheets, numpy and databases write where a value is missing.
_NO_VALUE = re.compile(r"#N/A|#[A-Z/0]+[!?]|NaN|nan|n/a|N/A|<NA>|NULL")


@dataclass(frozen=True)
class _Columns:
    path: int
    label: int | None
    split: int | None
    first_row: int
    width: int


def list_table(file: Path, path_column: str | None, label_column: str | None) -> list[Entry]:
    """The file's rows. Relative paths start at its folder."""
    rows, columns = _parse(file, path_column, label_column)
    listing = functools.cache(_listing)
    entries: dict[str, tuple[int, Entry]] = {}
    for line, row in rows[columns.first_row :]:
        where = f"{file}, line {line}"
        if any(row[columns.width :]):
            raise InputError(
                f"{where}: more cells than the {columns.width} columns; "
                "put quotes round a path or label that holds the separator"
            )
        row = row + [""] * (columns.width - len(row))
        name = row[columns.path].replace("\\", "/")
        if row[0].startswith("#") and not _names_picture(name):
            continue
        label = None if columns.label is None else _label(row[columns.label])
        if not name or label == "":
            raise InputError(f"{where}: the {'label' if name else 'path'} is empty in {row}")
        if label and _NO_VALUE.fullmatch(label):
            raise InputError(
                f"{where}: the label '{label}' marks a missing value; "
                "remove the row, or rename the class if it is one"
            )
        split = None if columns.split is None else split_named(row[columns.split])
        if columns.split is not None and split is None:
            raise InputError(f"{where}: {unknown('split', row[columns.split], SPLITS)}")
        entry = Entry(str(_locate(file.parent, name, listing)), name, label, split)
        earlier_line, earlier = entries.setdefault(entry.path, (line, entry))
        if (earlier.label, earlier.split) != (label, split):
            raise InputError(f"{where}: {name} has another label or split on line {earlier_line}")
    if not entries:
        raise InputError(f"{file} lists no pictures")
    # Sorted, so that reordering the rows in a spreadsheet doesn't change the splits.
    return sorted((entry for _, entry in entries.values()), key=lambda entry: entry.path)


def _parse(
    file: Path, path_column: str | None, label_column: str | None
) -> tuple[list[tuple[int, list[str]]], _Columns]:
    """The rows that aren't blank, with their line numbers, and what their columns mean."""
    text = read_text(file)
    top = "\n".join(text.splitlines()[:_TOP_ROWS])
    # The separator is the one that sets most picture paths apart from other cells.
    delimiter = max(
        ",;\t|",
        key=lambda mark: (
            sum(
                len(row) > 1 and any(map(_names_picture, row))
                for row in csv.reader(io.StringIO(top[: csv.field_size_limit()]), delimiter=mark)
            )
            + top.count(mark) / (len(top) + 1)
        ),
    )
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_cell(cell) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}") from error
    rows = [(line, row) for line, row in rows if any(row)]
    try:
        return rows, _find_columns([row for _, row in rows[:_TOP_ROWS]], path_column, label_column)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _find_columns(
    rows: list[list[str]], path_column: str | None, label_column: str | None
) -> _Columns:
    first = next((i for i, row in enumerate(rows) if any(map(_names_picture, row))), len(rows))
    path_names = _PATH if path_column is None else [str(path_column)]
    # The heading is the last candidate above the data, since titles may say "File" too.
    for index in reversed(range(first)):
        heading = rows[index]
        path = _column(heading, path_names)
        if path is None:
            continue
        label = _column(heading, _LABEL if label_column is None else [str(label_column)])
        split = _column(heading, _SPLIT)
        if label is None and label_column is not None:
            raise unknown("data.label_column", label_column, filter(None, heading))
        others = [i for i, cell in enumerate(heading) if cell and i not in (path, split)]
        if label is None and len(others) > 1:
            names = ", ".join(heading[i] for i in others)
            raise InputError(f"set data.label_column to the one with the labels, among: {names}")
        if label is None and others:
            label = others[0]
        return _Columns(path, label, split, index + 1, len(heading))
    if path_column is None and label_column is None and first < len(rows):
        filled = [i for i, cell in enumerate(rows[first]) if cell]
        paths = [i for i in filled if _names_picture(rows[first][i])]
        if len(paths) == 1 and len(filled) <= 2:
            label = next((i for i in filled if i not in paths), None)
            return _Columns(paths[0], label, None, first, len(rows[first]))
    raise InputError(
        f"expected columns headed '{path_column or 'path'}' and '{label_column or 'label'}', got "
        f"{rows[max(first - 1, 0)] if rows else 'an empty file'}; "
        "data.path_column and data.label_column set other headings"
    )


def _column(heading: list[str], names: Sequence[str]) -> int | None:
    def plain(text: str) -> str:
        return re.sub(r"[\W_]", "", tidy(text).casefold())

    cells = [plain(cell) for cell in heading]
    for name in map(plain, names):
        if cells.count(name) > 1:
            raise InputError(f"more than one column is headed '{name}'")
        if name in cells:
            return cells.index(name)
    return None


def _names_picture(cell: str) -> bool:
    return os.path.splitext(cell.strip())[1].lower() in SUFFIXES


def _cell(text: str) -> str:
    text = text.strip().strip("\ufeff\u200b\0")
    # `stn predict` and spreadsheets guard what looks like a formula with an apostrophe.
    return text[1:] if text[:1] == "'" and text[1:2] in FORMULA_MARKS else text


def _label(text: str) -> str:
    """Spreadsheets, pandas and numpy write the label 3 as 3.0, 3,00 or 3.000e+00."""
    label = " ".join(tidy(text).split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _listing(folder: Path) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        names.setdefault(tidy(name).casefold(), []).append(name)
    return names


def _locate(folder: Path, name: str, listing: Callable[[Path], dict[str, list[str]]]) -> Path:
    """Find a path that was typed on a system that ignores letter case and accent composition."""
    if os.path.exists(folder / name):
        return folder / name
    found = folder
    for part in Path(name).parts:
        matches = listing(found).get(tidy(part).casefold(), [])
        found /= matches[0] if len(matches) == 1 else part
    return found
