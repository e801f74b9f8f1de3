"""Newton's method for solving f(x) = y at many 1D, 2D or 3D points at once.

This module stores a batch of N sets of P points with the shape (N, ndim, P), because torch is
several times faster when the values of each coordinate are contiguous.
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

# The number of points to process at a time, chosen so that they stay in the CPU cache.
_CHUNK_POINTS = 2**17
# On a GPU, the solver checks for convergence only if there are at least this many points. Each
# check makes the CPU wait for the GPU, so with fewer points it is faster to run all Newton steps.
_MIN_POINTS_FOR_GPU_SYNC = 2**20
_FIRST_PASS_STEPS = 4
# `solve` first runs `_FIRST_PASS_STEPS` Newton steps. A point that is still unsolved then gets more
# steps: at most this factor times the `iterations` argument of `solve`.
_EXTRA_STEPS_FACTOR = 10
# The solver gives up on a point after this many steps without progress.
_MAX_STALLED_STEPS = 12
_MAX_RESTARTS = 32
# The search for a point x restarts from other positions if the distance from f(x) to its target is
# still above this value, in normalized units. Rounding errors alone give smaller distances.
_RESTART_RESIDUAL = 5e-5
# The trust radius is the maximum length of a step, in normalized units.
_INITIAL_TRUST_RADIUS = 0.25
_MIN_TRUST_RADIUS = 1e-3


def solve(function: PointMap, targets: Tensor, start: PointMap, iterations: int) -> Tensor:
    """Find the points that `function` maps to `targets`. The result is differentiable.

    Args:
        function: The function to invert. It takes and returns points of shape (N, P, ndim).
        targets: The desired outputs of `function`, of shape (N, P, ndim).
        start: A function that returns an initial guess for given targets.
        iterations: The number of Newton steps. If the solver cannot check for convergence, as in a
            compiled graph, it takes exactly this many. If it can check, it stops early for easy
            points, and may take `_EXTRA_STEPS_FACTOR` times as many steps for difficult ones.

    Returns:
        The solutions, of shape (N, P, ndim).
    """

    def channels_first(points: Tensor) -> Tensor:
        return function(points.transpose(1, 2)).transpose(1, 2)

    def begin(wanted: Tensor) -> _NewtonState:
        return _NewtonState.begin(
            channels_first, wanted, start(wanted.transpose(1, 2)).transpose(1, 2)
        )

    wanted = targets.transpose(1, 2)
    adaptive = _can_branch_on_values(targets, probe := channels_first(wanted[..., :1]))
    with torch.no_grad():
        if adaptive:
            points = _solve_in_chunks(channels_first, wanted.detach(), begin, iterations)
        else:
            search = begin(wanted.detach().contiguous())
            for _ in range(iterations):
                search = search.step(channels_first)
            points = search.solution()
        points = points.detach()
        if adaptive and not (probe.requires_grad or torch_private.is_transformed()):
            return points.transpose(1, 2).contiguous()
        chunks = points.split(_chunk_length(points), 2) if adaptive else [points]
        inverse = torch.cat(
            [_inverse_jacobian(channels_first, chunk) for chunk in chunks], 3
        ).detach()
    # The search ran without autograd, so `points` has no gradient. To add one, compute one more
    # Newton step with autograd, and subtract `step - step.detach()`. That term is 0, but its
    # gradient is the one that the implicit function theorem gives.
    residual = (channels_first(points) - wanted).unbind(1)
    step = _weighted_sum(inverse.unbind(2), [part.unsqueeze(1) for part in residual])
    return (points - (step - step.detach())).transpose(1, 2).contiguous()


def _can_branch_on_values(targets: Tensor, mapped: Tensor) -> bool:
    """Return whether the solver may read tensor values to decide when to stop iterating.

    A compiled, traced or captured graph cannot replay such a decision. On a GPU, reading the values
    requires a synchronization, which only pays off for many points.
    """
    if not (is_plain_eager(targets) and is_plain_eager(mapped)) or targets.numel() == 0:
        return False
    if torch_private.len_torch_dispatch_stack() or is_being_captured(targets):
        return False
    return targets.is_cpu or targets.shape[0] * targets.shape[1] >= _MIN_POINTS_FOR_GPU_SYNC


def _chunk_length(points: Tensor) -> int:
    return max((_CHUNK_POINTS if points.is_cpu else 32 * _CHUNK_POINTS) // points.shape[0], 1)


def _solve_in_chunks(
    function: PointMap, wanted: Tensor, begin: Callable[[Tensor], _NewtonState], iterations: int
) -> Tensor:
    """Return the points that `function` maps to the targets `wanted` (N, ndim, P).

    A first pass runs a few Newton steps on each chunk of points, which solves most points. The
    unsolved points of all chunks are then gathered, and only they get many more steps.
    """
    length, steps = _chunk_length(wanted), _EXTRA_STEPS_FACTOR * iterations
    points, errors = wanted.new_empty(wanted.shape), wanted.new_empty(wanted[:, :1].shape)
    for first in range(0, wanted.shape[2], length):
        chunk = ..., slice(first, first + length)
        search = begin(wanted[chunk].contiguous())
        points[chunk], errors[chunk] = _iterate(function, search, _FIRST_PASS_STEPS)

    if len(unsolved := _selected_indices(errors > _tolerance(errors) ** 2)):
        for indices in unsolved.split(length):
            search = _NewtonState.begin(function, wanted[..., indices], points[..., indices])
            points[..., indices], errors[..., indices] = _iterate(function, search, steps)

    # Where the mapping folds over itself, the error may have to rise before it can fall, so the
    # search gets stuck. Restart each stuck point from several positions. The number of restarts is
    # limited so that they add little to the total time.
    stuck = _selected_indices(errors > _RESTART_RESIDUAL**2)
    restarts = min(max(wanted.shape[2] // 4, length) // max(len(stuck), 1), _MAX_RESTARTS)
    if len(stuck) and restarts:
        offsets = constant(_restart_offsets, wanted.shape[1], like=wanted)[:, None, :restarts]
        for indices in stuck.split(max(length // restarts, 1)):
            goals, near = wanted[..., indices, None], points[..., indices, None]
            starts = torch.where(offsets[:1] == 0, goals, near + offsets)
            search = _NewtonState.begin(
                function, goals.expand_as(starts).flatten(2), starts.flatten(2)
            )
            found, found_errors = (
                t.unflatten(2, (-1, restarts)) for t in _iterate(function, search, steps)
            )
            least, which = found_errors.nan_to_num(math.inf).min(3)
            chosen = found.take_along_dim(which[..., None], 3)[..., 0]
            improves = (least < errors[..., indices]) & (
                errors[..., indices] > _RESTART_RESIDUAL**2
            )
            points[..., indices] = torch.where(improves, chosen, near[..., 0])
    return points


def _restart_offsets(ndim: int) -> Tensor:
    """Return random offsets (ndim, restarts) of widely varying lengths, for restarting a search.

    `_solve_in_chunks` adds each offset to a point's best solution so far. The first offset is 0,
    and has a special meaning: that restart begins at the point's target position.
    """
    generator = torch.Generator().manual_seed(0)
    lengths = 0.3 * 0.02 ** torch.rand(_MAX_RESTARTS, generator=generator)
    lengths[0] = 0
    return lengths * torch.randn(ndim, _MAX_RESTARTS, generator=generator)


def _iterate(function: PointMap, search: _NewtonState, steps: int) -> tuple[Tensor, Tensor]:
    """Run up to `steps` Newton steps, and return the best points and their squared errors.

    To save work, points that have converged or stalled are dropped from the later steps.
    """
    for remaining in range(steps - 1, -1, -1):
        active = _selected_indices(search.is_unfinished())
        if not len(active):
            break
        if len(active) < 0.7 * search.error.shape[2]:
            points, errors = search.solution(), search.best_error.clone()
            rest = _NewtonState(*(part.index_select(2, active) for part in search))
            points[..., active], errors[..., active] = _iterate(function, rest, remaining + 1)
            return points, errors
        search = search.step(function)
    return search.solution(), search.best_error


def _selected_indices(mask: Tensor) -> Tensor:
    """Return the indices along P at which `mask` (N, 1, P) is true for at least one sample."""
    return (mask[0, 0] if len(mask) == 1 else mask.any(0)[0]).nonzero()[:, 0]


def _tolerance(like: Tensor) -> float:
    return float(torch.finfo(like.dtype).eps ** 0.8)


class _NewtonState(NamedTuple):
    """The state of a trust-region Newton search, for each point.

    Every field has shape (N, ndim, P) or (N, 1, P). An error is the squared length of the residual
    `mapped - wanted`.
    """

    wanted: Tensor
    points: Tensor
    mapped: Tensor
    error: Tensor
    trust_radius: Tensor  # The maximum length of the next step.
    best: Tensor
    best_error: Tensor
    stalled_steps: Tensor  # The number of steps since the best error last fell by 1% or more.

    @classmethod
    def begin(cls, function: PointMap, wanted: Tensor, points: Tensor) -> _NewtonState:
        mapped = function(points)
        error = _squared_norm(mapped - wanted)
        trust_radius, stalled_steps = (
            torch.full_like(error, _INITIAL_TRUST_RADIUS),
            torch.zeros_like(error),
        )
        return cls(wanted, points, mapped, error, trust_radius, points, error, stalled_steps)

    def is_unfinished(self) -> Tensor:
        return (self.best_error > _tolerance(self.error) ** 2) & (
            self.stalled_steps < _MAX_STALLED_STEPS
        )

    def solution(self) -> Tensor:
        # Adding 0 times the error makes the result NaN wherever the mapping returned NaN.
        return self.best + 0 * self.best_error

    def step(self, function: PointMap) -> _NewtonState:
        # Compute the Jacobian by finite differences, because that method works for any `function`,
        # even in inference mode. Autograd does not.
        spacing = 1e-7 if self.points.dtype == torch.float64 else 1e-4
        perturbed = (self.points + delta for delta in _axis_deltas(self.points, spacing))
        rows, determinant = _adjugate([function(points) - self.mapped for points in perturbed])
        residual = (self.mapped - self.wanted).unbind(1)
        step = torch.stack([_weighted_sum(row, residual) for row in rows], 1)
        step = step * (spacing / determinant).nan_to_num(0.0, 0.0, 0.0).unsqueeze(1)

        full_length = _squared_norm(step).sqrt()
        length = torch.minimum(full_length, self.trust_radius)
        trial = self.points - step * (length / full_length.clamp(min=1e-30))
        mapped = function(trial)
        error = _squared_norm(mapped - self.wanted)
        # Accept a very short step even if it raises the error. Otherwise a point could get stuck at
        # a pixel boundary, where the slope of an interpolated field changes abruptly.
        better = error < self.error
        taken = better | (length <= _MIN_TRUST_RADIUS)
        trust_radius = torch.where(better, torch.maximum(self.trust_radius, 2 * length), length / 4)
        is_best = error < self.best_error
        return _NewtonState(
            self.wanted,
            torch.where(taken, trial, self.points),
            torch.where(taken, mapped, self.mapped),
            torch.where(taken, error, self.error),
            trust_radius.clamp(min=_MIN_TRUST_RADIUS),
            torch.where(is_best, trial, self.best),
            torch.where(is_best, error, self.best_error),
            (self.stalled_steps + 1).masked_fill(error < 0.99 * self.best_error, 0),
        )


def _axis_deltas(points: Tensor, spacing: float) -> Sequence[Tensor]:
    return (spacing * constant(torch.eye, points.shape[1], like=points))[..., None].unbind()


def _weighted_sum(values: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = torch.addcmul(total, value, weight)
    return total


def _squared_norm(vectors: Tensor) -> Tensor:
    parts = vectors.unbind(1)
    return _weighted_sum(parts, parts).unsqueeze(1)


def _adjugate(columns: Sequence[Tensor]) -> tuple[list[list[Tensor]], Tensor]:
    """Return the adjugate (as a list of rows) and the determinant of 1x1, 2x2 or 3x3 matrices.

    Each item of `columns` is one column of the matrices, of shape (N, ndim, P). Unlike
    `torch.linalg.inv`, this function does not raise an error for a singular matrix.
    """
    entries = [column.unbind(1) for column in columns]
    if len(entries) == 1:
        rows = [[torch.ones_like(entries[0][0])]]
    elif len(entries) == 2:
        (a, c), (b, d) = entries
        rows = [[d, -b], [-c, a]]
    else:
        cyclic_pairs = (1, 2), (2, 0), (0, 1)
        rows = [
            [
                torch.addcmul(entries[i][k] * entries[j][m], entries[i][m], entries[j][k], value=-1)
                for k, m in cyclic_pairs
            ]
            for i, j in cyclic_pairs
        ]
    return rows, _weighted_sum(rows[0], entries[0])


def _inverse_jacobian(function: PointMap, points: Tensor) -> Tensor:
    """Return the inverse Jacobian (N, ndim, ndim, P) of `function`, by central differences.

    The result is 0 at points where the Jacobian is singular.
    """
    spacing = 1e-6 if points.dtype == torch.float64 else 1e-3
    deltas = _axis_deltas(points, spacing)
    rows, determinant = _adjugate([function(points + n) - function(points - n) for n in deltas])
    scale = (2 * spacing / determinant).nan_to_num(0.0, 0.0, 0.0)
    return torch.stack([torch.stack(row, 1) for row in rows], 1) * scale[:, None, None]
