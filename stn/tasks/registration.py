"""Aligning one image to another."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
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
from stn.models._registration import normalize_brightness
from stn.nn import record
from stn.tasks import _subjects
from stn.tasks._labels import number_labels
from stn.tasks.base import Task, require_outputs, unsuited_data

_SQUARES = 10  # the weight of the squared difference beside that of local correlation
_WINDOW = 5
_METRIC, _SMOOTHNESS = "lncc+mse", 0.04  # the defaults for a model that returns a field


class Registration(Task):
    """A model takes the moving image's channels and the fixed one's, and returns a field.

    That is (N, ndim, *size): the shifts along x, y[, z], in pixels, from the fixed image to the
    moving one. A model that has the methods `loss` and `scores` returns the aligned image instead,
    and judges it itself. Samples that are not pairs already are paired with each other.

    Args:
        metric: lncc, mi, mse, or lncc+mse. Only mi suits scans of two contrasts. The default is
            lncc+mse for a field, and the model's own loss for an aligned image.
        smoothness: the weight of the field's squared slope, by default 0.04.
        atlas: a scan that is the fixed image of every pair.
        atlas_labels: its label map.
        labels: a part of each scan's path, and what stands for it in that of its label map, as
            in ["images", "labels"]. A table may name the maps in its label column instead.
        label_weight: of Dice in the loss. With 0, the label maps only give scores.
        mask_missing: leave voxels that are NaN or infinite out of the loss and the scores.
            Otherwise they count as 0.
    """

    headline = "error"
    output_size = 2
    output_name = "warped"
    columns = ("error",)

    def __init__(
        self,
        *,
        metric: str | None = None,
        smoothness: float | None = None,
        atlas: str | None = None,
        atlas_labels: str | None = None,
        labels: Sequence[str] | None = None,
        label_weight: float = 2.0,
        mask_missing: bool = True,
    ) -> None:
        check_name("metric", metric or _METRIC, ("lncc+mse", "lncc", "mse", "mi"))
        if labels is not None and (isinstance(labels, str) or len(set(labels)) != 2):
            raise ValueError(f"labels must be two parts of paths, as [images,labels], got {labels}")
        self.metric, self.mask_missing = metric, mask_missing
        self.smoothness = None if smoothness is None else check_number("smoothness", smoothness)
        self.label_weight = check_number("label_weight", label_weight)
        self.atlas, self.atlas_labels, self.labels = atlas, atlas_labels, labels
        self._regions: tuple[int, ...] = ()  # the labels but 0, if there are label maps
        self._pairs: Distortion | None = None
        self._form: str | None = None  # with which the scans are read
        self._reads_labels = self._has_missing = False
        self._judge: Any = None  # the model, if it has a loss of its own

    @property
    def _has_maps(self) -> bool:
        """Whether a target is a map (1, *size) of labels, in which `MISSING` marks a NaN voxel."""
        return bool(self._regions) or self._has_missing

    def read(self, sample: Sample) -> Any:
        if not self._reads_labels:
            return np.zeros((1, *sample.size), np.int32)
        path = _subjects.map_of(sample, *self.labels) if self.labels else sample.path
        return _subjects.read_label_map(path, sample.size, self._form)

    def read_all(self, samples: Samples) -> Tensor:
        """Maps of labels and missing voxels; or else classes, which keep splits in proportion."""
        _subjects.check_one_kind(samples)
        self._form = samples.form
        self._reads_labels = bool(self.labels) or _subjects.names_files(samples)
        if self.mask_missing and not self._has_missing:
            self._has_missing = samples.incomplete or _subjects.is_incomplete(
                self.atlas, self._form
            )
        if self._reads_labels or self._has_missing:
            maps = super().read_all(samples)
            if self._reads_labels:
                self._note_regions(maps, samples.source)
            if self._has_missing and samples.incomplete:
                _subjects.mark_missing(maps, samples)
            return maps
        try:
            labels, names = number_labels(samples, "keep")
        except InputError:
            labels, names = torch.zeros(len(samples), dtype=torch.int64), []
        self.class_names = self.source_classes = self.source_classes or names
        return labels

    def _note_regions(self, maps: Tensor, source: str) -> None:
        found = {label for one in maps for label in one.unique().tolist()}
        self._regions = tuple(sorted(found.union(self._regions) - {0}))
        self.headline, self.maximize = "dice", True
        if not self._regions:
            raise InputError(f"the label maps of {source} hold nothing but 0")

    def align(self, parts: list[Tensor]) -> list[Tensor]:
        """If only a later split has missing voxels, the earlier ones get empty maps."""
        maps = next((part for part in parts if part.dim() > 1), None)
        if maps is None or self._regions:
            return parts
        return [p if p.dim() > 1 else maps.new_zeros(len(p), *maps.shape[1:]) for p in parts]

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        return mapping.sample(targets, size, mode="nearest") if targets.dim() > 1 else targets

    def strata(self, targets: Tensor) -> Tensor:
        return (
            super().strata(targets) if self._pairs or self._has_maps else targets
        )  # a folder may be a subject

    def default_distortion(self, fitted: Preprocessing) -> Distortion | None:
        if bool(self.atlas_labels) != bool(self.atlas and self._regions):
            raise InputError("task.atlas_labels, task.atlas and the scans' label maps go together")
        if self.atlas:
            self._pairs = _subjects.WithAtlas(
                self.atlas, self.atlas_labels, fitted, self._has_missing
            )
        elif (fitted.channels or 1) % 2:
            self._pairs = _subjects.WithEachOther()
        return self._pairs

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        if key != "data.distortion":
            return super().check_distortion(key, distortion) if self._has_maps else None
        if distortion and distortion.task != "registration":
            raise unsuited_data(self, key, distortion.task)
        if (self._has_maps or self.atlas) and not self._pairs:
            raise InputError(
                f"label maps, an atlas and task.mask_missing need single scans, and no {key}"
            )

    def attach(self, model: nn.Module) -> None:
        self._judge = model if hasattr(model, "loss") and hasattr(model, "scores") else None
        self.output_name = "warped" if self._judge else "field"

    def check(self, outputs: Any, targets: Tensor) -> None:
        if self._judge and self._regions:
            raise InputError("label maps need a model that returns a field; try model=pyramid")
        if self._judge and self.smoothness is not None:
            raise InputError(
                "task.smoothness is for a model that returns a field; for this one, set "
                "model.penalties.smoothness"
            )
        shape = outputs.shape[2:] if isinstance(outputs, Tensor) else ()
        if not self._judge and (len(shape) < 2 or outputs.shape[1] != len(shape)):
            raise InputError("a registration model returns a field; try model=pyramid")

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        if self._judge:
            if not (self.metric or self._has_missing):
                return self._judge.loss(inputs, outputs)
            return self._image_errors(inputs, outputs, targets)["error"].mean()
        require_outputs("a field", outputs, [inputs.dim() - 2, *inputs.shape[2:]])
        field, (moving, fixed) = widen(outputs), map(normalize_brightness, inputs.chunk(2, dim=1))
        slopes = sum(field.diff(dim=dim).square().mean() for dim in range(2, field.dim()))
        error = self._unlikeness(_moved(moving, field), fixed, self._known(targets, field)).mean()
        loss = error + (_SMOOTHNESS if self.smoothness is None else self.smoothness) * slopes
        if self._regions and self.label_weight:
            source, target = self._masks(targets).to(field.dtype).unbind(1)
            loss = loss + self.label_weight * (1 - SF.dice(_moved(source, field), target))
        return loss

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if self._judge:
            scores = self._judge.scores(inputs, outputs)
            if self.metric or self._has_missing:
                scores |= self._image_errors(inputs, outputs, targets)
            return scores
        moving, fixed = map(normalize_brightness, inputs.chunk(2, dim=1))
        scores = {
            "error": self._unlikeness(
                _moved(moving, outputs), fixed, self._known(targets, outputs)
            ),
            "error_before": self._unlikeness(moving, fixed, self._known(targets)),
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

    def _image_errors(self, inputs: Tensor, aligned: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The errors of a model that returns the aligned image, after and before."""
        moving, fixed = inputs.chunk(2, dim=1)
        # The model's mapping is not at hand, so missing voxels are left out where they started.
        known = self._known(targets)
        return {
            "error": self._unlikeness(widen(aligned), fixed, known),
            "error_before": self._unlikeness(moving, fixed, known),
        }

    def _known(self, maps: Tensor, field: Tensor | None = None) -> Tensor | None:
        """(N, 1, *size): 1 where both images have a value once `field` has aligned them, else 0."""
        if not self._has_missing or maps.dim() == 1:
            return None
        moving, fixed = (maps == _subjects.MISSING).float().chunk(2, dim=1)
        missing = (moving if field is None else _moved(moving, field.detach().float())) + fixed
        # Local correlation also sees the missing voxels within its window.
        pool = SF.max_pool2d if maps.dim() == 4 else SF.max_pool3d
        return (pool(missing, _WINDOW, stride=1, padding=_WINDOW // 2) == 0).float()

    def _unlikeness(self, aligned: Tensor, fixed: Tensor, known: Tensor | None) -> Tensor:
        """Each pair's error by the metric, over the voxels that are `known`."""
        metric = self.metric or ("mse" if self._judge else _METRIC)
        if metric == "mi":
            return -SF.mutual_information(aligned, fixed, mask=known, reduction="none").mean(1)
        # A model that returns an image has penalties that are scaled for the plain squared error.
        weight = 1 if self._judge and metric == "mse" else _SQUARES
        each = weight * (aligned - fixed).square() if "mse" in metric else 0
        if "lncc" in metric:
            each = each + 1 - SF.lncc(aligned, fixed, _WINDOW, reduction="none")
        errors = torch.as_tensor(each)
        if known is None:
            return errors.flatten(1).mean(1)
        return (errors * known).flatten(1).mean(1) / known.flatten(1).mean(1).clamp(min=1e-6)


def _moved(images: Tensor, field: Tensor, mode: str = "bilinear") -> Tensor:
    return SF.grid_sample(images, field.movedim(1, -1), mode, "border", coords="offset")


def _folded(field: Tensor) -> Tensor:
    """The share of each field's pixels where the Jacobian's determinant is not positive."""
    slopes = torch.gradient(field.movedim(1, -1), dim=list(range(field.dim() - 2, 0, -1)))
    jacobian = torch.stack(slopes, dim=-1) + torch.eye(len(slopes), device=field.device)
    return (determinant(jacobian) <= 0).flatten(1).float().mean(1)
