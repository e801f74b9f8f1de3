"""Parsing the raw targets of a dataset as class names, text or numbers, for any file format."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from stn._base.errors import InputError, first_line, list_briefly
from stn.data.names import normalized_name, plain_heading

Where = Callable[[int], str]  # Maps a sample's index to its location, for error messages.

FOR_NUMBERS = "to predict numbers, set task=regression"

# The texts that spreadsheets, numpy and databases write for a missing value.
_NO_VALUE = re.compile(r"|#N/A|#[A-Z/0]+[!?]|NaN|nan|n/a|N/A|<NA>|NULL")
# For each decimal mark ("." or ","), the pattern of a valid number. A number may have thousands
# separators, which are removed before `float` parses it.
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_TO_FLOAT_SYNTAX = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})


@dataclass
class Column:
    """The target values of all samples, for data such as arrays that needs no text parsing.

    Attributes:
        items: One value for each sample: a number, an array or a string. All values are None if the
            data has no labels.
        headings: The column names, if each value consists of named columns.
        classes: The class names, if the data set provides names for its integer labels.
    """

    items: Any
    headings: Sequence[str] = ()
    classes: Sequence[Any] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.items[index]

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        if hasattr(self.items, "__array__"):
            return np.asarray(self.items)
        return np.stack([np.asarray(self[i]) for i in range(len(self))])

    def text(self, index: int) -> str | None:
        """Return one sample's label as a string, or None if the sample has no label."""
        if (value := self[index]) is None or isinstance(value, str):
            return value
        parts = np.asarray(value).ravel().tolist()
        if len(parts) != 1 or not isinstance(parts[0], str | bytes | int):
            raise ValueError(
                f"expected the label to be a single string or integer, got {parts[:4]}"
            )
        return parts[0].decode() if isinstance(parts[0], bytes) else str(parts[0])

    def labels(self, where: Where) -> list[str]:
        """Return the class name of each sample. `where` gives a sample's location for errors."""
        try:
            stored = np.asarray(self)
            rows: np.ndarray = stored.reshape(len(self), -1)
            if rows.shape[1] > 1:
                if stored.ndim > 2 or not (np.isin(rows, (0, 1)).all() and all(rows.sum(1) == 1)):
                    raise ValueError(f"labels of shape {stored.shape} must be one-hot")
                rows = rows.argmax(1)
            if rows.dtype.kind not in "biufSU" or (rows != rows).any():
                raise ValueError("labels must be whole numbers or text")
            distinct, inverse = np.unique(rows.ravel(), return_inverse=True)
            names = [_label(value) for value in distinct.tolist()]
        except (TypeError, ValueError) as error:
            raise InputError(f"{where(0)}: {first_line(error)}; {FOR_NUMBERS}") from error
        return [names[position] for position in inverse.tolist()]

    def numbers(self, where: Where) -> np.ndarray:
        """Return the values as float64 of shape (samples, columns), with NaN for missing values."""
        try:
            return np.asarray(self).astype(np.float64).reshape(len(self), -1)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{where(0)}: expected equally many numbers for each sample, and no text "
                f"({first_line(error)})"
            ) from error

    def holds_numbers(self, position: int) -> bool:
        """Return True, because every column of an array is assumed to be numeric."""
        return True

    def only(self, positions: Sequence[int]) -> Self:
        """Return a copy that has only the columns at these positions."""
        items = np.asarray(self).reshape(len(self), -1)[:, positions]
        return replace(self, items=items, headings=[self.headings[i] for i in positions])

    def positions_of(self, wanted: Sequence[str]) -> list[int] | None:
        """Return the positions of the columns with the `wanted` headings, or None if any is absent.

        If the headings don't match exactly, they are compared again while ignoring letter case,
        spaces and punctuation.
        """
        for normalize in (str, plain_heading):
            position_of = {normalize(heading): i for i, heading in enumerate(self.headings)}
            found = [position_of.get(normalize(name), -1) for name in wanted]
            if found and -1 not in found and len(set(found)) == len(found):
                return found
        return None

    def named(self, wanted: Sequence[str], source: str) -> Self:
        """Select and order the columns to match `wanted`, the headings that a model was trained on.

        A missing heading normally raises an `InputError`. But if this data has at most one heading,
        the columns are returned unchanged instead. They are also returned unchanged if `wanted`
        holds only automatically generated headings, such as `value_0` or `x0`.
        """
        if positions := self.positions_of(wanted):
            return self.only(positions)
        numbered = all(re.fullmatch(r"value(_\d+)?|[xy]?\d+", name) for name in wanted)
        if wanted and len(self.headings) > 1 and not numbered:
            raise InputError(
                f"the model was trained on the columns {list_briefly(wanted)}, but {source} has "
                f"{list_briefly(self.headings)}; rename its columns to match"
            )
        return self


class Cells(Column):
    """The unparsed targets from a CSV file. Each sample has one string, or a tuple of strings."""

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return np.array(self.items, object)

    def labels(self, where: Where) -> list[str]:
        """Return each sample's cell as a class name, and reject empty or missing labels."""
        if isinstance(self[0], tuple):
            raise InputError(
                "data.target_columns selects numeric targets, but this task needs classes; "
                "to predict classes, use data.label_column instead; " + FOR_NUMBERS
            )
        labels = list(map(cell_as_label, self.items))
        for index, label in enumerate(labels):
            if not label:
                raise InputError(
                    f"{where(index)}: the label is empty; fill it in, or remove the row"
                )
            if _NO_VALUE.fullmatch(label):
                raise InputError(
                    f"{where(index)}: the label '{label}' marks a missing value; remove the row, "
                    "or rename the class if this really is a class name"
                )
        return labels

    def holds_numbers(self, position: int) -> bool:
        """Return whether at least half of a column's non-missing cells are numbers.

        Only the first 200 rows are checked.
        """
        cells = [
            row[position] for row in self.items[:200] if not _NO_VALUE.fullmatch(row[position])
        ]
        count = sum(any(_number(cell, mark) is not None for mark in ".,") for cell in cells)
        return 2 * count >= len(cells)

    def numbers(self, where: Where) -> np.ndarray:
        """Parse the cells into an array of shape (samples, columns), with NaN for missing values.

        Each column uses one decimal mark: a point or a comma. Some columns can be read either way,
        as with "1,234". Such a column is read with the mark that the other columns use. If they
        don't decide the mark and the column has a comma, an `InputError` is raised.
        """
        columns = np.asarray(self).reshape(len(self), -1).T.tolist()
        marks = [_valid_decimal_marks(cells, where) for cells in columns]
        required = {allowed for allowed in marks if len(allowed) == 1}
        for position, cells in enumerate(columns):
            commas = [i for i, cell in enumerate(cells) if "," in cell]
            if len(marks[position]) == 2 and commas and len(required) != 1:
                raise InputError(
                    f"{where(commas[0])}: the comma in '{cells[commas[0]]}' may mark decimals or "
                    "thousands; save the numbers with a decimal point and without thousands "
                    "separators"
                )
            if len(marks[position]) == 2:
                marks[position] = "," if "," in required else "."
        columns_and_marks = zip(columns, marks, strict=True)
        return np.array(
            [[_number(cell, mark) for cell in cells] for cells, mark in columns_and_marks]
        ).T


class FolderNames(Cells):
    """Labels that are the names of the class folders that contain the files."""

    def text(self, index: int) -> None:
        """Return None, because a folder name is a class, not a transcription of an image's text."""
        return None

    def labels(self, where: Where) -> list[str]:
        """Return the folder names unchanged."""
        return list(self.items)


def cell_as_label(text: str) -> str:
    """Normalize a label's whitespace, its Unicode encoding of accents, and its number format.

    Spreadsheets, pandas and numpy may write the label 3 as 3.0, 3,00 or 3.000e+00. All become "3".
    """
    label = " ".join(normalized_name(text).split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _label(value: str | bytes | float) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.7g}"
    return normalized_name(value.decode() if isinstance(value, bytes) else str(value))


@functools.lru_cache(2**16)
def _number(cell: str, mark: str) -> float | None:
    """Parse a cell as a number with the decimal mark `mark`.

    Return NaN if the cell marks a missing value, and None if it is not a valid number.
    """
    text = cell.translate(_PLAIN_SIGNS)
    if _NUMBER[mark].fullmatch(text):
        return float(text.translate(_TO_FLOAT_SYNTAX[mark]))
    return np.nan if _NO_VALUE.fullmatch(cell) else None


def _valid_decimal_marks(cells: Sequence[str], where: Where) -> str:
    """Return the decimal marks ("." and/or ",") with which every cell parses as a number."""
    marks = "".join(m for m in ".," if all(_number(cell, m) is not None for cell in cells))
    if not marks:
        bad = ([i for i, cell in enumerate(cells) if _number(cell, m) is None] for m in ".,")
        at = min(bad, key=len)[0]
        raise InputError(
            f"{where(at)}: '{cells[at]}' is not a number like the others in its column; correct "
            "the cell"
        )
    return marks
