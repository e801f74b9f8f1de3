"""Reading a CSV file that lists images and their targets, such as one saved by a spreadsheet."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stn._base.errors import InputError, list_briefly, unknown
from stn._base.files import FORMULA_PREFIXES, read_text
from stn.data.columns import cell_as_label
from stn.data.csv_rows import TOP_ROWS, Row, split_rows
from stn.data.names import person_heading, plain_heading
from stn.data.readers import is_sample, reader_for
from stn.data.samples import SPLITS, Samples, split_named
from stn.data.sources.files import Entry, list_files
from stn.data.sources.table_paths import make_path_finder
from stn.data.spec import DataSpec, Request

# Known column headings, in order of preference. A file's headings are converted to lowercase and
# stripped of spaces and punctuation before they are compared with these.
_PATH = ("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img")
# Headings for the label column. A heading in an earlier tuple is preferred. Headings in the same
# tuple have equal priority.
LABEL_HEADINGS = (
    ("label", "labels"),
    ("class", "classname", "category", "target"),
    ("classid", "labelid"),
    ("text", "transcription"),
)
# Headings for a column that holds file names without their suffix. These headings are tried only if
# no cell ends with an image file suffix.
_ID = ("imageid", "id", "name")
_SPLIT = ("split", "subset", "set", "partition")


@dataclass(frozen=True)
class _Columns:
    """The positions of the relevant columns of a CSV file, and of its first data row."""

    path: int
    targets: dict[str, int]  # Maps each target's heading to its column.
    split: int | None
    first_row: int
    width: int
    group: int | None = None
    person: str | None = None  # The heading of a column that names a patient or subject.


def recognizes(path: Path) -> bool:
    """Return whether `path` is a file that is not an image or scan, and so may be a CSV file."""
    return path.is_file() and not is_sample(path)


def list_samples(file: Path, request: Request) -> Samples:
    """Return the samples that a CSV file lists, with their targets, splits and groups."""
    spec = request.spec
    if request.all_columns and not spec.target_columns and spec.label_column is None:
        spec = spec.model_copy(update={"target_columns": ["all"]})
    rows = read_rows(file, spec)
    try:
        columns = _find_columns([row for _, row in rows[:TOP_ROWS]], request._replace(spec=spec))
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    cells_of_paths = (row[columns.path : columns.path + 1] for _, row in rows[columns.first_row :])
    find = make_path_finder(
        file, spec.image_dir, [name for cell in cells_of_paths for name in cell]
    )
    entries: dict[str, Entry] = {}
    for line, row in rows[columns.first_row :]:
        where = f"{file}, line {line}"
        if any(row[columns.width :]):
            raise InputError(
                f"{where}: more cells than the {columns.width} columns; put quotes around any "
                "path or label that contains the separator"
            )
        row = row + [""] * (columns.width - len(row))
        name = row[columns.path].replace("\\", "/")
        if row[0].startswith("#") and not reader_for(name):
            continue
        if not name:
            raise InputError(f"{where}: the path is empty in {row}; fill it in, or remove the row")
        cells = tuple(row[column] for column in columns.targets.values())
        value = cells if spec.target_columns else next(iter(cells), None)
        split = None if columns.split is None else split_named(row[columns.split])
        if columns.split is not None and split is None:
            raise InputError(f"{where}: {unknown('split', row[columns.split], SPLITS)}")
        group = None if columns.group is None else cell_as_label(row[columns.group]).casefold()
        if group == "":
            raise InputError(
                f"{where}: the group is empty; fill it in, or set data.group_column=null"
            )
        entry = Entry(str(find(name, where)), name, value, split, line, group=group)
        earlier = entries.setdefault(entry.path, entry)
        if earlier is not entry and _split_and_labels(earlier) != _split_and_labels(entry):
            raise InputError(
                f"{where}: {name} has another label or split on line {earlier.line}; remove one "
                "of the two rows"
            )
    # Sort by path, so that reordering the rows in a spreadsheet does not change the splits.
    samples = list_files(file, [entries[path] for path in sorted(entries)], list(columns.targets))
    samples.person_column = columns.person
    return samples


def _split_and_labels(entry: Entry) -> list[str | None]:
    cells = entry.value if isinstance(entry.value, tuple) else [entry.value or ""]
    return [entry.split, *map(cell_as_label, cells)]


def read_rows(file: Path, spec: DataSpec) -> list[Row]:
    """Return the non-blank rows of a CSV file, with their line numbers."""
    text = read_text(file, spec.encoding or "utf-8", "data.encoding")
    rows = split_rows(file, text, _has_path_cell, strict=spec.strict)
    return [(line, list(map(_without_formula_guard, row))) for line, row in rows]


def _has_path_cell(row: list[str]) -> bool:
    return len(row) > 1 and any(map(reader_for, row))


def _columns_under_header(
    heading: list[str], path: int, first_row: int, request: Request
) -> _Columns:
    """Return the positions of the split, group and target columns in the header row `heading`.

    `path` is the position of the column that holds the file paths.
    """
    split, group = _column(heading, _SPLIT), None
    if (name := request.spec.group_column) is not None:
        group = _column(heading, [name])
        if group is None and request.needs_groups:
            raise unknown("data.group_column", name, filter(None, heading))
    targets = _target_columns(heading, request, taken=(path, split, group))
    # Look for a column of patient or subject IDs, which could be used to group the samples. Skip
    # the target columns, unless they come from the setting `target_columns=all`.
    chosen = () if request.spec.target_columns == ["all"] else targets.values()
    person = person_heading(cell for i, cell in enumerate(heading) if i not in (path, *chosen))
    return _Columns(path, targets, split, first_row, len(heading), group, person)


def _find_columns(rows: list[list[str]], request: Request) -> _Columns:
    """Find the header row, if there is one, and the columns of the paths and targets."""
    spec = request.spec
    path_column, label_column = spec.path_column, spec.label_column
    first = next((i for i, row in enumerate(rows) if any(map(reader_for, row))), len(rows))
    path_names = _PATH if path_column is None else [str(path_column)]
    # The header is a row that has a heading for the path column. Search for it upward from the
    # first data row, because a title row further up may also have a cell such as "File".
    for index in reversed(range(first)):
        heading = rows[index]
        if (path := _column(heading, path_names)) is not None:
            return _columns_under_header(heading, path, index + 1, request)
    named = label_column or spec.target_columns or (spec.group_column and request.needs_groups)
    if not (path_column or named) and first < len(rows):
        filled = [i for i, cell in enumerate(rows[first]) if cell]
        paths = [i for i in filled if reader_for(rows[first][i])]
        if len(paths) == 1 and len(filled) <= 2:
            targets = dict(zip(["label"], (i for i in filled if i not in paths), strict=False))
            return _Columns(paths[0], targets, None, first, len(rows[first]))
    # If only one column holds paths, accept it whatever its heading is, even an empty one.
    if not path_column and 0 < first < len(rows):
        paths = [i for i, cell in enumerate(rows[first]) if reader_for(cell)]
        if len(paths) == 1 and len(rows[first - 1]) >= len(rows[first]):
            return _columns_under_header(rows[first - 1], paths[0], first, request)
    for index, heading in enumerate(rows if not path_column and first == len(rows) else ()):
        if (path := _column(heading, _ID)) is not None:
            return _columns_under_header(heading, path, index + 1, request)
    raise InputError(
        f"expected columns headed '{path_column or 'path'}' and '{label_column or 'label'}', got "
        f"{rows[max(first - 1, 0)] if rows else 'an empty file'}; to use other headings, set "
        "data.path_column and data.label_column"
    )


def _target_columns(
    heading: list[str], request: Request, taken: Sequence[int | None]
) -> dict[str, int]:
    """Return a dict from each target column's heading to its position.

    `taken` has the positions of the columns that cannot be targets, such as the path column.
    """
    named, label = request.spec.target_columns, request.spec.label_column
    if named and label is not None:
        raise InputError("set data.target_columns or data.label_column, not both")
    key = "data.target_columns" if named else "data.label_column"
    others = [i for i, cell in enumerate(heading) if cell and i not in taken]
    if named == ["all"] and _column(heading, ["all"]) is None:
        if len({heading[i] for i in others}) < max(len(others), 1):
            raise InputError(
                "data.target_columns=all needs columns with headings, and no heading may be "
                "repeated; give each target column a unique heading"
            )
        return {heading[i]: i for i in others}
    found: dict[str, int] = {}
    for name in named or {label} - {None}:
        if (column := _column(heading, [str(name)])) is None:
            raise unknown(key, name, filter(None, heading))
        if column in found.values():
            raise InputError(f"{key} names '{heading[column]}' twice; list each column once")
        found[str(name)] = column
    if found:
        return found
    for names in (request.label_headings, *LABEL_HEADINGS):
        if tied := [i for name in names for i in others if plain_heading(heading[i]) == name]:
            others = tied
            break
    # Use a patient or subject column as the label only if no other column is left.
    if len(others) > 1:
        others = [i for i in others if not person_heading([heading[i]])] or others
    if len(others) > 1:
        raise InputError(
            "set data.label_column to the column with the labels, or set data.target_columns to "
            "the columns with numbers to predict (or to 'all'); the candidates are: "
            f"{list_briefly([heading[i] for i in others], 20)}"
        )
    return {heading[i]: i for i in others}


def _column(heading: list[str], names: Sequence[str]) -> int | None:
    """Return the position of the first of `names` that is in the header row, or None."""
    # Try an exact match first, because "x+" and "x-" are equal once punctuation is removed.
    if len(names) == 1 and heading.count(names[0]) == 1:
        return heading.index(names[0])
    cells = list(map(plain_heading, heading))
    for name in map(plain_heading, names):
        if cells.count(name) > 1:
            raise InputError(
                f"more than one column is headed '{name}'; rename or remove the others"
            )
        if name in cells:
            return cells.index(name)
    return None


def _without_formula_guard(text: str) -> str:
    # Remove the apostrophe that `stn predict` and spreadsheets put before formula-like text.
    return text[1:] if text[:1] == "'" and text[1:2] in FORMULA_PREFIXES else text
