"""Splitting the text of a CSV file into rows, with automatic detection of the separator."""

import csv
import io
from collections.abc import Callable
from pathlib import Path

from stn._base.errors import InputError

TOP_ROWS = 50  # The separator and the header row are detected from this many rows at the top.

Row = tuple[int, list[str]]  # A row's line number in the file, and its cells.


def split_rows(
    path: Path,
    text: str,
    is_expected: Callable[[list[str]], bool],
    separators: str = ",;\t|",
    strict: bool = True,
) -> list[Row]:
    """Split CSV text into rows, and return the non-blank rows with their line numbers.

    Args:
        path: The file, for error messages.
        text: The content of the file.
        is_expected: A function that tells whether a list of cells is a plausible row of this table.
            The separator that gives the largest number of plausible rows is chosen. In a tie, the
            separator that occurs most often in the text is chosen.
        separators: The separators to try.
        strict: Whether a misplaced quote is an error.
    """
    top = "\n".join(text[: csv.field_size_limit()].splitlines()[:TOP_ROWS])

    def score(separator: str) -> tuple[int, int]:
        rows = csv.reader(io.StringIO(top), delimiter=separator, skipinitialspace=True)
        # The second number breaks ties. Make it 0 for the space character, because spaces also
        # occur as padding in tables that use another separator.
        return sum(map(is_expected, rows)), 0 if separator == " " else top.count(separator)

    separator, lines = max(separators, key=score), io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    rows, start = [], 1
    try:
        for row in reader:
            # A stray opening quote raises no error if a later cell happens to end with a quote. All
            # rows between the two quotes then become one cell. Detect this case by looking for
            # whole rows inside a cell.
            inner = [line.split(separator) for cell in row for line in cell.splitlines()[1:]]
            if any(len(cells) >= len(row) and is_expected(cells) for cells in inner):
                raise csv.Error("the quoted text extends over later rows of the table")
            rows.append((start, [cell.strip().strip("\ufeff\u200b\0") for cell in row]))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a quote opens here and doesn't close at the end of its cell "
            f"({error}); put the whole cell in quotes, and double each quote inside it, as in "
            '"""Yes,"" he said"'
        ) from error
    return [(line, row) for line, row in rows if any(row)]
