"""Small per-sample functions of transform parameters and matrices.

This is the reference for ``kernels/common/formulas.h``. Each formula takes two tensors, `ndim`, and
a list of constants. All matrices are affine, with shape (N, ndim, ndim + 1).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stn.backends._params import WIDEST_STEP

Rows = list[list[Tensor]]


def _stacked(rows: Rows) -> Tensor:
    return torch.stack([torch.stack(row, 1) for row in rows], 1)


def _rows(matrix: Tensor) -> Rows:
    return [list(row.unbind(1)) for row in matrix.unbind(1)]


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _rotation(angles: Sequence[Tensor]) -> Rows:
    """Return the rotation matrix of one angle (2D) or of an axis-angle vector (3D)."""
    if len(angles) == 1:
        cos, sin = angles[0].cos(), angles[0].sin()
        return [[cos, -sin], [sin, cos]]
    x, y, z = angles
    angle = (x * x + y * y + z * z + 1e-12).sqrt()
    first, second = angle.sin() / angle, 2 * ((angle / 2).sin() / angle).square()
    return [
        [1 - second * (y * y + z * z), second * x * y - first * z, second * x * z + first * y],
        [second * x * y + first * z, 1 - second * (x * x + z * z), second * y * z - first * x],
        [second * x * z - first * y, second * y * z + first * x, 1 - second * (x * x + y * y)],
    ]


def _motion(
    parameters: Tensor, ndim: int, aspect: Sequence[float], rotates: bool, scales: bool
) -> Tensor:
    """Build an affine matrix from a translation, optional angles and an optional log scale.

    `parameters` holds these values in that order. `aspect` holds the relative lengths of the
    image's axes. The rotation is corrected for these lengths, so that a non-square image is not
    sheared.
    """
    values, axes = list(parameters.unbind(1)), range(ndim)
    scale = values.pop().exp() if scales else torch.ones_like(values[0])
    if rotates:
        rotation = _rotation(values[ndim:])
        linear = [[scale * rotation[i][j] * (aspect[j] / aspect[i]) for j in axes] for i in axes]
    else:
        linear = [[scale * float(i == j) for j in axes] for i in axes]
    return _stacked([[*linear[i], values[i]] for i in axes])


def _placement(
    angles: Tensor, scale_and_shift: Tensor, ndim: int, constants: Sequence[float]
) -> Tensor:
    """Return the sampling matrix that rotates, scales and shifts an image onto an output canvas.

    `scale_and_shift` holds the scale, followed by the shift along each axis. `constants` holds the
    source image's size, the canvas's size, and `max_shift`. Both sizes are in (x, y, z) order.

    A shift of 1 means `max_shift` pixels. If `max_shift` is negative, a shift of 1 instead moves
    the scaled image to the edge of the canvas.
    """
    source, canvas, max_shift = constants[:ndim], constants[ndim:-1], constants[-1]
    (scale, *shift), rotation, axes = (
        scale_and_shift.unbind(1),
        _rotation(angles.unbind(1)),
        range(ndim),
    )
    shift_unit = [
        (canvas[j] - scale * source[j]).clamp(min=0) / 2 if max_shift < 0 else max_shift
        for j in axes
    ]
    rows = []
    for i in axes:
        inverse = [rotation[j][i] / (scale * source[i] / 2) for j in axes]
        moved = _total([inverse[j] * (shift[j] * shift_unit[j]) for j in axes])
        rows.append([*(inverse[j] * canvas[j] / 2 for j in axes), -moved])
    return _stacked(rows)


def _compose(first: Tensor, second: Tensor, ndim: int, _: Sequence[float]) -> Tensor:
    """Compose two affine matrices. Avoid matmul, as autocast or TF32 would lower its precision."""
    product = (first[:, :, :ndim, None] * second[:, None]).sum(2)
    return torch.cat([product[..., :ndim], product[..., ndim:] + first[..., ndim:]], 2)


def _penalty(theta: Tensor, _: Tensor, ndim: int, constants: Sequence[float]) -> Tensor:
    """Return a weighted sum of the identity, stretch, folding and smoothness penalties of theta.

    `stn.geometry.Deformation` defines the penalties. `constants` holds the relative lengths of the
    image's axes, followed by the four weights.
    """
    aspect, weights, axes, rows = constants[:ndim], constants[ndim:], range(ndim), _rows(theta)
    jacobian = _stacked([[rows[i][j] * (aspect[i] / aspect[j]) for j in axes] for i in axes])
    change = [(jacobian[:, i, j] - float(i == j), aspect[j]) for i in axes for j in axes]
    moved = [(value * length).square() * (8 / 27) for value, length in change]
    moved += [(rows[i][ndim] * aspect[i]).square() for i in axes]
    if ndim == 2:
        volume = jacobian[:, 0, 0] * jacobian[:, 1, 1] - jacobian[:, 0, 1] * jacobian[:, 1, 0]
    else:
        volume = (jacobian[:, 0] * torch.cross(jacobian[:, 1], jacobian[:, 2], dim=1)).sum(1)
    terms = [
        _total(moved),
        (jacobian.square().sum(1).clamp(min=1e-12).log() / 2).square().mean(1),
        torch.relu(-volume),
        _total([value.square() for value, _ in change]),
    ]
    weighted = [weight * term for weight, term in zip(weights, terms, strict=True) if weight]
    return _total([torch.zeros_like(volume), *weighted])


def _drift(before: Tensor, after: Tensor, ndim: int, _: Sequence[float]) -> Tensor:
    """Return how different two affine matrices are, relative to the size of what they sample.

    Each matrix samples a region of the input image. The result is the mean squared distance between
    corresponding points of the two regions. This distance is divided by the sum of the two regions'
    squared sizes. A region's squared size is the mean squared distance of its points from its
    center.
    """
    differences = (before - after).square()
    spread = (before[..., :ndim].square() + after[..., :ndim].square()).sum((1, 2)) / 4
    return (differences[..., :ndim].sum((1, 2)) / 4 + differences[..., ndim].sum(1)) / (
        spread + 1e-6
    )


def bounded(steps: Tensor) -> Tensor:
    """Replace non-finite distances between neighboring points by 0, and clamp very large ones.

    Anti-aliasing blurs more where these distances are large. Without this function, a point with a
    NaN coordinate would cause blurring at the neighboring points, and the square of a very large
    distance would overflow.
    """
    return steps.masked_fill(~steps.isfinite(), 0).clamp(-WIDEST_STEP, WIDEST_STEP)


def _footprint(theta: Tensor, _: Tensor, ndim: int, factors: Sequence[float]) -> Tensor:
    """Return the largest squared distance, in input pixels, between neighboring output points.

    `factors` holds one multiplier for each entry of theta's linear part. Each multiplier converts
    its entry to input pixels per output pixel.
    """
    rows, axes = _rows(theta), range(ndim)
    steps = _stacked([[rows[i][j] * factors[i * ndim + j] for j in axes] for i in axes])
    return bounded(steps).square().sum(1).amax(1)


class Signature(NamedTuple):
    """A formula's function, the shapes of its tensors, and the number of its constants.

    The shapes omit the batch dimension. `a` and `b` are the shapes of the two inputs. `b` is None
    if the formula has only one input.
    """

    function: Callable[[Tensor, Tensor, int, Sequence[float]], Tensor]
    a: tuple[int, ...]
    b: tuple[int, ...] | None
    output: tuple[int, ...]
    constants: int


def signatures(ndim: int) -> dict[str, Signature]:
    """Return the signature of every formula for 2D or 3D images, keyed by the formula's name."""
    matrix, angles = (ndim, ndim + 1), 1 if ndim == 2 else 3

    def motion(rotates: bool, scales: bool) -> Signature:
        def function(a: Tensor, _: Tensor, ndim: int, aspect: Sequence[float]) -> Tensor:
            return _motion(a, ndim, aspect, rotates, scales)

        return Signature(function, (ndim + rotates * angles + scales,), None, matrix, ndim)

    return {
        "attention": motion(False, True),
        "rigid": motion(True, False),
        "similarity": motion(True, True),
        "placement": Signature(_placement, (angles,), (1 + ndim,), matrix, 2 * ndim + 1),
        "compose": Signature(_compose, matrix, matrix, matrix, 0),
        "penalty": Signature(_penalty, matrix, None, (), ndim + 4),
        "drift": Signature(_drift, matrix, matrix, (), 0),
        "footprint": Signature(_footprint, matrix, None, (), ndim * ndim),
    }


SIGNATURES = {ndim: signatures(ndim) for ndim in (2, 3)}
