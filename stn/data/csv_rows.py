"""Splitting the text of a CSV file into rows, whichever separator it was saved with."""

import csv
import io
from collections.abc import Callable
from pathlib import Path

from stn._base.errors import InputError

TOP_ROWS = 50  # searched for the separator and for the heading

Row = tuple[int, list[str]]  # a line's number, and its cells


def split_rows(
    path: Path,
    text: str,
    is_expected: Callable[[list[str]], bool],
    separators: str = ",;\t|",
    strict: bool = True,
) -> list[Row]:
    """Return the rows that aren't blank.

    Args:
        path: the file, for error messages.
        text: its content.
        is_expected: whether some cells look like a row of this kind of table. The separator is the
            one that gives the most such rows, and among equals the most frequent one.
        separators: those to try.
        strict: whether a quote that is out of place is an error.
    """
    top = "\n".join(text[: csv.field_size_limit()].splitlines()[:TOP_ROWS])

    def merit(separator: str) -> tuple[int, int]:
        rows = csv.reader(io.StringIO(top), delimiter=separator, skipinitialspace=True)
        # Spaces also pad the cells of other tables, so their number says nothing.
        return sum(map(is_expected, rows)), 0 if separator == " " else top.count(separator)

    separator, lines = max(separators, key=merit), io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    rows, start = [], 1
    try:
        for row in reader:
            # A stray quote is valid CSV if a later cell happens to end in one.
            inner = [line.split(separator) for cell in row for line in cell.splitlines()[1:]]
            if any(len(cells) >= len(row) and is_expected(cells) for cells in inner):
                raise csv.Error("it takes in the next rows")
            rows.append((start, [cell.strip().strip("\ufeff\u200b\0") for cell in row]))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a quote opens here and doesn't close at the end of its cell "
            f'({error}); put the whole cell in quotes and double those within: """Yes,"" he said"'
        ) from error
    return [(line, row) for line, row in rows if any(row)]
