"""The optimizer behind `register`: from two images in the world to a matrix and a field.

==============  ===================================================================================
`grids`         An image's place in the world, and its pyramid
`intensities`   Values into [0, 1]; whether two images share a scale
`measures`      What is maximized, and the evidence by which the result is judged
`search`        The start
`linear`        The matrix
`deform`        The field, and keeping it from folding
`stages`        Their order, from coarse to fine
==============  ===================================================================================
"""

from __future__ import annotations

import numbers
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._solve.deform import unfolded
from stn.registration._solve.grids import Grid, Pyramid, from_voxels
from stn.registration._solve.intensities import value_range
from stn.registration._solve.stages import (
    CHANCE_AGREEMENT,
    GOOD_AGREEMENT,
    Pair,
    Report,
    align_deformably,
    align_linearly,
)

TRANSFORMS = ("rigid", "similarity", "affine", "deformable")
METRICS = ("auto", "lncc", "mi", "mse")


@dataclass(frozen=True)
class Image:
    values: Tensor  # finite float32, with 2 or 3 axes
    affine: Tensor  # (ndim + 1, ndim + 1), from an index of `values` to the world
    mask: Tensor | None = None  # bool; only what it shows counts


@dataclass(frozen=True)
class Solution:
    """The point x of the fixed image's world lies at `matrix @ (x + field(x))` in the other's."""

    matrix: Tensor  # float64, on the CPU
    field: Tensor | None  # (*fixed size, ndim), in the world's units and axes
    metric: str
    before: float  # how well the edges line up, from 0 to 1, as the images lie in the world
    after: float
    overlap: float  # the share of the smaller image, or of its mask, that lies inside the other
    doubt: str | None  # why the result is probably wrong


def solve(
    fixed: Image,
    moving: Image,
    *,
    transform: str = "deformable",
    metric: str = "auto",
    smoothness: float = 1.0,
    start: Tensor | None = None,
    start_field: Tensor | None = None,
    refine: bool = True,
    progress: Report | None = None,
) -> Solution:
    """Align two images with the same number of axes, on the device of their values.

    Args:
        smoothness: Scales the blurs of the field.
        start: A matrix like the solution's, which is refined in place of a search.
        start_field: A field like the solution's. With it the matrix stays as it is.
        refine: If false, the start is only unfolded and judged.
        progress: Is called with the stage's name and the share of all work that is done.
    """
    _check(transform, metric, smoothness, start_field)
    report = progress or (lambda stage, done: None)
    with torch.no_grad(), torch.autocast(fixed.values.device.type, enabled=False):
        pair = _pair(fixed, moving, metric)
        identity = np.eye(pair.ndim + 1)
        matrix = identity if start is None else _invertible("start", start, pair.ndim)
        to_world = pair.fixed.finest.voxels_to_world[:-1, :-1]
        field = None
        if start_field is not None:
            field = _mixed(
                np.linalg.inv(to_world), start_field.to(fixed.values).movedim(-1, 0)[None]
            )
        chosen = metric
        if refine and field is None:
            given = None if start is None else matrix
            matrix, chosen = align_linearly(pair, transform, metric, given, report)
        if refine and transform == "deformable":
            field, chosen = align_deformably(pair, matrix, field, metric, smoothness, report)
        elif field is not None:
            field = unfolded(field)
        before, after = pair.agreement(identity), pair.agreement(matrix, field)
        overlap = _overlap(pair, matrix)
        undeformed = None if field is None or after > GOOD_AGREEMENT else pair.agreement(matrix)
        if field is not None:
            field = _mixed(to_world, field)[0].movedim(0, -1)
    report("done", 1.0)
    doubt = _doubt(matrix, after, undeformed, overlap)
    return Solution(torch.from_numpy(matrix), field, chosen, before, after, overlap, doubt)


def _check(transform: str, metric: str, smoothness: float, start_field: Tensor | None) -> None:
    for name, value, choices in (("transform", transform, TRANSFORMS), ("metric", metric, METRICS)):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    if not isinstance(smoothness, numbers.Real) or not 0 < smoothness <= 100:
        raise InputError(f"smoothness must be above 0 and at most 100, got {smoothness!r}")
    if start_field is not None and transform != "deformable":
        raise InputError(f"a start that deforms needs transform=deformable, got {transform!r}")
    if start_field is not None and not start_field.sum().isfinite():
        raise InputError("the start's field must be finite")


def _invertible(name: str, matrix: Tensor, ndim: int) -> np.ndarray:
    array = matrix.detach().cpu().numpy().astype(float)
    if array.shape != (ndim + 1, ndim + 1) or not np.isfinite(array).all():
        raise InputError(
            f"{name} must be a finite {ndim + 1}x{ndim + 1} matrix, got {array.tolist()}"
        )
    if not np.linalg.cond(array[:-1, :-1]) < 1e8:
        raise InputError(f"{name} must have an inverse, got {array.tolist()}")
    return array


def _pair(fixed: Image, moving: Image, metric: str) -> Pair:
    images, ranges = {"fixed": fixed, "moving": moving}, []
    for name, image in images.items():
        size = tuple(image.values.shape)
        if len(size) not in (2, 3) or len(size) != fixed.values.dim() or min(size) < 2:
            expected = "2 or 3 axes, as many as the other, each of at least 2 voxels"
            raise InputError(f"the {name} image must have {expected}, got {size}")
        if image.mask is not None and not image.mask.any():
            raise InputError(f"the {name} image's mask is empty")
        ranges.append(value_range(image.values, image.mask))
        if ranges[-1][0] == ranges[-1][1]:
            where = "" if image.mask is None else " inside its mask"
            raise InputError(f"the {name} image has one value everywhere{where}: nothing to align")
    if metric == "mse":  # it compares the values as they are
        ranges = [(float(np.min(ranges)), float(np.max(ranges)))] * 2
    pyramids = []
    for (name, image), (low, high) in zip(images.items(), ranges, strict=True):
        ndim = image.values.dim()
        values = (image.values.contiguous() - low).div_(high - low).clamp_(0, 1)[None, None]
        mask = None if image.mask is None else image.mask.contiguous().to(values)[None, None]
        affine = _invertible(f"the {name} image's affine", image.affine, ndim)
        x_first = affine[:, [*reversed(range(ndim)), ndim]]
        to_world = x_first @ np.linalg.inv(from_voxels(image.values.shape))
        pyramids.append(Pyramid(Grid(values, mask, to_world)))
    return Pair(*pyramids)


def _mixed(matrix: np.ndarray, field: Tensor) -> Tensor:
    """The matrix times each vector. A GPU might run a matrix product in lower precision."""
    result = field.new_empty(field.shape)
    for out, row in zip(result[0], matrix.tolist(), strict=True):
        torch.mul(field[0, 0], row[0], out=out)
        for component, weight in zip(field[0, 1:], row[1:], strict=True):
            if weight != 0:
                out.add_(component, alpha=weight)
    return result


def _overlap(pair: Pair, matrix: np.ndarray) -> float:
    shares = []
    for one, between in ((pair, matrix), (Pair(pair.moving, pair.fixed), np.linalg.inv(matrix))):
        own, other = one.at(one.judged_level, between)
        shares.append((other.shared(other.theta(between, own), own).sum() / own.valid.sum()).item())
    return min(max(shares), 1.0)


def _doubt(
    matrix: np.ndarray, agreement: float, undeformed: float | None, overlap: float
) -> str | None:
    stretches = np.linalg.svd(matrix[:-1, :-1], compute_uv=False)
    if overlap < 0.2:
        return f"only {overlap:.0%} of the smaller image lies inside the other"
    if stretches[0] > 3 * stretches[-1]:
        ratio = stretches[0] / stretches[-1]
        return f"the matrix stretches one direction {ratio:.1f} times as much as another"
    # A field can line up some edges of any two images, so the matrix must agree a little too.
    if undeformed is not None and (agreement < 0.3 or undeformed < CHANCE_AGREEMENT):
        return f"the images' edges line up no better than unrelated ones do ({agreement:.2f} of 1)"
    if agreement < CHANCE_AGREEMENT:
        return f"the images' edges line up little better than by chance ({agreement:.2f} of 1)"
    return None
