"""Conversion and validation of the points that users give to a thin-plate spline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stn.functional._ops.operator import is_plain_eager
from stn.geometry._numerics import at_least_float32


def holds_points(control: Any) -> bool:
    """Return whether `control` holds coordinates (an array or nested list), not point counts."""
    if isinstance(control, Sequence) and not isinstance(control, str):
        return any(holds_points(item) or isinstance(item, Sequence) for item in control)
    return getattr(control, "ndim", 0) > 0


def as_points(name: str, values: Any, ranks: tuple[int, ...]) -> Tensor:
    """Convert `values` to a tensor of points, and check that all coordinates are finite.

    The tensor's number of dimensions must be one of `ranks`.
    """
    expected = f"{name} must be points of shape (P, ndim){' or (N, P, ndim)' * (3 in ranks)}"
    try:
        points = values if isinstance(values, Tensor) else torch.tensor(_as_lists(values))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}, got {values!r}") from error
    if points.dim() not in ranks or points.shape[-1] not in (1, 2, 3):
        raise ValueError(f"{expected} with ndim 1, 2 or 3, got shape {tuple(points.shape)}")
    if is_plain_eager(points) and not points.isfinite().all():
        index = (~points.isfinite()).nonzero()[0, :-1].tolist()
        raise ValueError(f"{name} must be finite, but {name}{index} is not; leave that point out")
    return at_least_float32(points)


def _as_lists(values: Any) -> Any:
    """Convert arrays to lists, because `torch.tensor` rejects arrays with negative strides."""
    if isinstance(values, Sequence) and not isinstance(values, str):
        return [_as_lists(item) for item in values]
    return values.tolist() if hasattr(values, "tolist") else values


def check_determines_spline(name: str, points: Tensor, must_differ: bool = True) -> None:
    """Raise ValueError unless each set in `points` (N, P, ndim) defines a unique spline."""
    count, ndim = points.shape[1:]
    needed = {1: "2 different points", 2: "3 points that are not on one line"}.get(
        ndim, "4 points that are not in one plane"
    )
    if count <= ndim:
        raise ValueError(f"{name} must include {needed}, got only {count}")
    if not is_plain_eager(points):
        return
    points = points.detach().cpu().double()
    # The tolerance is a little above the rounding error of float32 coordinates.
    flat = torch.linalg.matrix_rank(points - points.mean(1, keepdim=True), atol=1e-6) < ndim
    if flat.any():
        raise ValueError(f"{name} must include {needed}, got {points[flat][0].tolist()}")
    repeated = (torch.cdist(points, points, p=math.inf) < 1e-6).triu(1)
    if must_differ and repeated.any():
        sample, first, second = repeated.nonzero()[0].tolist()
        raise ValueError(
            f"{name} must all be different, but points {first} and {second} are both at "
            f"{points[sample, first].tolist()}; remove one of them"
        )
