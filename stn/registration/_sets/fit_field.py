"""Fitting the displacement field of one frame, once its matrix is known."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch import Tensor

from stn.registration._solve import Schedule
from stn.registration._solve.deform import transform_field
from stn.registration._solve.field_stage import FieldStage
from stn.registration._solve.intensities import value_range
from stn.registration._solve.nuisance import denoised, noise_blur
from stn.registration._solve.pyramid import ImagePyramid, PyramidLevel, PyramidPair


def fit_field(
    template: PyramidLevel,
    region: Tensor | None,
    frame: PyramidLevel,
    matrix: np.ndarray,
    metric: str,
    draft_level: int | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """Return the displacement field that aligns `frame` to `template`, on the template's grid.

    `_solve.deform` defines the field's layout and units. If `draft_level` is given, the fit stops
    at that pyramid level. It then also skips the trials that choose the smoothness, unless an image
    is noisy.
    """
    fixed = template if region is None else replace(template, mask=template.valid * region)
    blurs = [noise_blur(level) for level in (fixed, frame)]
    levels = [denoised(level, blur) for level, blur in zip((fixed, frame), blurs, strict=True)]
    pair = PyramidPair(*(ImagePyramid(_scaled(x)) for x in levels))
    schedule = Schedule(finest_level=draft_level or 0)
    stage = FieldStage(pair, matrix, metric, schedule, None, max(blurs), is_symmetric=False)
    smoothness = None if draft_level is None or any(blurs) else 1.0
    field = stage.run(start, smoothness, lambda done: None).field
    return template.values.new_zeros(1, fixed.ndim, *fixed.size) if field is None else field


def _scaled(level: PyramidLevel) -> PyramidLevel:
    low, high = value_range(level.values, None if level.mask is None else level.mask > 0.5)
    return replace(level, values=(level.values - low).div_(high - low or 1).clamp_(0, 1))


def in_world_units(field: Tensor, level: PyramidLevel) -> Tensor:
    """Convert a field from voxels of `level` to world units, with the shape (*size, ndim)."""
    return transform_field(level.voxels_to_world[:-1, :-1], field)[0].movedim(0, -1)
