"""One or several numbers for each sample."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stn._base.checks import check_name
from stn._base.errors import InputError, list_briefly
from stn._base.files import save_figure, write_table
from stn.data.samples import Sample, Samples
from stn.tasks._figures import families_for, legible
from stn.tasks.base import Results, Task, require_outputs

log = logging.getLogger(__name__)

_LOSSES: dict[str, Any] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.smooth_l1_loss}
_SHOWN_COLUMNS = 12  # more are in the report's files only


class Regression(Task):
    """Outputs (N, columns). The network learns standard scores, and users see their own units.

    Args:
        loss: "mse", "mae" or "huber", on the standard scores.
        headline: "r2", "mae" or "rmse". Only the first weighs columns of different units alike.
    """

    headline = "r2"
    maximize = True
    output_name = "values"
    label_headings = ("target", "value")
    report_files = ("per_column.csv", "predictions.csv", "mistakes.csv", "predicted.png")
    stored = ("columns", "offset", "scale")
    columns: Sequence[str] = ()
    offset: Sequence[float] = (0.0,)
    scale: Sequence[float] = (1.0,)
    _loss = "mse"

    def __init__(self, *, loss: str = "mse", headline: str = "r2") -> None:
        check_name("loss", loss, _LOSSES)
        check_name("headline", headline, ("r2", "mae", "rmse"))
        self._loss, self.headline, self.maximize = loss, headline, headline == "r2"

    def read_all(self, samples: Samples) -> Tensor:
        if not samples.labelled:
            raise InputError(
                f"{samples.source} has no numbers to predict; give a CSV file and "
                "data.target_columns, or labels beside the array"
            )
        numbers = samples.values.named(self.columns, samples.source).numbers(samples.where)
        width, expected = numbers.shape[1], self.columns or samples.columns
        if expected and len(expected) != width:
            raise InputError(
                f"expected {len(expected)} numbers for each sample ({list_briefly(expected)}), "
                f"but {samples.source} has {width}"
            )
        self.columns = list(expected or _numbered(width))
        self.output_size = width
        for row, column in np.argwhere(~np.isfinite(numbers))[:1]:
            raise InputError(
                f"{samples.where(row)}: '{self.columns[column]}' is missing or not finite; "
                "fill it in, or remove the sample"
            )
        return torch.from_numpy(np.ascontiguousarray(numbers))

    def fit(self, targets: Tensor, train: Tensor) -> None:
        known = targets[train]
        varies = known.amax(0) > known.amin(0)
        self.offset = known.mean(0).tolist()
        self.scale = known.std(0, correction=0).where(varies, 1).tolist()
        if not all(map(math.isfinite, self.scale)) or known.abs().max() > 1e38:
            raise InputError("the targets are beyond the range of float32; change their units")
        if fixed := [name for name, v in zip(self.columns, varies, strict=True) if not v]:
            log.warning(
                "These targets are the same for all training samples: %s", list_briefly(fixed)
            )

    def encode(self, targets: Tensor) -> Tensor:
        targets = targets.reshape(len(targets), -1)
        targets = targets if targets.is_floating_point() else targets.float()
        return (
            (targets - targets.new_tensor(self.offset)) / targets.new_tensor(self.scale)
        ).float()

    def check(self, outputs: Any, targets: Tensor) -> None:
        require_outputs("outputs", outputs, targets.shape[1:])

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        return _LOSSES[self._loss](outputs.float().view_as(targets), targets)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        outputs, targets = outputs.view_as(targets).cpu().double(), targets.cpu().double()
        return {
            "loss": _LOSSES[self._loss](outputs, targets, reduction="none"),
            "absolute": (outputs - targets).abs(),
            "squared": (outputs - targets).square(),
            "moments": torch.stack([targets, targets.square()], 1),
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        columns = self._per_column(means)
        metrics = {"loss": means["loss"].mean()} | {k: v.mean() for k, v in columns.items()}
        if 1 < len(self.columns) <= _SHOWN_COLUMNS:
            for kind, values in columns.items():
                metrics |= {f"{kind}/{n}": v for n, v in zip(self.columns, values, strict=True)}
        return metrics

    def _per_column(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        scale, (mean, mean_square) = means["squared"].new_tensor(self.scale), means["moments"]
        variance = mean_square - mean.square()
        # A column that is constant in this split is measured against its spread in training.
        variance = variance.where(variance > 1e-12 * mean_square, 1)
        return {
            "mae": means["absolute"] * scale,
            "rmse": means["squared"].sqrt() * scale,
            "r2": 1 - means["squared"] / variance,
        }

    def name_outputs(self, count: int) -> None:
        self.columns = self.columns or _numbered(count)

    def finish(self, outputs: Tensor) -> Tensor:
        return outputs * outputs.new_tensor(self.scale) + outputs.new_tensor(self.offset)

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        return self._rounded(outputs.view(len(outputs), -1))

    def _rounded(self, standard: Tensor) -> list[list[float]]:
        """In the users' units, to a millionth of each column's spread."""
        digits = [6 - math.floor(math.log10(scale)) for scale in self.scale]
        rows = self.finish(standard.cpu().double()).tolist()
        return [list(map(round, row, digits * (len(row) // len(digits)))) for row in rows]

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        outputs = outputs.view_as(targets)
        return {"fault": (outputs - targets).square().mean(1), "true": targets, "got": outputs}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        true, got = results.details["true"], results.details["got"]
        means = {name: each.mean(0) for name, each in self.scores(true, got, true).items()}
        figures = self._per_column(means)
        rows = [
            {"column": name, **{kind: float(values[i]) for kind, values in figures.items()}}
            for i, name in enumerate(self.columns)
        ]
        write_table(folder / "per_column.csv", [list(rows[0]), *(list(r.values()) for r in rows)])
        heading = ["sample", *self.columns, *(f"predicted {name}" for name in self.columns)]
        pairs = zip(results.names, self._rounded(true), self._rounded(got), strict=True)
        table = [[name, *truth, *guess] for name, truth, guess in pairs]
        write_table(folder / "predictions.csv", [heading, *table])
        write_table(folder / "mistakes.csv", [heading, *(table[e.position] for e in results.worst)])
        _draw(self.finish(true.double()), self.finish(got.double()), rows, folder / "predicted.png")
        return {"per_column": rows}


def _numbered(width: int) -> list[str]:
    return ["value"] if width == 1 else [f"value_{i}" for i in range(width)]


def _draw(true: Tensor, got: Tensor, rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = rows[:_SHOWN_COLUMNS]
    across, names = min(len(rows), 4), legible([row["column"] for row in rows])
    down = math.ceil(len(rows) / across)
    figure = Figure(figsize=(4 * across, 4 * down), layout="constrained")
    for i, row in enumerate(rows):
        axes = figure.add_subplot(down, across, i + 1, xlabel="true", ylabel="predicted")
        axes.plot(true[:, i], got[:, i], ".", alpha=min(0.8, max(0.05, 20 / len(true) ** 0.5)))
        axes.axline((float(true[0, i]),) * 2, slope=1, color="black", linewidth=0.8)
        title = f"{names[i][:30]}: MAE {row['mae']:.3g}, R² {row['r2']:.3f}"
        axes.set_title(title, parse_math=False, family=families_for(title))
    save_figure(figure, path)
