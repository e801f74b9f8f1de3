"""Results per class, the confusion matrix and the worst mistakes."""

import logging
import math
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from stn.data._files import save_figure, write_table
from stn.training._datamodule import DataModule, Prepared
from stn.training._learner import gather

log = logging.getLogger(__name__)

_LISTED_CLASSES = 40  # more are in the files only
_MATRIX_CLASSES = 2000


class Mistake(NamedTuple):
    loss: float
    index: int  # type: ignore[assignment]
    target: list[int]
    predicted: list[int]
    confidence: float
    picture: np.ndarray


class ClassReport(Callback):
    """Counts (true, predicted) pairs over a test, and keeps the mistakes with the highest loss."""

    def __init__(self, data: DataModule, mistakes: int) -> None:
        self.data, self.keep = data, mistakes
        self.pairs: Counter[tuple[int, int]] = Counter()
        self.mistakes: list[Mistake] = []

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Prepared, *_: Any
    ) -> None:
        if outputs is None:
            return
        # A plain label is a sequence of one.
        targets = batch.targets.cpu().view(len(outputs), -1)
        log_odds = outputs.cpu().log_softmax(-1).view(*targets.shape, -1)
        best, predicted = log_odds.max(-1)
        self.pairs.update(
            zip(targets.flatten().tolist(), predicted.flatten().tolist(), strict=True)
        )
        losses = -log_odds.gather(-1, targets[..., None]).sum((1, 2))
        wrong = (predicted != targets).any(1).nonzero().flatten()
        for i in wrong[losses[wrong].argsort(descending=True)[: self.keep]].tolist():
            self.mistakes.append(
                Mistake(
                    float(losses[i]),
                    int(batch.indices[i]),
                    targets[i].tolist(),
                    predicted[i].tolist(),
                    float(best[i].sum().exp()),
                    _picture(batch.inputs[i]),
                )
            )
        self._keep_worst()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        shares = gather((self.pairs, self.mistakes), trainer.world_size)
        self.pairs = sum((pairs for pairs, _ in shares), Counter())
        self.mistakes = [mistake for _, mistakes in shares for mistake in mistakes]
        self._keep_worst()

    def _keep_worst(self) -> None:
        self.mistakes = sorted(self.mistakes, key=lambda m: (-m.loss, m.index))[: self.keep]

    def write(self, folder: Path) -> list[dict[str, Any]]:
        """Write the files, print the tables, and return the rows of per_class.csv."""
        names = self.data.class_names
        rows = self._per_class()
        write_table(folder / "per_class.csv", [list(rows[0]), *(list(r.values()) for r in rows)])
        _log_classes(rows)
        mistakes = [
            [
                self.data.collection.name(m.index),
                self._text(m.target),
                self._text(m.predicted),
                round(m.confidence, 6),
            ]
            for m in self.mistakes
        ]
        write_table(
            folder / "mistakes.csv", [["sample", "label", "predicted", "confidence"], *mistakes]
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the CSV files have the names
            self._draw_mistakes(folder / "mistakes.png")
            if len(names) > _MATRIX_CLASSES:
                log.info("No confusion matrix is made for over %d classes", _MATRIX_CLASSES)
                return rows
            matrix = np.zeros((len(names), len(names)), dtype=np.int64)
            for pair, count in self.pairs.items():
                matrix[pair] = count
            table = [[name, *row] for name, row in zip(names, matrix.tolist(), strict=True)]
            write_table(folder / "confusion.csv", [["true \\ predicted", *names], *table])
            _draw_confusion(matrix, names, folder / "confusion.png")
        return rows

    def _per_class(self) -> list[dict[str, Any]]:
        true: Counter[int] = Counter()
        predicted: Counter[int] = Counter()
        for (target, prediction), count in self.pairs.items():
            true[target] += count
            predicted[prediction] += count
        return [
            {
                "class": name,
                "samples": true[i],
                "recall": _ratio(self.pairs[i, i], true[i]),
                "precision": _ratio(self.pairs[i, i], predicted[i]),
                "f1": _ratio(2 * self.pairs[i, i], true[i] + predicted[i]),
            }
            for i, name in enumerate(self.data.class_names)
        ]

    def _text(self, labels: list[int]) -> str:
        return " ".join(self.data.class_names[label] for label in labels)

    def _draw_mistakes(self, path: Path) -> None:
        from matplotlib.figure import Figure

        across = min(8, max(len(self.mistakes), 2))
        down = max(1, math.ceil(len(self.mistakes) / across))
        figure = Figure(figsize=(1.5 * across, 1.8 * down))
        figure.subplots_adjust(0.01, 0.02 / down, 0.99, 1 - 0.22 / down, 0.1, 0.35)
        if not self.mistakes:
            figure.text(0.5, 0.5, "No mistakes to show", ha="center")
        for place, mistake in enumerate(self.mistakes, start=1):
            axes = figure.add_subplot(down, across, place)
            axes.imshow(mistake.picture, cmap="gray", vmin=0, vmax=1)
            axes.set_axis_off()
            title = (
                f"true: {self._text(mistake.target)[:16]}\n"
                f"got: {self._text(mistake.predicted)[:12]} ({mistake.confidence:.0%})"
            )
            axes.set_title(_drawable(title), fontsize=8, parse_math=False)
        save_figure(figure, path)


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _picture(sample: Tensor) -> np.ndarray:
    """(H, W) or (H, W, 3). Volumes are seen from the front, and other channels side by side."""
    image = (sample.amax(1) if sample.ndim == 4 else sample).clamp(0, 1).cpu().numpy()
    return image.transpose(1, 2, 0).copy() if len(image) == 3 else np.hstack(list(image[:4]))


def _drawable(text: str) -> str:
    return text.encode(errors="replace").decode()  # file names need not be valid Unicode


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


def _draw_confusion(matrix: np.ndarray, names: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    side = min(12.0, 3 + 0.35 * len(names))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= _LISTED_CLASSES:
        labels = [_drawable(name[:24]) for name in names]
        turn = 90 if max(map(len, labels)) > 3 else 0
        axes.set_xticks(range(len(names)), labels, rotation=turn, parse_math=False)
        axes.set_yticks(range(len(names)), labels, parse_math=False)
        for row, column in zip(*matrix.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", c=colour, size=8)
    save_figure(figure, path)
