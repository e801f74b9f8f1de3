"""A fixed set of points in each picture, such as a face's landmarks or a page's corners."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stn._base.checks import check_name, check_number
from stn._base.errors import InputError, list_briefly, unknown
from stn._base.files import write_table
from stn.data import readers
from stn.data.distortions._augmenting_warps import Flip
from stn.data.distortions._base import Distortion, sides
from stn.data.points import numbered_headings, point_names, read_points
from stn.data.preprocessing import Size
from stn.data.samples import Sample, Samples
from stn.geometry import Mapping, to_normalized, to_pixels
from stn.geometry._numerics import constant, widen
from stn.geometry.coordinates import vector
from stn.tasks._figures import draw_examples
from stn.tasks._frames import check_near, file_frame, frame_of, sides_of, units_of
from stn.tasks.base import Results, Task, require_outputs

_STEP = 0.1  # of the differences that give a mapping's slope at the center
_EARLIER_STAGES = 0.5  # their weight in the loss


class Keypoints(Task):
    """Points (N, points, 2) as normalized x and y.

    A classifier's numbers (N, 2 * points) are shifts from the mean shape. A model may instead
    return the points itself, after each of its stages: (N, stages, points, 2). The last counts.
    Targets are (N, points, 4): x and y, and the file's pixels per unit along each. On plain
    loaders they are (N, points, 2), in the pixels of the images.

    Args:
        pairs: the left and right points that a mirror swaps, by name or by number from 0.
        reference: the two points whose distance normalizes errors, such as the eyes. By default
            it is the diagonal of the box round the true points.
        threshold: the normalized error up to which a point counts as `within`.
        frame: whether the pixels are those "stored" in a file, or those of the "upright" picture
            that its EXIF tag makes of them. By default it is the one that the points fit.
        units: "pixels", or "shares" of the picture's sides. By default the points' size tells.
        missing: a point whose x and y are both one of these is missing; by default 0 and -1.
    """

    headline = "normalized_error"
    output_name = "points"
    all_columns = True
    report_files = ("per_point.csv", "mistakes.csv", "mistakes.png")
    stored = ("columns", "mean_shape", "spread", "frame", "units", "missing")
    columns: Sequence[str] = ()
    mean_shape: Sequence[float] = ()  # x, y, x, y...
    spread = 0.25

    def __init__(
        self,
        *,
        pairs: Sequence[Sequence[int | str]] | None = None,
        reference: Sequence[int | str] | None = None,
        threshold: float = 0.05,
        frame: str | None = None,
        units: str | None = None,
        missing: Sequence[float] | None = None,
    ) -> None:
        check_name("frame", frame or "stored", ("stored", "upright"))
        check_name("units", units or "pixels", ("pixels", "shares"))
        self.frame, self.units = frame, units
        self.missing = [0.0, -1.0] if missing is None else list(map(float, missing))
        for pair in [*(pairs or ()), *([] if reference is None else [reference])]:
            if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
                raise ValueError(f"pairs must be [[a, b], ...] and reference [a, b], got {pair!r}")
        self._pairs, self._reference = pairs, reference
        self._threshold = check_number("threshold", threshold, positive=True)

    def read_all(self, samples: Samples) -> Tensor:
        # A slice of a scan is turned upright as it is read, and its points would not be.
        if len(samples.input_size) != 2 or readers.scan in map(
            readers.reader_for, samples.names or ()
        ):
            raise InputError(
                f"task=keypoints takes pictures, but {samples.source} holds volumes or scans"
            )
        given, self.columns = read_points(samples, self.columns, self.missing)
        self.output_size = len(self.columns)
        self._twins()
        self.units = self.units or units_of(given, samples)
        self.frame = self.frame or frame_of(given, samples, self.units)
        pixels = given * sides_of(samples, self.frame) - 0.5 if self.units == "shares" else given
        check_near(pixels, self.columns, samples)
        frames = torch.stack([file_frame(sample, self.frame) for sample in samples])
        linear, shift = frames[..., :2], frames[:, None, :, 2]
        points = (pixels - shift).nan_to_num() @ linear.inverse().mT
        units = linear.norm(dim=1)[:, None].expand_as(points)
        return torch.cat([points.masked_fill(pixels.isnan(), torch.nan), units], 2).float()

    def _number(self, key: str, point: int | str) -> int:
        names = point_names(self.columns)
        known = {str(i): i for i in range(len(names))} | {name: i for i, name in enumerate(names)}
        if str(point) not in known:
            raise unknown(f"point in task.{key}", point, names)
        return known[str(point)]

    def _twins(self) -> list[int]:
        """Which point each one is in a mirror."""
        twins = list(range(len(self.columns) // 2))
        for pair in self._pairs or ():
            left, right = (self._number("pairs", point) for point in pair)
            if (twins[left], twins[right]) != (left, right):
                raise InputError(f"task.pairs names a point of {list(pair)} twice")
            twins[left], twins[right] = right, left
        return twins

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        points, units = targets.split(2, dim=2)
        moved = mapping.to_output(points.nan_to_num()).masked_fill(points.isnan(), torch.nan)
        steps = constant(torch.eye, 2, like=points)[None] * _STEP
        slopes = (mapping.to_input(steps) - mapping.to_input(-steps)) / (2 * _STEP)
        scaled = (slopes[:, None] * units[:, :, None]).norm(dim=3)
        followed = torch.cat([moved, scaled], 2)
        if not self._pairs:
            return followed
        mirrored = slopes[:, 0, 0] * slopes[:, 1, 1] < slopes[:, 0, 1] * slopes[:, 1, 0]
        twins = constant(vector, *self._twins(), like=points).long()
        return torch.where(mirrored[:, None, None], followed[:, twins], followed)

    def fit(self, targets: Tensor, train: Tensor) -> None:
        points = targets[train, :, :2].double()
        mean, names = points.nanmean(0), point_names(self.columns)
        if unseen := [name for name, x in zip(names, mean[:, 0], strict=True) if x.isnan()]:
            raise InputError(
                f"no training sample has the points {list_briefly(unseen)}; see task.missing"
            )
        self.mean_shape = mean.flatten().tolist()
        self.spread = max(float((points - mean).square().nanmean().sqrt()), 0.05)

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        super().check_distortion(key, distortion)
        if isinstance(distortion, Flip) and self._pairs is None and len(self.columns) > 2:
            raise InputError(
                "a flip turns left points into right ones; list them, as in "
                "task.pairs=[[left_eye,right_eye]], or set task.pairs=[] if none has a twin"
            )

    def attach(self, model: nn.Module) -> None:
        for module in model.modules() if self.mean_shape else ():
            if take := getattr(module, "set_mean_shape", None):
                take(torch.tensor(self.mean_shape).view(-1, 2))

    def check(self, outputs: Any, targets: Tensor) -> None:
        count, staged = targets.shape[1], isinstance(outputs, Tensor) and outputs.dim() == 4
        require_outputs("outputs", outputs, [outputs.shape[1], count, 2] if staged else [2 * count])

    def _stages(self, outputs: Tensor) -> Tensor:
        outputs = widen(outputs)
        if outputs.dim() == 4:
            return outputs
        mean = constant(vector, *(self.mean_shape or [0.0]), like=outputs)
        return (outputs * self.spread + mean).unflatten(1, (1, -1, 2))

    def finish(self, outputs: Tensor) -> Tensor:
        return self._stages(outputs)[:, -1]

    def name_outputs(self, count: int) -> None:
        self.columns = self.columns or numbered_headings(self.output_size)

    def _parts(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The points, with 0 for those that are missing; the pixels per unit; which are known."""
        points, units = widen(targets[..., :2]), targets[..., 2:]
        if not units.numel():
            self.output_size = 2 * points.shape[1]
            self.name_outputs(self.output_size)
            points = to_normalized(points, tuple(inputs.shape[2:]))
            units = (sides(inputs.shape[2:], points) / 2).expand_as(points)
        return points.nan_to_num(), units, ~points[..., 0].isnan()

    def _losses(self, outputs: Tensor, points: Tensor, known: Tensor) -> Tensor:
        """Each sample's sum of distances, which unlike their squares forgives a wrong label."""
        squares = (self._stages(outputs) - points[:, None]).square().sum(3)
        sums = ((squares + 1e-6).sqrt() * known[:, None]).sum(2) / self.spread
        return sums[:, -1] + _EARLIER_STAGES * sums[:, :-1].sum(1)

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        points, _, known = self._parts(inputs, targets)
        return self._losses(outputs, points, known).sum() / known.sum().clamp(min=1)

    def _lengths(self, pixels: Tensor, known: Tensor, units: Tensor) -> Tensor:
        """What errors are normalized by. The picture's diagonal serves where nothing else can."""
        high = pixels.masked_fill(~known[..., None], -torch.inf).amax(1)
        low = pixels.masked_fill(~known[..., None], torch.inf).amin(1)
        lengths = (high - low).clamp(min=0).norm(dim=1)
        if self._reference is not None:
            a, b = (self._number("reference", point) for point in self._reference)
            between = (pixels[:, a] - pixels[:, b]).norm(dim=1)
            lengths = between.where(known[:, a] & known[:, b] & (between >= 1), lengths)
        return lengths.where(lengths >= 1, 2 * units[:, 0].norm(dim=1))[:, None]

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Sums over each sample's known points, or the points' own values."""
        points, units, known = self._parts(inputs, targets)
        lengths = self._lengths(points * units, known, units)
        errors = ((self.finish(outputs) - points) * units).norm(dim=2) * known
        usual = self.finish(points.new_zeros(1, 2 * points.shape[1]))
        return {
            "loss": self._losses(outputs, points, known),
            "known": known,
            "error": errors,
            "normalized_error": errors / lengths,
            "within": (errors / lengths <= self._threshold) & known,
            "mean_shape_error": ((usual - points) * units).norm(dim=2) * known,
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        count = means["known"].sum().clamp(min=1e-12)
        return {name: mean.sum() / count for name, mean in means.items() if name != "known"}

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        frames = torch.stack([file_frame(sample, self.frame) for sample in samples])
        pixels = self.finish(outputs).cpu().double() @ frames[..., :2].mT + frames[:, None, :, 2]
        if self.units == "shares":
            return (
                ((pixels + 0.5) / sides_of(samples, self.frame))
                .flatten(1)
                .round(decimals=6)
                .tolist()
            )
        return pixels.flatten(1).round(decimals=3).tolist()

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        scores = self.scores(inputs, outputs, targets)
        counts = scores["known"].sum(1)
        faults = (scores["normalized_error"].sum(1) / counts).where(counts > 0, -torch.inf)
        return scores | {"fault": faults}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        details, kinds = results.details, ["error", "normalized_error", "within"]

        def means(axis: int) -> list[list[float]]:
            counts = details["known"].sum(axis).clamp(min=1)
            return torch.stack([details[k].double().sum(axis) / counts for k in kinds], 1).tolist()

        counts, heading = details["known"].sum(0).tolist(), ["point", "samples", *kinds]
        each = zip(point_names(self.columns), counts, means(0), strict=True)
        rows = [[name, count, *values] for name, count, values in each]
        write_table(folder / "per_point.csv", [heading, *rows])
        by_sample = means(1)
        worst = [[results.names[e.position], *by_sample[e.position]] for e in results.worst]
        write_table(folder / "mistakes.csv", [["sample", *kinds], *worst])

        def mark(axes: Any, index: int) -> None:
            example = results.worst[index]
            both = torch.stack([example.target[:, :2], self.finish(example.output[None])[0]])
            x, y = to_pixels(both, tuple(example.input.shape[1:])).movedim(2, 0).tolist()
            axes.plot(x, y, color="#ff9f1c", linewidth=0.5)
            axes.plot(x[0], y[0], ".", color="#5be37d", markersize=2)
            axes.plot(x[1], y[1], ".", color="#ff5d8f", markersize=2)

        titles = [f"{error:.1f} px" for _, error, *_ in worst]
        draw_examples([e.input for e in results.worst], titles, folder / "mistakes.png", mark)
        return {"per_point": [dict(zip(heading, row, strict=True)) for row in rows]}
