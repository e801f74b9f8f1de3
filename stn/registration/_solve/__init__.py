"""The optimizer behind `register`, which fits a matrix and a displacement field to two images.

- `grids` holds images with their world coordinates, and builds their resolution pyramids.
- `intensities` scales values to [0, 1], and tests whether two images have the same contrast.
- `measures` has the similarity metrics to maximize, and the edge agreement that checks a result.
- `search` finds the initial pose.
- `linear` optimizes the matrix.
- `deform` optimizes the displacement field and removes its folds.
- `stages` runs these stages in order, from coarse to fine resolution.
"""

from __future__ import annotations

import numbers
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._solve.deform import remove_folds
from stn.registration._solve.grids import ImagePyramid, PyramidLevel, from_voxels
from stn.registration._solve.intensities import value_range
from stn.registration._solve.stages import (
    CHANCE_AGREEMENT,
    GOOD_AGREEMENT,
    ProgressCallback,
    PyramidPair,
    align_deformably,
    align_linearly,
)

TRANSFORMS = ("rigid", "similarity", "affine", "deformable")
METRICS = ("auto", "lncc", "mi", "mse")


@dataclass(frozen=True)
class InputImage:
    """An image to register.

    Attributes:
        values: Finite float32 values with 2 or 3 axes.
        affine: The (ndim + 1, ndim + 1) matrix from an index of `values` to world coordinates.
        mask: An optional boolean tensor. Only the voxels where it is true are compared.
    """

    values: Tensor
    affine: Tensor
    mask: Tensor | None = None


@dataclass(frozen=True)
class Solution:
    """The optimizer's result, which maps a fixed point x to `matrix @ (x + field(x))`.

    Attributes:
        matrix: The linear part, in world coordinates. It is float64 and on the CPU.
        field: The displacements in world coordinates, of shape (*fixed size, ndim), or None.
        metric: The name of the similarity metric that was optimized.
        before: How well the edges of the images line up before registration, from 0 to 1.
        after: How well the edges line up after registration, from 0 to 1.
        overlap: The fraction of the smaller image, or of its mask, that is inside the other image.
        failure: The reason why the result is probably wrong, or None.
    """

    matrix: Tensor
    field: Tensor | None
    metric: str
    before: float
    after: float
    overlap: float
    failure: str | None


def solve(
    fixed: InputImage,
    moving: InputImage,
    *,
    transform: str = "deformable",
    metric: str = "auto",
    smoothness: float = 1.0,
    start: Tensor | None = None,
    start_field: Tensor | None = None,
    refine: bool = True,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Align two images with the same number of axes, on the device of their values.

    Args:
        fixed: The reference image.
        moving: The image to align to it.
        transform: One of `TRANSFORMS`.
        metric: One of `METRICS`.
        smoothness: A factor on the widths of the Gaussian blurs that smooth the field.
        start: An initial matrix from the fixed to the moving world, which replaces the search.
        start_field: An initial displacement field, like `Solution.field`. If it is given, the
            matrix is not optimized.
        refine: Whether to optimize. If false, the initial field only has its folds removed, and
            the result is scored.
        progress: A function that is called with the name of the current stage and the fraction
            of the work that is done.
    """
    _check_options(transform, metric, smoothness, start_field)
    report = progress or (lambda stage, done: None)
    with torch.no_grad(), torch.autocast(fixed.values.device.type, enabled=False):
        pair = _build_pyramids(fixed, moving, metric)
        identity = np.eye(pair.ndim + 1)
        matrix = identity if start is None else _checked_matrix("start", start, pair.ndim)
        to_world = pair.fixed.finest.voxels_to_world[:-1, :-1]
        field = None
        if start_field is not None:
            field = _transform_vectors(
                np.linalg.inv(to_world), start_field.to(fixed.values).movedim(-1, 0)[None]
            )
        used_metric = metric
        if refine and field is None:
            given = None if start is None else matrix
            matrix, used_metric = align_linearly(pair, transform, metric, given, report)
        if refine and transform == "deformable":
            field, used_metric = align_deformably(pair, matrix, field, metric, smoothness, report)
        elif field is not None:
            field = remove_folds(field)
        before, after = pair.agreement(identity), pair.agreement(matrix, field)
        overlap = _overlap(pair, matrix)
        undeformed = None if field is None or after > GOOD_AGREEMENT else pair.agreement(matrix)
        if field is not None:
            field = _transform_vectors(to_world, field)[0].movedim(0, -1)
    report("done", 1.0)
    failure = _failure_reason(matrix, after, undeformed, overlap)
    return Solution(torch.from_numpy(matrix), field, used_metric, before, after, overlap, failure)


def _check_options(
    transform: str, metric: str, smoothness: float, start_field: Tensor | None
) -> None:
    for name, value, choices in (("transform", transform, TRANSFORMS), ("metric", metric, METRICS)):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    if not isinstance(smoothness, numbers.Real) or not 0 < smoothness <= 100:
        raise InputError(f"smoothness must be above 0 and at most 100, got {smoothness!r}")
    if start_field is not None and transform != "deformable":
        raise InputError(
            f"an initial displacement field needs transform=deformable, got {transform!r}"
        )
    if start_field is not None and not start_field.sum().isfinite():
        raise InputError("the initial displacement field contains NaN or infinity")


def _checked_matrix(name: str, matrix: Tensor, ndim: int) -> np.ndarray:
    array = matrix.detach().cpu().numpy().astype(float)
    if array.shape != (ndim + 1, ndim + 1) or not np.isfinite(array).all():
        raise InputError(
            f"{name} must be a finite {ndim + 1}x{ndim + 1} matrix, got {array.tolist()}"
        )
    if not np.linalg.cond(array[:-1, :-1]) < 1e8:
        raise InputError(f"{name} must have an inverse, got {array.tolist()}")
    return array


def _build_pyramids(fixed: InputImage, moving: InputImage, metric: str) -> PyramidPair:
    images, ranges = {"fixed": fixed, "moving": moving}, []
    for name, image in images.items():
        size = tuple(image.values.shape)
        if len(size) not in (2, 3) or len(size) != fixed.values.dim() or min(size) < 2:
            expected = "2 or 3 axes, the same number as the other image, each of at least 2 voxels"
            raise InputError(f"the {name} image must have {expected}, got {size}")
        if image.mask is not None and not image.mask.any():
            raise InputError(f"the {name} image's mask is empty")
        ranges.append(value_range(image.values, image.mask))
        if ranges[-1][0] == ranges[-1][1]:
            where = "" if image.mask is None else " inside its mask"
            raise InputError(
                f"the {name} image has one value everywhere{where}, so there is nothing to align"
            )
    if metric == "mse":  # MSE compares values directly, so both images must be scaled alike.
        ranges = [(float(np.min(ranges)), float(np.max(ranges)))] * 2
    pyramids = []
    for (name, image), (low, high) in zip(images.items(), ranges, strict=True):
        ndim = image.values.dim()
        values = (image.values.contiguous() - low).div_(high - low).clamp_(0, 1)[None, None]
        mask = None if image.mask is None else image.mask.contiguous().to(values)[None, None]
        affine = _checked_matrix(f"the {name} image's affine", image.affine, ndim)
        x_first = affine[:, [*reversed(range(ndim)), ndim]]
        to_world = x_first @ np.linalg.inv(from_voxels(image.values.shape))
        pyramids.append(ImagePyramid(PyramidLevel(values, mask, to_world)))
    return PyramidPair(*pyramids)


def _transform_vectors(matrix: np.ndarray, field: Tensor) -> Tensor:
    """Multiply each vector of `field` by `matrix`, without a matmul, which may use TF32."""
    result = field.new_empty(field.shape)
    for out, row in zip(result[0], matrix.tolist(), strict=True):
        torch.mul(field[0, 0], row[0], out=out)
        for component, weight in zip(field[0, 1:], row[1:], strict=True):
            if weight != 0:
                out.add_(component, alpha=weight)
    return result


def _overlap(pair: PyramidPair, matrix: np.ndarray) -> float:
    """Return the fraction of the smaller image that lies inside the other after alignment."""
    fractions = []
    for one, between in (
        (pair, matrix),
        (PyramidPair(pair.moving, pair.fixed), np.linalg.inv(matrix)),
    ):
        own, other = one.at(one.evaluation_level, between)
        fractions.append(
            (other.overlap_weights(other.theta(between, own), own).sum() / own.valid.sum()).item()
        )
    return min(max(fractions), 1.0)


def _failure_reason(
    matrix: np.ndarray, agreement: float, undeformed: float | None, overlap: float
) -> str | None:
    """Return the reason why a registration has probably failed, or None if it looks plausible.

    `agreement` is the final edge agreement. `undeformed` is the edge agreement under the matrix
    alone, and is None if there is no displacement field or the final agreement is good.
    """
    scales = np.linalg.svd(matrix[:-1, :-1], compute_uv=False)
    if overlap < 0.2:
        return f"only {overlap:.0%} of the smaller image lies inside the other"
    if scales[0] > 3 * scales[-1]:
        ratio = scales[0] / scales[-1]
        return f"the matrix stretches one direction {ratio:.1f} times as much as another"
    # A deformation can line up some edges of any two images, so the matrix alone must also give
    # an agreement above chance.
    if undeformed is not None and (agreement < 0.3 or undeformed < CHANCE_AGREEMENT):
        return (
            "the edges of the images line up no better than those of unrelated images "
            f"(score {agreement:.2f}, where 1 is perfect)"
        )
    if agreement < CHANCE_AGREEMENT:
        return (
            "the edges of the images line up little better than by chance "
            f"(score {agreement:.2f}, where 1 is perfect)"
        )
    return None
