"""The registration task, which aligns one image to another."""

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
from stn.geometry._numerics import at_least_float32, constant, determinant
from stn.geometry.coordinates import vector
from stn.geometry.transforms.fields import _pixels_per_unit
from stn.models._registration import normalize_brightness
from stn.tasks import _subjects
from stn.tasks._labels import labels_to_indices
from stn.tasks.base import Task, require_outputs, wrong_task_error

_METRICS = ("lncc+mse", "lncc", "mse", "mi", "raw_mse")
_MSE_WEIGHT = 10  # The metrics "mse" and "lncc+mse" multiply the mean squared error by this.
_LNCC_WINDOW = 5


class Registration(Task):
    """Image registration: training a model to align a moving image to a fixed image.

    The model's input has the moving image's channels followed by the fixed image's channels.
    If the samples are single images, the task forms the pairs itself.

    The model returns a displacement field of shape (N, ndim, *size). For each position in the fixed
    image, the field holds the offset (x, y[, z]) in pixels to the matching position in the moving
    image. The task warps the moving image with this field, and computes the loss and the scores in
    the same way for every model.

    Args:
        metric: How the warped image is compared with the fixed image. "lncc" is 1 minus the local
            normalized cross-correlation, "mse" is 10 times the mean squared difference, "lncc+mse"
            is their sum, and "mi" is the negative mutual information. These four metrics first
            divide each image by its brightness. "raw_mse" is the mean squared difference of the
            unchanged images. Only "mi" suits two scans with different contrasts, such as T1 and T2.
        smoothness: The loss weight of the field's squared spatial gradient.
        padding_mode: How to fill positions outside the moving image: "zeros", "border",
            "reflection" or "circular". A sequence gives one mode per axis, starting with x.
        atlas: The path of a scan to use as the fixed image of every pair.
        atlas_labels: The path of the atlas's label map.
        labels: Two strings, such as ["images", "labels"]. Replacing the first with the second in a
            scan's path gives the path of its label map. Alternatively, a CSV file can name the
            label maps in its label column.
        label_weight: The weight of the Dice loss. With 0, label maps are used only for scores.
        mask_missing: Whether to exclude NaN and infinite voxels from the loss and the scores.
            Otherwise, they count as 0.

    Raises:
        ValueError: If a metric or mode is unknown, or `labels` is not two different strings.

    Examples:
        >>> import torch
        >>> import stn
        >>> image = torch.linspace(0, 1, 256).view(1, 1, 16, 16)
        >>> pair, field = torch.cat([image, image], dim=1), torch.zeros(1, 2, 16, 16)
        >>> loss = stn.tasks.Registration(metric="mse").loss(pair, field, torch.zeros(1))
        >>> round(loss.item(), 6)
        0.0
    """

    headline = "error"
    output_size = 2
    output_name = "field"
    columns = ("error",)

    def __init__(
        self,
        *,
        metric: str = "lncc+mse",
        smoothness: float = 0.04,
        padding_mode: str | Sequence[str] = "border",
        atlas: str | None = None,
        atlas_labels: str | None = None,
        labels: Sequence[str] | None = None,
        label_weight: float = 2.0,
        mask_missing: bool = True,
    ) -> None:
        check_name("metric", metric, _METRICS)
        for mode in [padding_mode] if isinstance(padding_mode, str) else padding_mode:
            check_name("padding_mode", mode, ("zeros", "border", "reflection", "circular"))
        if labels is not None and (isinstance(labels, str) or len(set(labels)) != 2):
            raise ValueError(
                "labels must be two different strings, such as [images,labels], where replacing "
                "the first with the second in a scan's path gives the path of its label map; "
                f"got {labels}"
            )
        self.metric, self.mask_missing = metric, mask_missing
        self.smoothness = check_number("smoothness", smoothness)
        self.padding_mode = padding_mode if isinstance(padding_mode, str) else tuple(padding_mode)
        self.label_weight = check_number("label_weight", label_weight)
        self.atlas, self.atlas_labels, self.labels = atlas, atlas_labels, labels
        self._regions: tuple[int, ...] = ()  # The nonzero labels that occur in the label maps.
        self._pairing: Distortion | None = None
        # Which of a NIfTI file's two affine matrices orients the scans: "sform" or "qform".
        self._form: str | None = None
        self._reads_labels = self._has_missing = False
        self._model_has_loss = False

    @property
    def _has_maps(self) -> bool:
        """Whether each target is a map (1, *size) that marks labeled regions or missing voxels."""
        return bool(self._regions) or self._has_missing

    def read(self, sample: Sample) -> Any:
        """Return the sample's label map (1, *size), or zeros if the data has no label maps."""
        if not self._reads_labels:
            return np.zeros((1, *sample.size), np.int32)
        path = _subjects.label_map_path(sample, *self.labels) if self.labels else sample.path
        return _subjects.read_label_map(path, sample.size, self._form)

    def read_all(self, samples: Samples) -> Tensor:
        """Return the targets of all samples.

        If the data has label maps, or has NaN or infinite voxels that must be masked, each target
        is an integer image. It holds the region labels and a special value at the masked voxels.
        Otherwise, each target is a class index, which is used only to stratify the splits.
        """
        _subjects.check_one_kind(samples)
        self._form = samples.form
        self._reads_labels = bool(self.labels) or _subjects.values_are_paths(samples)
        if self.mask_missing and not self._has_missing:
            self._has_missing = samples.incomplete or _subjects.has_missing_voxels(
                self.atlas, self._form
            )
        if self._reads_labels or self._has_missing:
            maps = super().read_all(samples)
            if self._reads_labels:
                self._record_regions(maps, samples.source)
            if self._has_missing and samples.incomplete:
                _subjects.mark_missing(maps, samples)
            return maps
        try:
            labels, names = labels_to_indices(samples, "keep")
        except InputError:
            labels, names = torch.zeros(len(samples), dtype=torch.int64), []
        self.class_names = self.source_classes = self.source_classes or names
        return labels

    def _record_regions(self, maps: Tensor, source: str) -> None:
        """Record the nonzero labels in `maps`, and make Dice the main score of the task."""
        found = {label for one in maps for label in one.unique().tolist()}
        self._regions = tuple(sorted(found.union(self._regions) - {0}))
        self.headline, self.maximize = "dice", True
        if not self._regions:
            raise InputError(
                f"the label maps of {source} contain only 0; mark each region with a nonzero label"
            )

    def align(self, parts: list[Tensor]) -> list[Tensor]:
        """Give the targets of all data splits the same form. `parts` has one tensor per split.

        If a split has NaN or infinite voxels, its targets are masks of those voxels. The other
        splits have class indices as targets. If both kinds of split occur, the class indices are
        replaced with all-zero masks.
        """
        maps = next((part for part in parts if part.dim() > 1), None)
        if maps is None or self._regions:
            return parts
        return [p if p.dim() > 1 else maps.new_zeros(len(p), *maps.shape[1:]) for p in parts]

    def follow(self, targets: Tensor, mapping: Mapping, size: Size) -> Tensor:
        """Warp label maps with `mapping`, using nearest-neighbor interpolation.

        If `targets` holds one class index per sample instead, return it unchanged.
        """
        return mapping.sample(targets, size, mode="nearest") if targets.dim() > 1 else targets

    def strata(self, targets: Tensor) -> Tensor:
        """Return a value for each sample by which to stratify the data splits.

        Normally, this is the class index. It is 0 for all samples if the task itself combines
        single scans into (moving, fixed) pairs, or if the targets are label maps or masks.
        """
        # Class indices come from folder names. When scans are paired, a folder may stand for a
        # subject instead of a class, so don't stratify by it.
        return super().strata(targets) if self._pairing or self._has_maps else targets

    def default_distortion(self, fitted: Preprocessing) -> Distortion | None:
        """Return a `Distortion` that turns each single scan into a (moving, fixed) pair.

        If there is an atlas, each scan is paired with the atlas. Otherwise, a scan with an odd
        number of channels is paired with another scan. A sample with an even number of channels is
        then assumed to hold both images of a pair already, so the result is None.
        """
        if bool(self.atlas_labels) != bool(self.atlas and self._regions):
            raise InputError(
                "task.atlas_labels, task.atlas and the scans' label maps go together: if "
                "task.atlas is set and the scans have label maps, set task.atlas_labels to the "
                "path of the atlas's label map; otherwise, leave task.atlas_labels unset"
            )
        if self.atlas:
            self._pairing = _subjects.AtlasPairing(
                self.atlas, self.atlas_labels, fitted, self._has_missing
            )
        elif (fitted.channels or 1) % 2:
            self._pairing = _subjects.SubjectPairing()
        return self._pairing

    def check_distortion(self, key: str, distortion: Distortion | None) -> None:
        """Raise `InputError` if the distortion doesn't suit registration or its label maps."""
        if key != "data.distortion":
            return super().check_distortion(key, distortion) if self._has_maps else None
        if distortion and distortion.task != "registration":
            raise wrong_task_error(self, key, distortion.task)
        if (self._has_maps or self.atlas) and not self._pairing:
            raise InputError(
                "label maps, task.atlas and task.mask_missing need samples that are single scans, "
                "so that the task can pair each one with another scan or with the atlas; give one "
                f"scan per sample, and don't set {key}"
            )

    def attach(self, model: nn.Module) -> None:
        """Record whether the model has `loss` and `scores` methods. `check` rejects such models."""
        self._model_has_loss = hasattr(model, "loss") and hasattr(model, "scores")

    def check(self, outputs: Any, targets: Tensor) -> None:
        """Raise `InputError` unless the model returns a field and leaves the loss to the task."""
        # A model with its own loss may return the aligned image instead of a field. The shape check
        # below would miss that if the image had two channels, like a 2D field.
        if self._model_has_loss:
            raise InputError(
                "the model has the methods `loss` and `scores`, but the registration task computes "
                "both; remove them, and return a field of shape (N, ndim, *size) from `forward`"
            )
        shape = outputs.shape[2:] if isinstance(outputs, Tensor) else ()
        if len(shape) < 2 or outputs.shape[1] != len(shape):
            raise InputError(
                "a registration model must return a displacement field (N, ndim, *size), but this "
                "model does not; try model=pyramid"
            )

    def loss(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the image dissimilarity after alignment, plus any smoothness and Dice terms."""
        field, (moving, fixed) = self._field(inputs, outputs), self._images(inputs)
        known = self._valid_mask(targets, field)
        loss = self._dissimilarity(self._warp(moving, field), fixed, known).mean()
        if self.smoothness:
            roughness = sum(field.diff(dim=dim).square().mean() for dim in range(2, field.dim()))
            loss = loss + self.smoothness * roughness
        if self._regions and self.label_weight:
            source, target = self._masks(targets).to(field.dtype).unbind(1)
            loss = loss + self.label_weight * (1 - SF.dice(self._warp(source, field), target))
        return loss

    def scores(self, inputs: Tensor, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Return each pair's scores, as tensors of shape (N,).

        "error" is the task's metric after alignment, and "error_before" is the same metric before
        alignment. "overlap" is the Dice overlap of the pixels above 0.5 in the two aligned images.
        Unless the metric is "raw_mse", each image is first divided by its brightness. "folded" is
        the fraction of pixels where the deformation's Jacobian determinant is not positive. If
        there are label maps, "dice" is their overlap after alignment, and "dice_before" is their
        overlap before alignment.
        """
        field, (moving, fixed) = self._field(inputs, outputs), self._images(inputs)
        aligned, known = self._warp(moving, field), self._valid_mask(targets, field)
        scores = {
            "error": self._dissimilarity(aligned, fixed, known),
            "error_before": self._dissimilarity(moving, fixed, self._valid_mask(targets)),
            "overlap": _foreground_overlap(aligned, fixed, known),
            "folded": _folded_fraction(field),
        }
        if self._regions and targets.dim() > 1:
            source, target = self._masks(targets).unbind(1)
            in_both = source.flatten(2).any(2) & target.flatten(2).any(2)
            for name, masks in (
                ("dice", self._warp(source, field, "nearest")),
                ("dice_before", source),
            ):
                overlaps = SF.dice(masks, target, reduction="none") * in_both
                scores[name] = overlaps.sum(1) / in_both.sum(1).clamp(min=1)
        return scores

    def predict(
        self, inputs: Tensor, outputs: Tensor, samples: Sequence[Sample], folder: Path
    ) -> Sequence[Sequence[Any]]:
        """Return the value of the task's metric for each image pair after alignment."""
        errors = self.scores(inputs, outputs, torch.empty(0))["error"]
        return [(round(error, 6),) for error in errors.tolist()]

    def mapping_of(self, model: nn.Module, pairs: Tensor) -> Mapping:
        """Run the model, and return its mapping from each fixed image to the moving image.

        Args:
            model: The registration model that was passed to `attach`.
            pairs: The moving and fixed images, concatenated as (N, 2 * C, *size).

        Returns:
            The mapping, in normalized coordinates.

        Raises:
            InputError: If the model does not return a field of the images' size.
        """
        field = self._field(pairs, model(pairs))
        return FieldMapping(field / _pixels_per_unit(tuple(field.shape[2:]), field))

    @staticmethod
    def backdrop(inputs: Tensor) -> Tensor:
        """Return the fixed images, which are the second half of the channels of `inputs`.

        Visualizations use them as the background, because a misalignment is easy to see on them.
        """
        return inputs[:, inputs.shape[1] // 2 :]

    def _masks(self, maps: Tensor) -> Tensor:
        """Convert pairs of label maps (N, 2, *size) to boolean masks (N, 2, regions, *size)."""
        regions = constant(vector, *self._regions, like=maps)
        return maps[:, :, None] == regions.view(-1, *[1] * (maps.dim() - 2))

    def _field(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Check that `outputs` is a field for `inputs`, and return it as float32 or float64."""
        self.check(outputs, inputs)
        require_outputs("a field", outputs, [inputs.dim() - 2, *inputs.shape[2:]])
        return at_least_float32(outputs)

    def _images(self, inputs: Tensor) -> Sequence[Tensor]:
        """Split `inputs` into the moving and the fixed images.

        Each image is divided by the brightness of its foreground, unless the metric is "raw_mse".
        """
        images = inputs.chunk(2, dim=1)
        return images if self.metric == "raw_mse" else [*map(normalize_brightness, images)]

    def _warp(self, images: Tensor, field: Tensor, mode: str = "bilinear") -> Tensor:
        """Warp the images with a displacement field (N, ndim, *size) that is given in pixels."""
        offsets = field.movedim(1, -1)
        return SF.grid_sample(images, offsets, mode, self.padding_mode, coords="offset")

    def _valid_mask(self, maps: Tensor, field: Tensor | None = None) -> Tensor | None:
        """Return a mask (N, 1, *size) that is 1 where neither image has a missing voxel nearby.

        A missing voxel is one that is NaN or infinite. If `field` is given, the moving image's
        missing voxels are warped with it first. Return None if the data has no missing voxels.
        """
        if not self._has_missing or maps.dim() == 1:
            return None
        moving, fixed = (maps == _subjects.MISSING).float().chunk(2, dim=1)
        missing = (moving if field is None else self._warp(moving, field.detach())) + fixed
        # Dilate the missing regions, because a missing voxel affects the local correlation in every
        # window that contains it.
        pool = SF.max_pool2d if maps.dim() == 4 else SF.max_pool3d
        return (pool(missing, _LNCC_WINDOW, stride=1, padding=_LNCC_WINDOW // 2) == 0).float()

    def _dissimilarity(self, aligned: Tensor, fixed: Tensor, known: Tensor | None) -> Tensor:
        """Return each pair's error under the task's metric, over the voxels where `known` is 1."""
        if self.metric == "mi":
            return -SF.mutual_information(aligned, fixed, mask=known, reduction="none").mean(1)
        weight = 1 if self.metric == "raw_mse" else _MSE_WEIGHT
        per_voxel = weight * (aligned - fixed).square() if "mse" in self.metric else 0
        if "lncc" in self.metric:
            per_voxel = per_voxel + 1 - SF.lncc(aligned, fixed, _LNCC_WINDOW, reduction="none")
        errors = torch.as_tensor(per_voxel)
        if known is None:
            return errors.flatten(1).mean(1)
        return (errors * known).flatten(1).mean(1) / known.flatten(1).mean(1).clamp(min=1e-6)


def _foreground_overlap(aligned: Tensor, fixed: Tensor, known: Tensor | None) -> Tensor:
    """Return each pair's Dice overlap of the pixels above 0.5, among those where `known` is 1."""
    first, second = (
        (image if known is None else image * known).flatten(1) > 0.5 for image in (aligned, fixed)
    )
    return 1 - (first ^ second).sum(1) / (first.sum(1) + second.sum(1)).clamp(min=1)


def _folded_fraction(field: Tensor) -> Tensor:
    """Return the fraction of each field's pixels whose Jacobian determinant is not positive."""
    gradients = torch.gradient(field.movedim(1, -1), dim=list(range(field.dim() - 2, 0, -1)))
    jacobian = torch.stack(gradients, dim=-1) + torch.eye(len(gradients), device=field.device)
    return (determinant(jacobian) <= 0).flatten(1).float().mean(1)
