"""A source's values as labels, text or numbers, so that no task asks where they came from."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from stn._base.errors import InputError, first_line, list_briefly
from stn.data.names import composed, plain_heading

Where = Callable[[int], str]  # a sample's place, for messages

FOR_NUMBERS = "to predict numbers, set task=regression"

# What spreadsheets, numpy and databases write where a value is missing.
_NO_VALUE = re.compile(r"|#N/A|#[A-Z/0]+[!?]|NaN|nan|n/a|N/A|<NA>|NULL")
# `float` does the reading. These say which marks it may be rid of, by the decimal mark.
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_BARE = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})


@dataclass
class Column:
    """Values that are numbers, arrays or text already, as those of arrays and data sets are.

    Attributes:
        items: a value for each sample, or None for each.
        headings: the names of the parts of a value, if they have any.
        classes: the source's own names for its numbered labels, if it has any.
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
        """None if the value is no text about the sample itself."""
        if (value := self[index]) is None or isinstance(value, str):
            return value
        parts = np.asarray(value).ravel().tolist()
        if len(parts) != 1 or not isinstance(parts[0], str | bytes | int):
            raise ValueError(f"expected one text as the label, got {parts[:4]}")
        return parts[0].decode() if isinstance(parts[0], bytes) else str(parts[0])

    def labels(self, where: Where) -> list[str]:
        """The name of each sample's class."""
        try:
            stored = np.asarray(self)
            rows: np.ndarray = stored.reshape(len(self), -1)
            if rows.shape[1] > 1:
                if stored.ndim > 2 or not (np.isin(rows, (0, 1)).all() and all(rows.sum(1) == 1)):
                    raise ValueError(f"labels of shape {stored.shape} must be one-hot")
                rows = rows.argmax(1)
            if rows.dtype.kind not in "biufSU" or (rows != rows).any():
                raise ValueError("labels must be whole numbers or text")
            distinct, places = np.unique(rows.ravel(), return_inverse=True)
            names = [_label(value) for value in distinct.tolist()]
        except (TypeError, ValueError) as error:
            raise InputError(f"{where(0)}: {first_line(error)}; {FOR_NUMBERS}") from error
        return [names[place] for place in places.tolist()]

    def numbers(self, where: Where) -> np.ndarray:
        """(samples, columns) in float64, with NaN where one is missing."""
        try:
            return np.asarray(self).astype(np.float64).reshape(len(self), -1)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{where(0)}: expected equally many numbers for each sample ({first_line(error)})"
            ) from error

    def holds_numbers(self, place: int) -> bool:
        return True

    def only(self, places: Sequence[int]) -> Self:
        """With these of its headed parts."""
        items = np.asarray(self).reshape(len(self), -1)[:, places]
        return replace(self, items=items, headings=[self.headings[i] for i in places])

    def places_of(self, wanted: Sequence[str]) -> list[int] | None:
        """Where the parts with these headings are, however they are spelt, if all are here."""
        for spell in (str, plain_heading):
            place = {spell(heading): i for i, heading in enumerate(self.headings)}
            found = [place.get(spell(name), -1) for name in wanted]
            if found and -1 not in found and len(set(found)) == len(found):
                return found
        return None

    def named(self, wanted: Sequence[str], source: str) -> Self:
        """With the parts that a model was trained on, in its order, if both have names."""
        if places := self.places_of(wanted):
            return self.only(places)
        numbered = all(re.fullmatch(r"value(_\d+)?|[xy]?\d+", name) for name in wanted)
        if wanted and len(self.headings) > 1 and not numbered:
            raise InputError(
                f"the model was trained on the columns {list_briefly(wanted)}, but {source} has "
                f"{list_briefly(self.headings)}; give them the same headings"
            )
        return self


class Cells(Column):
    """Text as spreadsheets spell it: a cell for each sample, or a tuple of cells."""

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return np.array(self.items, object)

    def labels(self, where: Where) -> list[str]:
        if isinstance(self[0], tuple):
            raise InputError(
                "data.target_columns is for numbers, and data.label_column for classes; "
                + FOR_NUMBERS
            )
        labels = list(map(cell_as_label, self.items))
        for index, label in enumerate(labels):
            if not label:
                raise InputError(f"{where(index)}: the label is empty")
            if _NO_VALUE.fullmatch(label):
                raise InputError(
                    f"{where(index)}: the label '{label}' marks a missing value; "
                    "remove the row, or rename the class if it is one"
                )
        return labels

    def holds_numbers(self, place: int) -> bool:
        """Whether at least half of what is in that column is a number."""
        cells = [row[place] for row in self.items[:200] if not _NO_VALUE.fullmatch(row[place])]
        count = sum(any(_number(cell, mark) is not None for mark in ".,") for cell in cells)
        return 2 * count >= len(cells)

    def numbers(self, where: Where) -> np.ndarray:
        """A column has one decimal mark. Where either would do, the other columns may tell."""
        columns = np.asarray(self).reshape(len(self), -1).T.tolist()
        marks = [_marks_of(cells, where) for cells in columns]
        required = {own for own in marks if len(own) == 1}
        for at, cells in enumerate(columns):
            commas = [i for i, cell in enumerate(cells) if "," in cell]
            if len(marks[at]) == 2 and commas and len(required) != 1:
                raise InputError(
                    f"{where(commas[0])}: the comma in '{cells[commas[0]]}' may mark decimals or "
                    "thousands; save the numbers with a decimal point and no other marks"
                )
            if len(marks[at]) == 2:
                marks[at] = "," if "," in required else "."
        each = zip(columns, marks, strict=True)
        return np.array([[_number(cell, mark) for cell in cells] for cells, mark in each]).T


class FolderNames(Cells):
    """The class folder that each file lies in."""

    def text(self, index: int) -> None:
        return None

    def labels(self, where: Where) -> list[str]:
        return list(self.items)


def cell_as_label(text: str) -> str:
    """Spreadsheets, pandas and numpy write the label 3 as 3.0, 3,00 or 3.000e+00."""
    label = " ".join(composed(text).split())
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _label(value: str | bytes | float) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.7g}"
    return composed(value.decode() if isinstance(value, bytes) else str(value))


@functools.lru_cache(2**16)
def _number(cell: str, mark: str) -> float | None:
    text = cell.translate(_PLAIN_SIGNS)
    if _NUMBER[mark].fullmatch(text):
        return float(text.translate(_BARE[mark]))
    return np.nan if _NO_VALUE.fullmatch(cell) else None


def _marks_of(cells: Sequence[str], where: Where) -> str:
    """The decimal marks with which every cell is a number."""
    marks = "".join(m for m in ".," if all(_number(cell, m) is not None for cell in cells))
    if not marks:
        bad = ([i for i, cell in enumerate(cells) if _number(cell, m) is None] for m in ".,")
        at = min(bad, key=len)[0]
        raise InputError(f"{where(at)}: '{cells[at]}' is not a number like the others")
    return marks
