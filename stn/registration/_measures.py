"""The figures by which a registration is judged."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._grid import identity
from stn.registration._sampling import resampled
from stn.registration._scan import Scan


def jacobian_range(jacobian: Scan) -> dict[str, float]:
    values = jacobian.values
    return {
        "min": float(values.min()),
        "max": float(values.max()),
        "folded": int((values <= 0).sum()) / values.numel(),
        "log_deviation": float(values.clamp(min=1e-9).log_().std()),
    }


def label_numbers(name: str, scan: Scan) -> Tensor:
    """The label of each voxel. A color counts as the number 0xRRGGBB."""
    values = scan.values
    if values.is_floating_point() and values.frac().any():  # which NaN and infinity fail too
        raise InputError(f"{name} must hold whole numbers; is it a scan, or was it interpolated?")
    if values.dim() > scan.ndim:
        return (values.long() * 256 ** torch.arange(values.shape[-1]).flip(0)).sum(-1).flatten()
    return values.flatten() if values.dtype == torch.uint8 else values.flatten().long()


def dice_table(fixed: Scan, moving: Scan, before: Scan, after: Scan) -> dict[str, Any]:
    """Dice of each label but 0 that both `fixed` and `moving` have, and its mean.

    A label that the warp has lost counts as 0. `before` and `after` share one grid.
    """
    sizes, others = (_counts(label_numbers("a label map", scan)) for scan in (fixed, moving))
    shared = sorted((sizes.keys() & others.keys()) - {0})
    target = label_numbers("fixed_labels", resampled(fixed, [identity(fixed.ndim)], after._grid))
    sizes = _counts(target)
    table: dict[str, Any] = {"labels": {label: {} for label in shared}}
    for when, scan in (("before", before), ("after", after)):
        found = label_numbers("moving_labels", scan)
        hits, others = _counts(found[found == target]), _counts(found)
        for label, scores in table["labels"].items():
            both = sizes.get(label, 0) + others.get(label, 0)
            scores[when] = 2 * hits.get(label, 0) / max(both, 1)
        each = [scores[when] for scores in table["labels"].values()]
        table[when] = sum(each) / len(each) if each else None
    return table


def _counts(labels: Tensor) -> dict[int, int]:
    if len(labels) and 0 <= int(labels.min()) <= int(labels.max()) < 2**16:  # no sorting needed
        return {label: count for label, count in enumerate(labels.bincount().tolist()) if count}
    return dict(zip(*(part.tolist() for part in labels.unique(return_counts=True)), strict=True))
