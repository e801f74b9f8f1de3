"""Measures of a registration's quality: Jacobian statistics and Dice scores."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stn._base.errors import InputError
from stn.registration import _values
from stn.registration._grid import VoxelGrid, identity
from stn.registration._sampling import resample
from stn.registration._scan import Scan, ScanLike, as_scan, in_world_of


def jacobian_range(jacobian: Scan) -> dict[str, float]:
    values = jacobian.values
    return {
        "min": float(values.min()),
        "max": float(values.max()),
        "folded": int((values <= 0).sum()) / values.numel(),
        "log_deviation": float(values.clamp(min=1e-9).log_().std()),
    }


def checked_labels(name: str, source: ScanLike, grid: VoxelGrid | None) -> Scan:
    """Read a label map, and check that its values are whole numbers.

    If `grid` is given, the label map is returned in the coordinate system of `grid`. `name` is used
    in error messages.
    """
    scan = as_scan(name, source, labels=True)
    scan = in_world_of(grid, scan, name, name.removesuffix("_labels")) if grid else scan
    values = scan.values
    if values.is_floating_point() and values.frac().any():  # This also rejects NaN and infinity.
        raise InputError(
            f"{name} must hold whole numbers; check that it is a label map and not an intensity "
            "image, and that it was not interpolated"
        )
    return scan


def _numbers(scan: Scan) -> Tensor:
    return _values.label_numbers(scan.values.cpu(), scan.ndim, scan._storage).flatten()


def dice_table(fixed: Scan, moving: Scan, before: Scan, after: Scan) -> dict[str, Any]:
    """Compute the Dice score of each label, and the mean, before and after registration.

    Only nonzero labels that occur in both `fixed` and `moving` are scored. `before` and `after`
    hold the moving labels, resampled onto one common grid. The registration's transform was applied
    to `after`, but not to `before`. A label that disappears in the resampling scores 0.
    """
    for name, scan in (("fixed_labels", fixed), ("moving_labels", moving)):
        _values.check_background(name, scan.values, scan.ndim, scan._storage)
    fixed_sizes, moving_sizes = (_counts(_numbers(scan)) for scan in (fixed, moving))
    shared = sorted((fixed_sizes.keys() & moving_sizes.keys()) - {0})
    target = _numbers(resample(fixed, [identity(fixed.ndim)], after._grid))
    fixed_sizes = _counts(target)
    table: dict[str, Any] = {"labels": {label: {} for label in shared}}
    for when, scan in (("before", before), ("after", after)):
        found = _numbers(scan)
        intersections, moving_sizes = _counts(found[found == target]), _counts(found)
        for label, scores in table["labels"].items():
            size_sum = fixed_sizes.get(label, 0) + moving_sizes.get(label, 0)
            scores[when] = 2 * intersections.get(label, 0) / max(size_sum, 1)
        per_label = [scores[when] for scores in table["labels"].values()]
        table[when] = sum(per_label) / len(per_label) if per_label else None
    return table


def _counts(labels: Tensor) -> dict[int, int]:
    # If the label values are small, use `bincount`, which avoids the sort that `unique` needs.
    if len(labels) and 0 <= int(labels.min()) <= int(labels.max()) < 2**16:
        return {label: count for label, count in enumerate(labels.bincount().tolist()) if count}
    return dict(zip(*(part.tolist() for part in labels.unique(return_counts=True)), strict=True))
