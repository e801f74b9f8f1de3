"""The regression task, in which each sample has one or more numbers to predict."""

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
from stn.tasks._figures import displayable_names, families_for
from stn.tasks.base import Results, Task, require_outputs

log = logging.getLogger(__name__)

_LOSSES: dict[str, Any] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.smooth_l1_loss}
# If there are more target columns than this, `metrics` returns no metrics for individual columns,
# and only this many columns get a scatter plot. The report's CSV files always include all columns.
_MAX_SHOWN_COLUMNS = 12


class Regression(Task):
    """Regression of one or more numbers per sample.

    The model returns a tensor of shape (N, columns). It is trained on standardized targets, which
    have mean 0 and variance 1 in the training split. Predictions, MAE and RMSE are converted back
    to the data's units.

    Args:
        loss: "mse", "mae" or "huber". The loss is computed on the standardized targets.
        headline: The primary metric: "r2", "mae" or "rmse". Only "r2" gives equal weight to columns
            that have different units.

    Raises:
        ValueError: If `loss` or `headline` has an unknown value.

    Examples:
        >>> import torch
        >>> import stn
        >>> task = stn.tasks.Regression(loss="mae")
        >>> task.loss(torch.zeros(2, 1, 8, 8), torch.zeros(2, 1), torch.tensor([[1.0], [-3.0]]))
        tensor(2.)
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
        """Return the targets (N, columns) in the data's units, and record the column names."""
        if not samples.labelled:
            raise InputError(
                f"{samples.source} has no numbers to predict; if the data is a CSV file, set "
                "data.target_columns to the names of the columns to predict. If it is an array of "
                "images, add an array of labels"
            )
        numbers = samples.values.named(self.columns, samples.source).numbers(samples.where)
        width, expected = numbers.shape[1], self.columns or samples.columns
        if expected and len(expected) != width:
            raise InputError(
                f"expected {len(expected)} numbers for each sample ({list_briefly(expected)}), "
                f"but {samples.source} has {width}"
            )
        self.columns = list(expected or _default_column_names(width))
        self.output_size = width
        for row, column in np.argwhere(~np.isfinite(numbers))[:1]:
            raise InputError(
                f"{samples.where(row)}: '{self.columns[column]}' is missing or not finite; "
                "fill it in, or remove the sample"
            )
        return torch.from_numpy(np.ascontiguousarray(numbers))

    def fit(self, targets: Tensor, train: Tensor) -> None:
        """Compute the mean and the standard deviation of each column in the training split."""
        train_targets = targets[train]
        varies = train_targets.amax(0) > train_targets.amin(0)
        self.offset = train_targets.mean(0).tolist()
        self.scale = train_targets.std(0, correction=0).where(varies, 1).tolist()
        if not all(map(math.isfinite, self.scale)) or train_targets.abs().max() > 1e38:
            raise InputError("the targets are beyond the range of float32; change their units")
        if constants := [name for name, v in zip(self.columns, varies, strict=True) if not v]:
            log.warning(
                "These targets are the same for all training samples: %s", list_briefly(constants)
            )

    def encode(self, targets: Tensor) -> Tensor:
        """Standardize the targets with the training split's mean and standard deviation."""
        targets = targets.reshape(len(targets), -1)
        targets = targets if targets.is_floating_point() else targets.float()
        return (
            (targets - targets.new_tensor(self.offset)) / targets.new_tensor(self.scale)
        ).float()

    def check(self, outputs: Any, targets: Tensor) -> None:
        """Check that the model returns one number for each target column."""
        require_outputs("outputs", outputs, targets.shape[1:])

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss between the outputs and the standardized targets."""
        return _LOSSES[self._loss](outputs.float().view_as(targets), targets)

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each sample's loss, absolute error and squared error, per target column.

        The result also has the entry "moments", with the targets and their squares. Their means
        give the variance of the targets, which is needed for R².
        """
        outputs, targets = outputs.view_as(targets).cpu().double(), targets.cpu().double()
        return {
            "loss": _LOSSES[self._loss](outputs, targets, reduction="none"),
            "absolute": (outputs - targets).abs(),
            "squared": (outputs - targets).square(),
            "moments": torch.stack([targets, targets.square()], 1),
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Return the loss, MAE, RMSE and R², each averaged over the target columns.

        If there are 2 to 12 columns, also return the MAE, RMSE and R² of each column.
        """
        columns = self._per_column(means)
        metrics = {"loss": means["loss"].mean()} | {k: v.mean() for k, v in columns.items()}
        if 1 < len(self.columns) <= _MAX_SHOWN_COLUMNS:
            for kind, values in columns.items():
                metrics |= {f"{kind}/{n}": v for n, v in zip(self.columns, values, strict=True)}
        return metrics

    def _per_column(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        scale, (mean, mean_square) = means["squared"].new_tensor(self.scale), means["moments"]
        variance = mean_square - mean.square()
        # R² divides by the column's variance, which is 0 if the column is constant in this split.
        # In that case, use its variance in the training split, which is 1 after standardization.
        variance = variance.where(variance > 1e-12 * mean_square, 1)
        return {
            "mae": means["absolute"] * scale,
            "rmse": means["squared"].sqrt() * scale,
            "r2": 1 - means["squared"] / variance,
        }

    def name_outputs(self, count: int) -> None:
        """Give the target columns default names if they have none.

        A single column is named "value". Several are named "value_0", "value_1" and so on.
        """
        self.columns = self.columns or _default_column_names(count)

    def finish(self, outputs: Tensor) -> Tensor:
        """Convert standardized outputs back to the data's units."""
        return outputs * outputs.new_tensor(self.scale) + outputs.new_tensor(self.offset)

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Return each sample's predicted numbers in the data's units."""
        return self._rounded(outputs.view(len(outputs), -1))

    def _rounded(self, standardized: Tensor) -> list[list[float]]:
        """Convert standardized values to the data's units, and round them.

        The rounding step of each column is about a millionth of that column's standard deviation.
        """
        digits = [6 - math.floor(math.log10(scale)) for scale in self.scale]
        rows = self.finish(standardized.cpu().double()).tolist()
        return [list(map(round, row, digits * (len(row) // len(digits)))) for row in rows]

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return a dict with the targets, the outputs and each sample's mean squared error.

        The key "true" holds the targets, "got" holds the outputs, and "fault" holds the errors.
        """
        outputs = outputs.view_as(targets)
        return {"fault": (outputs - targets).square().mean(1), "true": targets, "got": outputs}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write a scatter plot and three tables: metrics per column, predictions, and mistakes."""
        true, predicted = results.details["true"], results.details["got"]
        means = {name: each.mean(0) for name, each in self.scores(true, predicted, true).items()}
        per_column = self._per_column(means)
        rows = [
            {"column": name, **{kind: float(values[i]) for kind, values in per_column.items()}}
            for i, name in enumerate(self.columns)
        ]
        write_table(folder / "per_column.csv", [list(rows[0]), *(list(r.values()) for r in rows)])
        heading = ["sample", *self.columns, *(f"predicted {name}" for name in self.columns)]
        pairs = zip(results.names, self._rounded(true), self._rounded(predicted), strict=True)
        table = [[name, *truth, *prediction] for name, truth, prediction in pairs]
        write_table(folder / "predictions.csv", [heading, *table])
        write_table(folder / "mistakes.csv", [heading, *(table[e.position] for e in results.worst)])
        _draw_scatter_plots(
            self.finish(true.double()),
            self.finish(predicted.double()),
            rows,
            folder / "predicted.png",
        )
        return {"per_column": rows}


def _default_column_names(width: int) -> list[str]:
    return ["value"] if width == 1 else [f"value_{i}" for i in range(width)]


def _draw_scatter_plots(
    true: Tensor, predicted: Tensor, rows: list[dict[str, Any]], path: Path
) -> None:
    from matplotlib.figure import Figure

    rows = rows[:_MAX_SHOWN_COLUMNS]
    grid_columns, names = min(len(rows), 4), displayable_names([row["column"] for row in rows])
    grid_rows = math.ceil(len(rows) / grid_columns)
    figure = Figure(figsize=(4 * grid_columns, 4 * grid_rows), layout="constrained")
    for i, row in enumerate(rows):
        axes = figure.add_subplot(grid_rows, grid_columns, i + 1, xlabel="true", ylabel="predicted")
        axes.plot(
            true[:, i], predicted[:, i], ".", alpha=min(0.8, max(0.05, 20 / len(true) ** 0.5))
        )
        axes.axline((float(true[0, i]),) * 2, slope=1, color="black", linewidth=0.8)
        title = f"{names[i][:30]}: MAE {row['mae']:.3g}, R² {row['r2']:.3f}"
        axes.set_title(title, parse_math=False, family=families_for(title))
    save_figure(figure, path)
