"""The keypoint task, for a fixed set of points such as facial landmarks or page corners."""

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
from stn.data.distortions._augmenting_warps import RandomFlip
from stn.data.distortions._base import Distortion, sides
from stn.data.points import numbered_headings, point_names, read_points
from stn.data.preprocessing import Size
from stn.data.samples import Sample, Samples
from stn.geometry import Mapping, to_normalized, to_pixels
from stn.geometry._numerics import at_least_float32, constant
from stn.geometry.coordinates import vector
from stn.tasks._figures import draw_examples
from stn.tasks._frames import (
    check_points_near_image,
    image_sizes,
    infer_frame,
    infer_units,
    input_to_file_matrix,
)
from stn.tasks.base import Results, Task, require_outputs

_DIFFERENCE_STEP = 0.1  # The finite-difference step for a mapping's Jacobian at the image center.
_EARLIER_STAGE_WEIGHT = 0.5  # The loss weight of a multi-stage model's intermediate predictions.


class Keypoints(Task):
    """Prediction of a fixed set of points in each image.

    A loaded model returns points of shape (N, points, 2), as x and y normalized to [-1, 1]. The
    network can produce them in two ways. An ordinary classifier returns (N, 2 * points) numbers,
    which are taken as offsets from each point's mean position in the training data. A multi-stage
    model returns the points after each stage, as (N, stages, points, 2), and its last stage is the
    prediction.

    Targets have shape (N, points, 4). The first two values are the normalized x and y. The other
    two are the length of one normalized unit along x and along y, measured in pixels of the
    original image file. With plain PyTorch data loaders, targets have shape (N, points, 2), in the
    pixels of the input images.

    Args:
        pairs: The pairs of left and right points that a flip swaps. Each point is given by its name
            or its zero-based index.
        reference: Two points, such as the eyes. The normalized error is the error divided by the
            distance between these points. By default, the diagonal of the true points' bounding box
            is used instead.
        threshold: The `within` metric is the fraction of points whose normalized error is at most
            this value.
        frame: Use "stored" if the coordinates refer to the pixels as the file stores them. Use
            "upright" if they refer to the image after its EXIF rotation. By default, this is
            inferred from the points.
        units: Use "pixels" if the coordinates are in pixels. Use "shares" if they are fractions of
            the image's width and height. By default, this is inferred from their magnitude.
        missing: A point is treated as missing if its x and y both equal one of these values. The
            default values are 0 and -1.

    Raises:
        ValueError: If `frame` or `units` is unknown, a pair does not have two points, or
            `threshold` is not positive.

    Examples:
        >>> import torch
        >>> import stn
        >>> task = stn.tasks.Keypoints()
        >>> task.finish(torch.zeros(8, 10)).shape  # Ten outputs are five points.
        torch.Size([8, 5, 2])
    """

    headline = "normalized_error"
    output_name = "points"
    all_columns = True
    report_files = ("per_point.csv", "mistakes.csv", "mistakes.png")
    stored = ("columns", "mean_shape", "spread", "frame", "units", "missing")
    columns: Sequence[str] = ()
    # Each point's mean position in the training data, flattened as x0, y0, x1, y1, ...
    mean_shape: Sequence[float] = ()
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
                raise ValueError(
                    f"pairs must be [[a, b], ...], and reference must be [a, b], got {pair!r}"
                )
        self._pairs, self._reference = pairs, reference
        self._threshold = check_number("threshold", threshold, positive=True)

    def read_all(self, samples: Samples) -> Tensor:
        """Return the targets, with shape (N, points, 4).

        A point's first two values are its normalized x and y. The other two are the length of one
        normalized unit along x and along y, measured in pixels of the image file.
        """
        # Reject medical scans even if they are 2D. The scan reader reorients the image, and the
        # points would no longer match it.
        if len(samples.input_size) != 2 or readers.scan in map(
            readers.reader_for, samples.names or ()
        ):
            raise InputError(
                f"task=keypoints takes 2D images, but {samples.source} holds volumes or scans; "
                "convert the data to image files such as PNG"
            )
        given, self.columns = read_points(samples, self.columns, self.missing)
        self.output_size = len(self.columns)
        self._flip_partners()
        self.units = self.units or infer_units(given, samples)
        self.frame = self.frame or infer_frame(given, samples, self.units)
        pixels = given * image_sizes(samples, self.frame) - 0.5 if self.units == "shares" else given
        check_points_near_image(pixels, self.columns, samples)
        frames = torch.stack([input_to_file_matrix(sample, self.frame) for sample in samples])
        linear, shift = frames[..., :2], frames[:, None, :, 2]
        points = (pixels - shift).nan_to_num() @ linear.inverse().mT
        units = linear.norm(dim=1)[:, None].expand_as(points)
        return torch.cat([points.masked_fill(pixels.isnan(), torch.nan), units], 2).float()

    def _point_index(self, key: str, point: int | str) -> int:
        """Return the index of a point that the setting `task.<key>` gives by name or by index."""
        names = point_names(self.columns)
        known = {str(i): i for i in range(len(names))} | {name: i for i, name in enumerate(names)}
        if str(point) not in known:
            raise unknown(f"point in task.{key}", point, names)
        return known[str(point)]

    def _flip_partners(self) -> list[int]:
        """Return, for each point, the index of the point that it swaps with in a flipped image."""
        partners = list(range(len(self.columns) // 2))
        for pair in self._pairs or ():
            left, right = (self._point_index("pairs", point) for point in pair)
            if (partners[left], partners[right]) != (left, right):
                raise InputError(
                    f"task.pairs names a point of {list(pair)} twice; put each point in at most "
                    "one pair"
                )
            partners[left], partners[right] = right, left
        return partners

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        """Move the target points so that they match the images after the warp by `mapping`.

        If the warp mirrors an image, the left and right points of each pair are also swapped.
        """
        points, units = targets.split(2, dim=2)
        moved = mapping.to_output(points.nan_to_num()).masked_fill(points.isnan(), torch.nan)
        steps = constant(torch.eye, 2, like=points)[None] * _DIFFERENCE_STEP
        jacobian = (mapping.to_input(steps) - mapping.to_input(-steps)) / (2 * _DIFFERENCE_STEP)
        scaled = (jacobian[:, None] * units[:, :, None]).norm(dim=3)
        transformed = torch.cat([moved, scaled], 2)
        if not self._pairs:
            return transformed
        mirrored = jacobian[:, 0, 0] * jacobian[:, 1, 1] < jacobian[:, 0, 1] * jacobian[:, 1, 0]
        partners = constant(vector, *self._flip_partners(), like=points).long()
        return torch.where(mirrored[:, None, None], transformed[:, partners], transformed)

    def fit(self, targets: Tensor, train: Tensor) -> None:
        """Compute each point's mean position in the training samples, and the spread around it.

        The spread is a single standard deviation for all points and both axes.
        """
        points = targets[train, :, :2].double()
        mean, names = points.nanmean(0), point_names(self.columns)
        if unseen := [name for name, x in zip(names, mean[:, 0], strict=True) if x.isnan()]:
            raise InputError(
                f"no training sample has the points {list_briefly(unseen)}; remove their columns, "
                "or check whether task.missing marks valid coordinates as missing"
            )
        self.mean_shape = mean.flatten().tolist()
        self.spread = max(float((points - mean).square().nanmean().sqrt()), 0.05)

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        """Raise `InputError` if the distortion is unsuitable, such as a flip without `pairs`."""
        super().check_distortion(key, distortion)
        if isinstance(distortion, RandomFlip) and self._pairs is None and len(self.columns) > 2:
            raise InputError(
                "a flip swaps left and right points; list such pairs, as in "
                "task.pairs=[[left_eye,right_eye]], or set task.pairs=[] if there are none"
            )

    def attach(self, model: nn.Module) -> None:
        """Pass each point's mean position to every submodule that has a `set_mean_shape` method."""
        for module in model.modules() if self.mean_shape else ():
            if set_mean_shape := getattr(module, "set_mean_shape", None):
                set_mean_shape(torch.tensor(self.mean_shape).view(-1, 2))

    def check(self, outputs: Any, targets: Tensor) -> None:
        """Check that the outputs have shape (N, 2 * points) or (N, stages, points, 2)."""
        count, staged = targets.shape[1], isinstance(outputs, Tensor) and outputs.dim() == 4
        require_outputs("outputs", outputs, [outputs.shape[1], count, 2] if staged else [2 * count])

    def _stages(self, outputs: Tensor) -> Tensor:
        """Convert the model's outputs to normalized points of shape (N, stages, points, 2).

        A multi-stage model predicts the points several times, once per stage. The outputs of any
        other model count as one stage.
        """
        outputs = at_least_float32(outputs)
        if outputs.dim() == 4:
            return outputs
        mean = constant(vector, *(self.mean_shape or [0.0]), like=outputs)
        return (outputs * self.spread + mean).unflatten(1, (1, -1, 2))

    def finish(self, outputs: Tensor) -> Tensor:
        """Convert the model's outputs to its final prediction: normalized points (N, points, 2)."""
        return self._stages(outputs)[:, -1]

    def name_outputs(self, count: int) -> None:
        """Set `self.columns` to "x0", "y0", "x1", "y1" and so on, unless it already has names."""
        self.columns = self.columns or numbered_headings(self.output_size)

    def _unpack_targets(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the normalized points, the pixels per normalized unit, and a mask of known points.

        A point is known if it is not missing. The coordinates of missing points are set to 0.
        """
        points, units = at_least_float32(targets[..., :2]), targets[..., 2:]
        if not units.numel():
            self.output_size = 2 * points.shape[1]
            self.name_outputs(self.output_size)
            points = to_normalized(points, tuple(inputs.shape[2:]))
            units = (sides(inputs.shape[2:], points) / 2).expand_as(points)
        return points.nan_to_num(), units, ~points[..., 0].isnan()

    def _losses(self, outputs: Tensor, points: Tensor, known: Tensor) -> Tensor:
        """Return each sample's sum of distances between its predicted and true points.

        The distances are not squared, so that a wrongly labeled point has less influence. They are
        divided by `self.spread`. A multi-stage model's intermediate predictions are included with a
        lower weight.
        """
        squares = (self._stages(outputs) - points[:, None]).square().sum(3)
        sums = ((squares + 1e-6).sqrt() * known[:, None]).sum(2) / self.spread
        return sums[:, -1] + _EARLIER_STAGE_WEIGHT * sums[:, :-1].sum(1)

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean distance from predicted to true points, divided by `self.spread`.

        `self.spread` is the standard deviation of the training points around their mean positions.
        Missing points are ignored. A multi-stage model's intermediate predictions add to the loss
        with a lower weight.
        """
        points, _, known = self._unpack_targets(inputs, targets)
        return self._losses(outputs, points, known).sum() / known.sum().clamp(min=1)

    def _reference_lengths(self, pixels: Tensor, known: Tensor, units: Tensor) -> Tensor:
        """Return the length in pixels that each sample's errors are divided by.

        This is the distance between the two reference points. If they are not set, are missing, or
        are less than one pixel apart, the diagonal of the known points' bounding box is used. If
        that is also less than one pixel, the image's diagonal is used.
        """
        high = pixels.masked_fill(~known[..., None], -torch.inf).amax(1)
        low = pixels.masked_fill(~known[..., None], torch.inf).amin(1)
        lengths = (high - low).clamp(min=0).norm(dim=1)
        if self._reference is not None:
            a, b = (self._point_index("reference", point) for point in self._reference)
            between = (pixels[:, a] - pixels[:, b]).norm(dim=1)
            lengths = between.where(known[:, a] & known[:, b] & (between >= 1), lengths)
        return lengths.where(lengths >= 1, 2 * units[:, 0].norm(dim=1))[:, None]

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each point's errors, and each sample's loss summed over its non-missing points."""
        points, units, known = self._unpack_targets(inputs, targets)
        lengths = self._reference_lengths(points * units, known, units)
        errors = ((self.finish(outputs) - points) * units).norm(dim=2) * known
        mean_points = self.finish(points.new_zeros(1, 2 * points.shape[1]))
        return {
            "loss": self._losses(outputs, points, known),
            "known": known,
            "error": errors,
            "normalized_error": errors / lengths,
            "within": (errors / lengths <= self._threshold) & known,
            "mean_shape_error": ((mean_points - points) * units).norm(dim=2) * known,
        }

    def metrics(self, means: dict[str, Tensor]) -> dict[str, Any]:
        """Return the mean of each score over the points that are not missing."""
        count = means["known"].sum().clamp(min=1e-12)
        return {name: mean.sum() / count for name, mean in means.items() if name != "known"}

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Return each sample's points as x0, y0, x1, y1 and so on.

        If `self.units` is "shares", they are fractions of the image file's width and height.
        Otherwise they are in pixels of the image file.
        """
        frames = torch.stack([input_to_file_matrix(sample, self.frame) for sample in samples])
        pixels = self.finish(outputs).cpu().double() @ frames[..., :2].mT + frames[:, None, :, 2]
        if self.units == "shares":
            return (
                ((pixels + 0.5) / image_sizes(samples, self.frame))
                .flatten(1)
                .round(decimals=6)
                .tolist()
            )
        return pixels.flatten(1).round(decimals=3).tolist()

    def details(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return the result of `self.scores`, plus an entry "fault" with one number per sample.

        A sample's fault is the mean normalized error of its points. The samples with the highest
        fault are reported as the worst.
        """
        scores = self.scores(inputs, outputs, targets)
        counts = scores["known"].sum(1)
        faults = (scores["normalized_error"].sum(1) / counts).where(counts > 0, -torch.inf)
        return scores | {"fault": faults}

    def report(self, results: Results, folder: Path) -> dict[str, Any]:
        """Write the errors of each point, and a table and a figure of the worst samples."""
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
