"""Small functions of each sample's parameters or matrices: the twin of ``common/formulas.h``.

Each takes two inputs, `ndim`, and constants. A matrix is affine, (N, ndim, ndim + 1).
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
    """From an angle, or from a rotation vector by Rodrigues' formula."""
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
    parameters: Tensor, ndim: int, aspect: Sequence[float], turns: bool, scales: bool
) -> Tensor:
    """The matrix of a shift, then any angles, then any logarithm of a scale. It turns pixels."""
    values, axes = list(parameters.unbind(1)), range(ndim)
    scale = values.pop().exp() if scales else torch.ones_like(values[0])
    if turns:
        turn = _rotation(values[ndim:])
        linear = [[scale * turn[i][j] * (aspect[j] / aspect[i]) for j in axes] for i in axes]
    else:
        linear = [[scale * float(i == j) for j in axes] for i in axes]
    return _stacked([[*linear[i], values[i]] for i in axes])


def _placement(angles: Tensor, rest: Tensor, ndim: int, constants: Sequence[float]) -> Tensor:
    """The matrix that shows a source turned, scaled and moved on a canvas.

    `rest` is the scale, then the shift in units of `reach` pixels. A negative `reach` stands for
    the room that the scaled source leaves. The constants are both sizes, x first, and that.
    """
    source, canvas, reach = constants[:ndim], constants[ndim:-1], constants[-1]
    (scale, *shift), turn, axes = rest.unbind(1), _rotation(angles.unbind(1)), range(ndim)
    room = [(canvas[j] - scale * source[j]).clamp(min=0) / 2 if reach < 0 else reach for j in axes]
    rows = []
    for i in axes:
        back = [turn[j][i] / (scale * source[i] / 2) for j in axes]
        moved = _total([back[j] * (shift[j] * room[j]) for j in axes])
        rows.append([*(back[j] * canvas[j] / 2 for j in axes), -moved])
    return _stacked(rows)


def _compose(first: Tensor, second: Tensor, ndim: int, _: Sequence[float]) -> Tensor:
    """Their product, element by element so that neither autocast nor TF32 coarsens it."""
    product = (first[:, :, :ndim, None] * second[:, None]).sum(2)
    return torch.cat([product[..., :ndim], product[..., ndim:] + first[..., ndim:]], 2)


def _penalty(theta: Tensor, _: Tensor, ndim: int, constants: Sequence[float]) -> Tensor:
    """A weighted sum of `Deformation`'s identity, stretch, folding and smoothness.

    The constants are the image's aspect, and those weights.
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
    """The mean squared distance between two windows' points, over the windows' own spread."""
    apart = (before - after).square()
    spread = (before[..., :ndim].square() + after[..., :ndim].square()).sum((1, 2)) / 4
    return (apart[..., :ndim].sum((1, 2)) / 4 + apart[..., ndim].sum(1)) / (spread + 1e-6)


def bounded(steps: Tensor) -> Tensor:
    """A NaN point must not blur its neighbors, nor a far one overflow."""
    return steps.masked_fill(~steps.isfinite(), 0).clamp(-WIDEST_STEP, WIDEST_STEP)


def _footprint(theta: Tensor, _: Tensor, ndim: int, factors: Sequence[float]) -> Tensor:
    """The longest squared step between neighboring points. The factors make pixels of entries."""
    rows, axes = _rows(theta), range(ndim)
    steps = _stacked([[rows[i][j] * factors[i * ndim + j] for j in axes] for i in axes])
    return bounded(steps).square().sum(1).amax(1)


class Signature(NamedTuple):
    """The shapes are one sample's, and `b` is None if it is not used."""

    function: Callable[[Tensor, Tensor, int, Sequence[float]], Tensor]
    a: tuple[int, ...]
    b: tuple[int, ...] | None
    output: tuple[int, ...]
    constants: int


def signatures(ndim: int) -> dict[str, Signature]:
    matrix, angles = (ndim, ndim + 1), 1 if ndim == 2 else 3

    def motion(turns: bool, scales: bool) -> Signature:
        def function(a: Tensor, _: Tensor, ndim: int, aspect: Sequence[float]) -> Tensor:
            return _motion(a, ndim, aspect, turns, scales)

        return Signature(function, (ndim + turns * angles + scales,), None, matrix, ndim)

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
