"""Solves f(x) = y for many 2D or 3D points at once, by Newton's method.

Points are kept as (N, ndim, P) here, since torch is several times faster on whole planes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stn._base import torch_private
from stn.functional._ops.operator import is_plain_eager
from stn.geometry._numerics import constant, is_being_captured

PointMap = Callable[[Tensor], Tensor]

_PIECE = 2**17  # points at a time, whose planes stay in the processor's cache
_WORTH_WAITING = 2**20  # with fewer points, a GPU does every step sooner than it says which to do
_EASY_STEPS = 4
_PATIENCE = 10  # times as many steps go to the few points that still need them
_IDLE_STEPS = 12  # with no progress, after which a point is given up
_MOST_TRIES = 32
# Lengths, in normalized units.
_STUCK = 5e-5  # a miss that rounding doesn't explain
_FIRST_REACH = 0.25
_LEAST_REACH = 1e-3


def solve(function: PointMap, targets: Tensor, start: PointMap, iterations: int) -> Tensor:
    """The points (N, P, ndim) that `function` sends to `targets`, sought from `start(targets)`."""

    def on_planes(points: Tensor) -> Tensor:
        return function(points.transpose(1, 2)).transpose(1, 2)

    def begin(wanted: Tensor) -> _Search:
        return _Search.begin(on_planes, wanted, start(wanted.transpose(1, 2)).transpose(1, 2))

    wanted = targets.transpose(1, 2)
    looks = _may_look_at(targets, probe := on_planes(wanted[..., :1]))
    with torch.no_grad():
        if looks:
            points = _solve_in_pieces(on_planes, wanted.detach(), begin, iterations)
        else:
            search = begin(wanted.detach().contiguous())
            for _ in range(iterations):
                search = search.stepped(on_planes)
            points = search.answer()
        points = points.detach()
        if looks and not (probe.requires_grad or torch_private.is_transformed()):
            return points.transpose(1, 2).contiguous()
        pieces = points.split(_piece_length(points), 2) if looks else [points]
        inverse = torch.cat([_inverse_jacobian(on_planes, piece) for piece in pieces], 3).detach()
    # One more step, of length zero, carries the gradient of the implicit function, so autograd
    # keeps nothing of the search.
    residual = (on_planes(points) - wanted).unbind(1)
    step = _weighted(inverse.unbind(2), [part.unsqueeze(1) for part in residual])
    return (points - (step - step.detach())).transpose(1, 2).contiguous()


def _may_look_at(targets: Tensor, mapped: Tensor) -> bool:
    """Whether the points' values may decide how long to go on. No graph could repeat that."""
    if not (is_plain_eager(targets) and is_plain_eager(mapped)) or targets.numel() == 0:
        return False
    if torch_private.len_torch_dispatch_stack() or is_being_captured(targets):
        return False
    return targets.is_cpu or targets.shape[0] * targets.shape[1] >= _WORTH_WAITING


def _piece_length(points: Tensor) -> int:
    return max((_PIECE if points.is_cpu else 32 * _PIECE) // points.shape[0], 1)


def _solve_in_pieces(
    function: PointMap, wanted: Tensor, begin: Callable[[Tensor], _Search], iterations: int
) -> Tensor:
    """Most points need a few steps. The rest are gathered from all pieces, and get many."""
    length, steps = _piece_length(wanted), _PATIENCE * iterations
    points, errors = wanted.new_empty(wanted.shape), wanted.new_empty(wanted[:, :1].shape)
    for first in range(0, wanted.shape[2], length):
        piece = ..., slice(first, first + length)
        search = begin(wanted[piece].contiguous())
        points[piece], errors[piece] = _pursue(function, search, _EASY_STEPS)

    if len(hard := _columns(errors > _tolerance(errors) ** 2)):
        for places in hard.split(length):
            search = _Search.begin(function, wanted[..., places], points[..., places])
            points[..., places], errors[..., places] = _pursue(function, search, steps)

    # Next to a fold, the way to a point's answer can lead uphill. Such points start again from
    # several places, as many as are cheap beside the whole.
    stuck = _columns(errors > _STUCK**2)
    tries = min(max(wanted.shape[2] // 4, length) // max(len(stuck), 1), _MOST_TRIES)
    if len(stuck) and tries:
        offsets = constant(_scatter, wanted.shape[1], like=wanted)[:, None, :tries]
        for places in stuck.split(max(length // tries, 1)):
            goals, near = wanted[..., places, None], points[..., places, None]
            starts = torch.where(offsets[:1] == 0, goals, near + offsets)
            search = _Search.begin(function, goals.expand_as(starts).flatten(2), starts.flatten(2))
            found, misses = (t.unflatten(2, (-1, tries)) for t in _pursue(function, search, steps))
            least, which = misses.nan_to_num(math.inf).min(3)
            chosen = found.take_along_dim(which[..., None], 3)[..., 0]
            improves = (least < errors[..., places]) & (errors[..., places] > _STUCK**2)
            points[..., places] = torch.where(improves, chosen, near[..., 0])
    return points


def _scatter(ndim: int) -> Tensor:
    """(ndim, tries): offsets of all lengths. The first is 0, and stands for the target itself."""
    generator = torch.Generator().manual_seed(0)
    lengths = 0.3 * 0.02 ** torch.rand(_MOST_TRIES, generator=generator)
    lengths[0] = 0
    return lengths * torch.randn(ndim, _MOST_TRIES, generator=generator)


def _pursue(function: PointMap, search: _Search, steps: int) -> tuple[Tensor, Tensor]:
    """The best points and their errors. Those that are finished drop out on the way."""
    for left in range(steps - 1, -1, -1):
        going = _columns(search.is_unfinished())
        if not len(going):
            break
        if len(going) < 0.7 * search.error.shape[2]:
            points, errors = search.answer(), search.best_error.clone()
            rest = _Search(*(part.index_select(2, going) for part in search))
            points[..., going], errors[..., going] = _pursue(function, rest, left + 1)
            return points, errors
        search = search.stepped(function)
    return search.answer(), search.best_error


def _columns(chosen: Tensor) -> Tensor:
    """The places along P at which any sample's point is chosen."""
    return (chosen[0, 0] if len(chosen) == 1 else chosen.any(0)[0]).nonzero()[:, 0]


def _tolerance(like: Tensor) -> float:
    return float(torch.finfo(like.dtype).eps ** 0.8)


class _Search(NamedTuple):
    """Each is (N, ndim, P) or (N, 1, P). An error is a residual's squared length."""

    wanted: Tensor
    points: Tensor
    mapped: Tensor
    error: Tensor
    reach: Tensor  # the longest step that is trusted
    best: Tensor
    best_error: Tensor
    idle: Tensor  # steps since the best error last fell by a hundredth

    @classmethod
    def begin(cls, function: PointMap, wanted: Tensor, points: Tensor) -> _Search:
        mapped = function(points)
        error = _squared(mapped - wanted)
        reach, idle = torch.full_like(error, _FIRST_REACH), torch.zeros_like(error)
        return cls(wanted, points, mapped, error, reach, points, error, idle)

    def is_unfinished(self) -> Tensor:
        return (self.best_error > _tolerance(self.error) ** 2) & (self.idle < _IDLE_STEPS)

    def answer(self) -> Tensor:
        return self.best + 0 * self.best_error  # lets a NaN in the mapping show

    def stepped(self, function: PointMap) -> _Search:
        # Differences work for any mapping, and in inference mode too.
        spacing = 1e-7 if self.points.dtype == torch.float64 else 1e-4
        nudged = (self.points + nudge for nudge in _nudges(self.points, spacing))
        rows, volume = _adjugate([function(points) - self.mapped for points in nudged])
        residual = (self.mapped - self.wanted).unbind(1)
        step = torch.stack([_weighted(row, residual) for row in rows], 1)
        step = step * (spacing / volume).nan_to_num(0.0, 0.0, 0.0).unsqueeze(1)

        whole = _squared(step).sqrt()
        length = torch.minimum(whole, self.reach)
        trial = self.points - step * (length / whole.clamp(min=1e-30))
        mapped = function(trial)
        error = _squared(mapped - self.wanted)
        # A short step is taken even uphill, or a point would stick at a kink between two pixels.
        better = error < self.error
        taken = better | (length <= _LEAST_REACH)
        reach = torch.where(better, torch.maximum(self.reach, 2 * length), length / 4)
        record = error < self.best_error
        return _Search(
            self.wanted,
            torch.where(taken, trial, self.points),
            torch.where(taken, mapped, self.mapped),
            torch.where(taken, error, self.error),
            reach.clamp(min=_LEAST_REACH),
            torch.where(record, trial, self.best),
            torch.where(record, error, self.best_error),
            (self.idle + 1).masked_fill(error < 0.99 * self.best_error, 0),
        )


def _nudges(points: Tensor, spacing: float) -> Sequence[Tensor]:
    return (spacing * constant(torch.eye, points.shape[1], like=points))[..., None].unbind()


def _weighted(values: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = torch.addcmul(total, value, weight)
    return total


def _squared(vectors: Tensor) -> Tensor:
    parts = vectors.unbind(1)
    return _weighted(parts, parts).unsqueeze(1)


def _adjugate(columns: Sequence[Tensor]) -> tuple[list[list[Tensor]], Tensor]:
    """Its rows, and the determinant. Unlike `linalg.inv` it doesn't raise on a singular point."""
    entries = [column.unbind(1) for column in columns]
    if len(entries) == 2:
        (a, c), (b, d) = entries
        rows = [[d, -b], [-c, a]]
    else:
        turns = (1, 2), (2, 0), (0, 1)
        rows = [
            [
                torch.addcmul(entries[i][k] * entries[j][m], entries[i][m], entries[j][k], value=-1)
                for k, m in turns
            ]
            for i, j in turns
        ]
    return rows, _weighted(rows[0], entries[0])


def _inverse_jacobian(function: PointMap, points: Tensor) -> Tensor:
    """(N, ndim, ndim, P), by central differences, and 0 where there is none."""
    spacing = 1e-6 if points.dtype == torch.float64 else 1e-3
    nudges = _nudges(points, spacing)
    rows, volume = _adjugate([function(points + n) - function(points - n) for n in nudges])
    scale = (2 * spacing / volume).nan_to_num(0.0, 0.0, 0.0)
    return torch.stack([torch.stack(row, 1) for row in rows], 1) * scale[:, None, None]
