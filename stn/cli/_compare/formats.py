"""Writes a table as plain text, Markdown or LaTeX, and escapes special characters in its cells."""

import re
from collections.abc import Callable

from stn.cli._compare.table import Table

# Some Markdown dialects do not support backslash escapes for the characters `&<>~$`. These
# characters are therefore written as HTML entities.
_MARKDOWN = str.maketrans(
    {mark: f"\\{mark}" for mark in "\\`*_[]|"} | {mark: f"&#{ord(mark)};" for mark in "&<>~$"}
)
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    # Put `[` and `*` in braces. At the start of a table row, LaTeX would otherwise read them as
    # part of the `\\` command that ends the previous row.
    | {mark: f"{{{mark}}}" for mark in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",  # The default text font has no straight double quote.
        "±": r"$\pm$",
    }
)


def printable(text: str) -> str:
    """Replace line breaks and other control characters with their Python escapes."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def _aligned(table: Table, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the escaped headings and rows, padded so that the columns line up."""
    rows = [[escape(printable(cell)) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.ljust(width) if index < table.text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]


def _as_text(table: Table) -> str:
    lines = ["  ".join(row) for row in _aligned(table, str)]
    return "\n".join([*lines, "", *map(printable, table.notes)]).rstrip() + "\n"


def _escape_markdown(text: str) -> str:
    return text.translate(_MARKDOWN)


def _as_markdown(table: Table) -> str:
    headings, *rows = _aligned(table, _escape_markdown)
    rule = [
        "-" * (len(cell) - 1) + ("-" if index < table.text_columns else ":")
        for index, cell in enumerate(headings)
    ]
    lines = [f"| {' | '.join(row)} |" for row in (headings, rule, *rows)]
    notes = [f"\n{_escape_markdown(printable(note))}" for note in table.notes]
    return "\n".join([*lines, *notes, ""])


def _escape_latex(text: str) -> str:
    # TeX would join two hyphens into a dash, and two commas into a quotation mark. Inserting `{}`
    # between them prevents that.
    escaped = re.sub(r"([-,])(?=\1)", r"\1{}", text.translate(_LATEX))
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def _as_latex(table: Table) -> str:
    """Return a LaTeX `tabular` environment, with the table's notes above it as LaTeX comments."""
    headings, *rows = (" & ".join(row) + r" \\" for row in _aligned(table, _escape_latex))
    alignment = ("l" * table.text_columns).ljust(len(table.headings), "r")
    notes = [r"This table needs \usepackage{booktabs}.", *map(printable, table.notes)]
    return "\n".join(
        [
            *(f"% {note}" for note in notes),
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", headings, r"\midrule", *rows, r"\bottomrule"),
            "\\end{tabular}\n",
        ]
    )


# Maps each format to a function that renders the table, and to the name of the output file. The
# name is None if the table is not saved.
FORMATS: dict[str, tuple[Callable[[Table], str], str | None]] = {
    "text": (_as_text, None),
    "markdown": (_as_markdown, "compare.md"),
    "latex": (_as_latex, "compare.tex"),
}
