"""A classifier's report: the results per class, the confusion matrix and the worst mistakes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stn._base.files import save_figure, write_table
from stn.tasks._figures import displayable_names, draw_examples, families_for
from stn.tasks.base import Results

log = logging.getLogger(__name__)

# The table of per-class results in the log has at most this many rows. If there are more classes
# than this, confusion.png also omits the class names. The limit does not apply to the CSV files.
_MAX_LISTED_CLASSES = 40
_MAX_MATRIX_CLASSES = 2000


def write(results: Results, names: Sequence[str], folder: Path) -> list[dict[str, Any]]:
    """Write the report files, log the results per class, and return the rows of per_class.csv."""
    true, predicted = (results.details[key].numpy().ravel() for key in ("target", "predicted"))
    rows = _per_class(true, predicted, names)
    write_table(folder / "per_class.csv", [list(rows[0]), *(list(row.values()) for row in rows)])
    _log_classes(rows)
    write_mistakes(results, names, folder)
    if len(names) > _MAX_MATRIX_CLASSES:
        log.info("The confusion matrix is skipped: there are over %d classes", _MAX_MATRIX_CLASSES)
        return rows
    matrix = np.zeros((len(names), len(names)), dtype=np.int64)
    np.add.at(matrix, (true, predicted), 1)
    table = [[name, *row] for name, row in zip(names, matrix.tolist(), strict=True)]
    write_table(folder / "confusion.csv", [["true \\ predicted", *names], *table])
    _draw_confusion(matrix, names, folder / "confusion.png")
    return rows


def _per_class(
    true: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> list[dict[str, Any]]:
    counts = (
        np.bincount(x, minlength=len(names)).tolist()
        for x in (true, predicted, true[true == predicted])
    )
    return [
        {
            "class": name,
            "samples": samples,
            "recall": _ratio(correct, samples),
            "precision": _ratio(correct, predictions),
            "f1": _ratio(2 * correct, samples + predictions),
        }
        for name, samples, predictions, correct in zip(names, *counts, strict=True)
    ]


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def write_mistakes(results: Results, names: Sequence[str], folder: Path) -> None:
    """List the worst misclassified samples in mistakes.csv, and draw them in mistakes.png."""
    rows, titles, shown = [], [], displayable_names(names)
    for position, *_ in results.worst:
        pair = [results.details[key][position].tolist() for key in ("target", "predicted")]
        confidence = float(results.details["confidence"][position])
        true, predicted = (" ".join(names[label] for label in labels) for labels in pair)
        rows.append([results.names[position], true, predicted, round(confidence, 6)])
        true, predicted = (" ".join(shown[label] for label in labels) for labels in pair)
        titles.append(f"true: {true[:16]}\ngot: {predicted[:12]} ({confidence:.0%})")
    write_table(folder / "mistakes.csv", [["sample", "label", "predicted", "confidence"], *rows])
    draw_examples([example.input for example in results.worst], titles, folder / "mistakes.png")


def _log_classes(rows: list[dict[str, Any]]) -> None:
    if len(rows) > _MAX_LISTED_CLASSES:
        log.info("The %d classes with the lowest recall:", _MAX_LISTED_CLASSES)
        rows = sorted(rows, key=lambda row: 2 if row["recall"] is None else row["recall"])
    rows = rows[:_MAX_LISTED_CLASSES]
    width = max(5, *(len(row["class"]) for row in rows))
    log.info("%s", f"{'class':{width}}  samples   recall precision       f1")
    for row in rows:
        cells = ("-" if row[k] is None else f"{row[k]:.2%}" for k in ("recall", "precision", "f1"))
        log.info(
            "%s",
            "{:{}}  {:7,} {:>8} {:>9} {:>8}".format(row["class"], width, row["samples"], *cells),
        )


def _draw_confusion(matrix: np.ndarray, names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    side = min(12.0, 3 + 0.35 * len(names))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _MAX_LISTED_CLASSES:
        labels = [name[:24] for name in displayable_names(names)]
        style: dict[str, Any] = {"parse_math": False, "family": families_for("".join(labels))}
        angle = 90 if max(map(len, labels)) > 3 else 0
        axes.set_xticks(range(len(names)), labels, rotation=angle, **style)
        axes.set_yticks(range(len(names)), labels, **style)
        for row, column in zip(*matrix.nonzero(), strict=True):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", c=color, size=8)
    save_figure(figure, path)
