"""The optimizer behind `register`, which fits a matrix and a displacement field to two images.

The modules of this package are:

- `inputs` scales the images to [0, 1] and builds their image pyramids with `pyramid`.
- `nuisance` finds hot pixels, noise and padding, so that `inputs` can remove them.
- `matrix_stage` finds and refines the matrix. It uses `search`, which takes candidate matrices
  from `correlate` and `poses`. `linear` optimizes the candidates.
- `field_stage` chooses how much to deform, and `deform` optimizes the displacement field.
- `measures` has the similarity metrics to maximize, and `intensities` helps to choose one.
- `evidence` compares results by edge alignment, which none of the optimizers maximizes directly.
- `landmarks` and `schedule` hold the user's matching points and numbers of optimization steps.
- `slabs` limits the memory that large images need on a GPU.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._solve.deform import (
    field_from_world,
    remove_folds,
    transform_field,
    warp_moving,
)
from stn.registration._solve.evidence import (
    GOOD_AGREEMENT,
    edge_evidence,
    evidence_for,
    prominence,
    remaining_shift,
)
from stn.registration._solve.field_stage import TRIAL_VOXELS, FieldFit, FieldStage
from stn.registration._solve.inputs import InputImage, Views, checked_array
from stn.registration._solve.landmarks import Landmarks
from stn.registration._solve.matrix_stage import MatrixStage
from stn.registration._solve.nuisance import blur_difference
from stn.registration._solve.pyramid import (
    ImagePyramid,
    PyramidLevel,
    PyramidPair,
    has_perspective,
    project,
    resized,
    tangent,
    total,
)
from stn.registration._solve.schedule import Schedule

__all__ = ["METRICS", "TRANSFORMS", "InputImage", "Landmarks", "Schedule", "Solution", "solve"]

TRANSFORMS = ("translation", "rigid", "similarity", "affine", "projective", "deformable")
METRICS = ("auto", "lncc", "mi", "mse")

# The values of `prominence` that count as strong and as weak evidence of a true match. Unrelated
# images seldom reach the first, even after a search for the best matrix.
_STRONG, _WEAK = 5.0, 3.0
# The registration counts as failed if the ratio of the matrix's largest scale factor to its
# smallest exceeds this value. Tilting a plane 80 degrees away from a camera gives about this ratio.
_MAX_STRETCH = 6.0
# Mapping a point from the fixed image to the moving image and back should give the same point. The
# registration counts as failed if the median error of that round trip exceeds this fraction of the
# fixed image's side length.
_MAX_ROUND_TRIP = 0.025


@dataclass(frozen=True)
class Solution:
    """The optimizer's result. It maps a point x of the fixed image to `matrix @ (x + field(x))`.

    Attributes:
        matrix: The linear part, in world coordinates. It is float64 and on the CPU.
        field: The displacements in world coordinates, of shape (*fixed size, ndim), or None.
        metric: The name of the similarity metric that was optimized.
        before: How well the edges of the images line up before registration, from 0 to 1.
        after: How well the edges line up after registration, from 0 to 1.
        overlap: The fraction of the smaller image, or of its mask, that is inside the other image.
        failure: The reason why the result is probably wrong, or None.
        uncertainty: The estimated error in world units, on a coarse grid with the fixed image's
            field of view. It is NaN where the images were not compared.
    """

    matrix: Tensor
    field: Tensor | None
    metric: str
    before: float
    after: float
    overlap: float
    failure: str | None
    uncertainty: Tensor


def solve(
    fixed: InputImage,
    moving: InputImage,
    *,
    transform: str = "deformable",
    metric: str = "auto",
    smoothness: float | None = None,
    schedule: Schedule | None = None,
    landmarks: Landmarks | None = None,
    start: Tensor | None = None,
    start_field: Tensor | None = None,
    refine: bool = True,
    progress: Callable[[str, float], None] | None = None,
) -> Solution:
    """Align two images with the same number of axes, on the device of their values.

    Args:
        fixed: The reference image.
        moving: The image to align to it.
        transform: One of `TRANSFORMS`.
        metric: One of `METRICS`.
        smoothness: A multiplier for the width of the Gaussian blur that smooths the displacement
            field. If it is None, it is chosen automatically.
        schedule: The number of optimization steps on each pyramid level.
        landmarks: Corresponding points that steer the fit.
        start: An initial matrix from fixed to moving world coordinates. If it is given, the search
            for an initial matrix is skipped.
        start_field: An initial displacement field, with the same shape and units as
            `Solution.field`. If it is given, the matrix is not optimized.
        refine: Whether to optimize `start_field`. If false, the folds in `start_field` are removed
            and the result is scored without further changes.
        progress: A function that is called with the name of the current stage and the fraction
            of the work that is done.
    """
    ndim, schedule = fixed.values.dim(), schedule or Schedule()
    _check_options(transform, metric, smoothness, start_field, ndim)
    report = progress or (lambda stage, done: None)
    with torch.no_grad(), torch.autocast(fixed.values.device.type, enabled=False):
        views = Views(fixed, moving, metric)
        given = None if start is None else checked_array("start", start, ndim)
        stage, group = MatrixStage(views, metric, schedule, landmarks), transform
        to_world = views.whole.fixed.finest.voxels_to_world[:-1, :-1]
        fit, blur, fine_metric = FieldFit(None, metric, None), views.noise_blur, None
        report("start", 0)
        if start_field is not None:
            matrix = np.eye(ndim + 1) if given is None else given
            pair, shifts = views.for_fitting(matrix), start_field.to(fixed.values).movedim(-1, 0)
            fit = fit._replace(field=transform_field(np.linalg.inv(to_world), shifts[None]))
        elif transform != "deformable":
            pair, matrix = stage.find(group, given)
        else:
            group = "projective" if ndim == 2 else "affine"
            pair, matrix = stage.find(group, given)
            if ndim == 2:
                group, matrix = stage.simplify(pair, matrix)
            # If the edges already line up well, a deformation may be unnecessary. A later step
            # compares the alignment with and without a deformation. Refine the matrix now, so that
            # this comparison is fair.
            if evidence_for(pair, matrix).agreement > GOOD_AGREEMENT:
                matrix, fine_metric = stage.refine(pair, matrix, group, TRIAL_VOXELS)
                blur = max(blur, blur_difference(pair, matrix))
        if fit.field is not None and not refine:
            fit = fit._replace(field=remove_folds(fit.field))
        elif transform == "deformable":
            deformer = FieldStage(pair, matrix, metric, schedule, landmarks, blur)
            fit = _without_perspective(deformer).run(
                fit.field, smoothness, lambda done: report("deformable", 0.2 + 0.8 * done)
            )
        if fit.field is None and start_field is None:
            report("linear", 0.5)
            matrix, fine_metric = stage.refine(pair, matrix, group, metric=fine_metric)
            fit = fit._replace(metric=fine_metric)
        linear = matrix
        if transform == "deformable":
            matrix, field = _as_affine_and_field(pair.fixed.finest, matrix, fit.field)
            fit = fit._replace(field=field)
        solution = _assessed(views, pair, linear, matrix, fit)
    report("done", 1.0)
    return solution


def _check_options(
    transform: str, metric: str, smoothness: float | None, start_field: Tensor | None, ndim: int
) -> None:
    for name, value, choices in (("transform", transform, TRANSFORMS), ("metric", metric, METRICS)):
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    if transform == "projective" and ndim != 2:
        raise InputError("transform=projective is for 2D images; use transform=affine for volumes")
    if not (smoothness is None or (isinstance(smoothness, numbers.Real) and 0 < smoothness <= 100)):
        raise InputError(f"smoothness must be above 0 and at most 100, got {smoothness!r}")
    if start_field is not None and transform != "deformable":
        raise InputError(
            f"an initial displacement field needs transform=deformable, got {transform!r}"
        )
    if start_field is not None and not start_field.sum().isfinite():
        raise InputError("the initial displacement field contains NaN or infinity")


def _without_perspective(stage: FieldStage) -> FieldStage:
    """Return an equivalent `FieldStage` with an affine matrix, which the field optimizer needs.

    If the matrix has perspective, the moving image is warped by it, and the new stage gets the
    identity matrix.
    """
    matrix, marks = stage.matrix, stage.landmarks
    if not has_perspective(matrix):
        return stage
    fixed, moving = stage.pair.at(0, matrix)
    warped = PyramidLevel(*warp_moving(replace(fixed, mask=None), moving, matrix), fixed.grid)
    pair = PyramidPair(stage.pair.fixed, ImagePyramid(warped))
    marks = marks and replace(marks, moving=project(np.linalg.inv(matrix), marks.moving))
    return replace(stage, pair=pair, matrix=np.eye(len(matrix)), landmarks=marks)


def _as_affine_and_field(
    fixed: PyramidLevel, matrix: np.ndarray, field: Tensor | None
) -> tuple[np.ndarray, Tensor]:
    """Return the same transform as an affine matrix and a displacement field.

    If `matrix` has perspective, the returned field includes that part of the transform.
    """
    if field is None:
        field = fixed.values.new_zeros(1, fixed.ndim, *fixed.size)
    if not has_perspective(matrix):
        return tangent(matrix, fixed.center), field
    affine, points = tangent(matrix, fixed.center), fixed.world_points()
    shifts = field[0].movedim(0, -1).cpu().numpy() @ fixed.voxels_to_world[:-1, :-1].T
    mapped = project(np.linalg.solve(affine, matrix), points + shifts)
    return affine, field_from_world(mapped - points, fixed)


def _assessed(
    views: Views, pair: PyramidPair, linear: np.ndarray, matrix: np.ndarray, fit: FieldFit
) -> Solution:
    """Return the fit as a `Solution`, with its scores and the reason for any likely failure.

    `linear` is the matrix as it was fitted. It differs from `matrix` if its perspective part was
    moved into the displacement field.
    """
    level, identity = pair.evaluation_level, np.eye(len(matrix))
    fixed, moving = pair.at(level, matrix)
    warped, weights = warp_moving(fixed, moving, matrix, fit.field)
    before = edge_evidence(fixed, *warp_moving(*pair.at(level, identity), identity)).agreement
    after = edge_evidence(fixed, warped, weights).agreement
    errors = remaining_shift(fixed, warped, weights) if fit.round_trip is None else fit.round_trip
    uncertainty = errors.where(resized(weights, errors.shape[2:]) > 0.5, torch.nan)[0, 0]
    stretches = np.linalg.svd(tangent(linear, fixed.center)[:-1, :-1], compute_uv=False)
    failure = None
    if stretches[0] > _MAX_STRETCH * stretches[-1]:
        ratio = stretches[0] / stretches[-1]
        failure = f"the matrix stretches one direction {ratio:.1f} times as much as another"
    elif not _is_above_chance(views, pair, linear, after):
        failure = (
            "the edges of the images line up no better than those of unrelated images "
            f"(score {after:.2f}, where 1 is perfect)"
        )
    elif fit.round_trip is not None:
        median = float(uncertainty.cpu().nanmedian())
        if median > _MAX_ROUND_TRIP * fixed.volume ** (1 / fixed.ndim):
            failure = (
                "the deformation disagrees with the one that is found in the opposite direction, "
                f"by a median of {median:.3g} in world units"
            )
    field = fit.field
    if field is not None:
        field = transform_field(pair.fixed.finest.voxels_to_world[:-1, :-1], field)[0].movedim(
            0, -1
        )
    matrix = matrix / (matrix[-1, :-1] @ fixed.center + matrix[-1, -1])
    overlap = _overlap(pair, linear)
    return Solution(
        torch.from_numpy(matrix), field, fit.metric, before, after, overlap, failure, uncertainty
    )


def _is_above_chance(views: Views, pair: PyramidPair, matrix: np.ndarray, after: float) -> bool:
    """Return whether `matrix` lines up the edges of the images better than chance would.

    `after` is the agreement of the edges in the final result. A good agreement is no proof, because
    a deformation can line up some edges even between unrelated images. It only lowers the evidence
    that the matrix needs.
    """

    def reaches(view: PyramidPair, needed: float, levels: tuple[int, ...] = (1, 0)) -> bool:
        return any(prominence(view, matrix, coarser) > needed for coarser in levels)

    if after >= GOOD_AGREEMENT:
        # Also try a coarser level, because a small shift changes little in a very smooth image.
        return reaches(pair, _WEAK, (1, 2, 0))
    # Any two round objects have matching outlines, so their insides must match too.
    return reaches(pair, _STRONG) and reaches(views.interior, _WEAK)


def _overlap(pair: PyramidPair, matrix: np.ndarray) -> float:
    """Return the fraction of the smaller image that lies inside the other after alignment."""
    fractions = []
    for one, between in ((pair, matrix), (pair.swapped, np.linalg.inv(matrix))):
        own, other = one.at(one.evaluation_level, between)
        weights = other.overlap_weights(other.theta(between, own), own)
        fractions.append(total(weights) / total(own.valid))
    return min(max(fractions), 1.0)
