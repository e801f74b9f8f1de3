"""Aligning one image to another."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stn.functional as SF
from stn._base.checks import check_name, check_number
from stn._base.errors import InputError
from stn.data.distortions._base import Distortion
from stn.data.preprocessing import Preprocessing, Size
from stn.data.samples import Sample, Samples
from stn.geometry import FieldMapping, Mapping
from stn.geometry._numerics import constant, determinant, widen
from stn.geometry.coordinates import vector
from stn.geometry.transforms.fields import _pixels_per_unit
from stn.models._registration import levelled
from stn.nn import record
from stn.tasks import _subjects
from stn.tasks._labels import number_labels
from stn.tasks.base import Task, require_outputs

_SQUARES = 10  # the weight of the squared difference beside that of local correlation
_WINDOW = 5


class Registration(Task):
    """A model takes the moving image's channels and the fixed one's, and returns a field.

    That is (N, ndim, *size): the shifts along x, y[, z], in pixels, from the fixed image to the
    moving one. A model that has the methods `loss` and `scores` returns the aligned image instead,
    and judges it itself. Samples that are not pairs already are paired with each other.

    Args:
        metric: lncc, mi, mse, or lncc+mse. Only mi suits scans of two contrasts.
        smoothness: the weight of the field's squared slope.
        atlas: a scan that is the fixed image of every pair.
        atlas_labels: its label map.
        labels: a part of each scan's path, and what stands for it in that of its label map, as
            in ["images", "labels"]. A table may name the maps in its label column instead.
        label_weight: of Dice in the loss. With 0, the label maps only give scores.
    """

    headline = "error"
    output_size = 2
    output_name = "warped"
    columns = ("error",)

    def __init__(
        self,
        *,
        metric: str = "lncc+mse",
        smoothness: float = 0.04,
        atlas: str | None = None,
        atlas_labels: str | None = None,
        labels: Sequence[str] | None = None,
        label_weight: float = 2.0,
    ) -> None:
        check_name("metric", metric, ("lncc+mse", "lncc", "mse", "mi"))
        if labels is not None and (isinstance(labels, str) or len(set(labels)) != 2):
            raise ValueError(f"labels must be two parts of paths, as [images,labels], got {labels}")
        self.metric, self.smoothness = metric, check_number("smoothness", smoothness)
        self.label_weight = check_number("label_weight", label_weight)
        self.atlas, self.atlas_labels, self.labels = atlas, atlas_labels, labels
        self._regions: tuple[int, ...] = ()  # the labels but 0, if there are label maps
        self._pairs: Distortion | None = None
        self._judge: Any = None  # the model, if it has a loss of its own

    def read(self, sample: Sample) -> Any:
        path = _subjects.map_of(sample, *self.labels) if self.labels else sample.path
        return _subjects.read_label_map(path, sample.size)

    def read_all(self, samples: Samples) -> Tensor:
        """Label maps, or else classes, which only keep the splits in proportion."""
        _subjects.check_one_kind(samples)
        if self.labels or _subjects.names_files(samples):
            maps = super().read_all(samples)
            found = {label for one in maps for label in one.unique().tolist()}
            self._regions = tuple(sorted(found.union(self._regions) - {0}))
            self.headline, self.maximize = "dice", True
            if not self._regions:
                raise InputError(f"the label maps of {samples.source} hold nothing but 0")
            return maps
        try:
            labels, names = number_labels(samples, "keep")
        except InputError:
            labels, names = torch.zeros(len(samples), dtype=torch.int64), []
        self.class_names = self.source_classes = self.source_classes or names
        return labels

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        return mapping.sample(targets, size, mode="nearest") if targets.dim() > 1 else targets

    def strata(self, targets: Tensor) -> Tensor:
        return super().strata(targets) if self._pairs else targets  # a folder may be a subject

    def _pairing(self, fitted: Preprocessing) -> Distortion | None:
        if bool(self.atlas_labels) != bool(self.atlas and self._regions):
            raise InputError("task.atlas_labels, task.atlas and the scans' label maps go together")
        if self.atlas:
            self._pairs = _subjects.WithAtlas(self.atlas, self.atlas_labels, fitted)
        elif (fitted.channels or 1) % 2:
            self._pairs = _subjects.WithEachOther()
        return self._pairs

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        if key != "data.distortion":
            return super().check_distortion(key, distortion) if self._regions else None
        if distortion and distortion.task != "registration":
            raise self._unsuited(key, distortion.task)
        if (self._regions or self.atlas) and not self._pairs:
            raise InputError(f"label maps and an atlas need single scans, and no {key}")

    def attach(self, model: nn.Module) -> None:
        self._judge = model if hasattr(model, "loss") and hasattr(model, "scores") else None
        self.output_name = "warped" if self._judge else "field"

    def check(self, outputs: Any, targets: Tensor) -> None:
        if self._judge and self._regions:
            raise InputError("label maps need a model that returns a field; try model=pyramid")
        shape = outputs.shape[2:] if isinstance(outputs, Tensor) else ()
        if not self._judge and (len(shape) < 2 or outputs.shape[1] != len(shape)):
            raise InputError("a registration model returns a field; try model=pyramid")

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._judge:
            return self._judge.loss(inputs, outputs)
        require_outputs("a field", outputs, [inputs.dim() - 2, *inputs.shape[2:]])
        field, (moving, fixed) = widen(outputs), map(levelled, inputs.chunk(2, dim=1))
        slopes = sum(field.diff(dim=dim).square().mean() for dim in range(2, field.dim()))
        loss = self._unlikeness(_moved(moving, field), fixed).mean() + self.smoothness * slopes
        if self._regions and self.label_weight:
            source, target = self._masks(targets).to(field.dtype).unbind(1)
            loss = loss + self.label_weight * (1 - SF.dice(_moved(source, field), target))
        return loss

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if self._judge:
            return self._judge.scores(inputs, outputs)
        moving, fixed = map(levelled, inputs.chunk(2, dim=1))
        scores = {
            "error": self._unlikeness(_moved(moving, outputs), fixed),
            "error_before": self._unlikeness(moving, fixed),
            "folded": _folded(outputs),
        }
        if self._regions and targets.dim() > 1:
            source, target = self._masks(targets).unbind(1)
            shared = source.flatten(2).any(2) & target.flatten(2).any(2)
            for name, masks in (
                ("dice", _moved(source, outputs, "nearest")),
                ("dice_before", source),
            ):
                overlaps = SF.dice(masks, target, reduction="none") * shared
                scores[name] = overlaps.sum(1) / shared.sum(1).clamp(min=1)
        return scores

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        errors = self.scores(inputs, outputs, torch.empty(0))["error"]
        return [(round(error, 6),) for error in errors.tolist()]

    def mapping_of(self, model: nn.Module, pairs: Tensor) -> Mapping:
        """What `model` finds: from each pair's fixed image to its moving one."""
        if not self._judge:
            field = model(pairs)
            return FieldMapping(field / _pixels_per_unit(tuple(field.shape[2:]), field))
        with record(model) as steps:
            model(pairs)
        if not steps:
            raise InputError("the model has no SpatialTransformer, so its mapping is unknown")
        return steps[-1].mapping

    @staticmethod
    def backdrop(inputs: Tensor) -> Tensor:
        """The fixed image, against which any misalignment stands out."""
        return inputs[:, inputs.shape[1] // 2 :]

    def _masks(self, maps: Tensor) -> Tensor:
        """(N, 2, *size) of labels as (N, 2, regions, *size) of booleans."""
        regions = constant(vector, *self._regions, like=maps)
        return maps[:, :, None] == regions.view(-1, *[1] * (maps.dim() - 2))

    def _unlikeness(self, aligned: Tensor, fixed: Tensor) -> Tensor:
        if self.metric == "mi":
            return -SF.mutual_information(aligned, fixed, reduction="none").mean(1)
        each = _SQUARES * (aligned - fixed).square() if "mse" in self.metric else 0
        if "lncc" in self.metric:
            each = each + 1 - SF.lncc(aligned, fixed, _WINDOW, reduction="none")
        return torch.as_tensor(each).flatten(1).mean(1)


def _moved(images: Tensor, field: Tensor, mode: str = "bilinear") -> Tensor:
    return SF.grid_sample(images, field.movedim(1, -1), mode, "border", coords="offset")


def _folded(field: Tensor) -> Tensor:
    """The share of each field's pixels where the Jacobian's determinant is not positive."""
    slopes = torch.gradient(field.movedim(1, -1), dim=list(range(field.dim() - 2, 0, -1)))
    jacobian = torch.stack(slopes, dim=-1) + torch.eye(len(slopes), device=field.device)
    return (determinant(jacobian) <= 0).flatten(1).float().mean(1)
