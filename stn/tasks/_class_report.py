"""Results per class, the confusion matrix and the worst mistakes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stn._base.files import save_figure, write_table
from stn.tasks._figures import draw_examples, families_for, legible
from stn.tasks.base import Results

log = logging.getLogger(__name__)

_LISTED_CLASSES = 40  # more are in the files only
_MATRIX_CLASSES = 2000


def write(results: Results, names: Sequence[str], folder: Path) -> list[dict[str, Any]]:
    """Write the files, print the table, and return the rows of per_class.csv."""
    true, predicted = (results.details[key].numpy().ravel() for key in ("target", "predicted"))
    rows = _per_class(true, predicted, names)
    write_table(folder / "per_class.csv", [list(rows[0]), *(list(row.values()) for row in rows)])
    _log_classes(rows)
    write_mistakes(results, names, folder)
    if len(names) > _MATRIX_CLASSES:
        log.info("No confusion matrix is made for over %d classes", _MATRIX_CLASSES)
        return rows
    matrix = np.zeros((len(names), len(names)), dtype=np.int64)
    np.add.at(matrix, (true, predicted), 1)
    table = [[name, *row] for name, row in zip(names, matrix.tolist(), strict=True)]
    write_table(folder / "confusion.csv", [["true \\ predicted", *names], *table])
    _draw_confusion(matrix, names, folder / "confusion.png")
    return rows


def _per_class(true: np.ndarray, got: np.ndarray, names: Sequence[str]) -> list[dict[str, Any]]:
    counts = (np.bincount(x, minlength=len(names)).tolist() for x in (true, got, true[true == got]))
    return [
        {
            "class": name,
            "samples": samples,
            "recall": _ratio(right, samples),
            "precision": _ratio(right, chosen),
            "f1": _ratio(2 * right, samples + chosen),
        }
        for name, samples, chosen, right in zip(names, *counts, strict=True)
    ]


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def write_mistakes(results: Results, names: Sequence[str], folder: Path) -> None:
    rows, titles, shown = [], [], legible(names)
    for at, *_ in results.worst:
        pair = [results.details[key][at].tolist() for key in ("target", "predicted")]
        confidence = float(results.details["confidence"][at])
        true, got = (" ".join(names[label] for label in labels) for labels in pair)
        rows.append([results.names[at], true, got, round(confidence, 6)])
        true, got = (" ".join(shown[label] for label in labels) for labels in pair)
        titles.append(f"true: {true[:16]}\ngot: {got[:12]} ({confidence:.0%})")
    write_table(folder / "mistakes.csv", [["sample", "label", "predicted", "confidence"], *rows])
    draw_examples([example.input for example in results.worst], titles, folder / "mistakes.png")


def _log_classes(rows: list[dict[str, Any]]) -> None:
    if len(rows) > _LISTED_CLASSES:
        log.info("The %d classes with the lowest recall:", _LISTED_CLASSES)
        rows = sorted(rows, key=lambda row: 2 if row["recall"] is None else row["recall"])
    rows = rows[:_LISTED_CLASSES]
    width = max(5, *(len(row["class"]) for row in rows))
    log.info("%s", f"{'class':{width}}  samples   recall precision       f1")
    for row in rows:
        shares = ("-" if row[k] is None else f"{row[k]:.2%}" for k in ("recall", "precision", "f1"))
        log.info(
            "%s",
            "{:{}}  {:7,} {:>8} {:>9} {:>8}".format(row["class"], width, row["samples"], *shares),
        )


def _draw_confusion(matrix: np.ndarray, names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    side = min(12.0, 3 + 0.35 * len(names))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _LISTED_CLASSES:
        labels = [name[:24] for name in legible(names)]
        style: dict[str, Any] = {"parse_math": False, "family": families_for("".join(labels))}
        turn = 90 if max(map(len, labels)) > 3 else 0
        axes.set_xticks(range(len(names)), labels, rotation=turn, **style)
        axes.set_yticks(range(len(names)), labels, **style)
        for row, column in zip(*matrix.nonzero(), strict=True):
            color = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", c=color, size=8)
    save_figure(figure, path)
