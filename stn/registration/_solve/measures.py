"""What is maximized, and the evidence by which a result is judged.

A measure compares a warped image with a fixed one. Its `pull` is the slope of its score by each
warped voxel. Scores are means, and pulls are those of the sum, so neither depends on the size.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stn.backends.reference.fields import neighbors
from stn.functional._ops.filters import blur_op, lncc_grad_op, lncc_op
from stn.functional._ops.histogram import joint_histogram_grad_op, joint_histogram_op
from stn.registration._solve.grids import Grid, as_tensor

_WINDOW_RADIUS = 2  # voxels of the finest axis
_FLAT_VARIANCE = 1e-5
_MOST_BINS = 32
_INFORMATION_WEIGHT = 0.3  # beside local correlation


class Measure(Protocol):
    def __init__(self, fixed: Grid, weights: Tensor) -> None: ...
    def score_and_pull(self, warped: Tensor) -> tuple[float, Tensor]: ...
    def pull(self, warped: Tensor) -> Tensor: ...


class SquaredDifference:
    def __init__(self, fixed: Grid, weights: Tensor) -> None:
        self.fixed, self.weights = fixed.values, weights

    def score_and_pull(self, warped: Tensor) -> tuple[float, Tensor]:
        pull = self.pull(warped)
        total = (pull * (self.fixed - warped)).sum(dtype=torch.float64) / self.weights.sum()
        return -0.5 * total.item(), pull

    def pull(self, warped: Tensor) -> Tensor:
        return (self.fixed - warped).mul_(self.weights)


class LocalCorrelation:
    def __init__(self, fixed: Grid, weights: Tensor) -> None:
        self.fixed, self.weights = fixed.values, weights
        radius = [
            max(round(_WINDOW_RADIUS * fixed.spacing.min() / step), 1) for step in fixed.spacing
        ]
        self.options = (radius, _FLAT_VARIANCE, False)
        # A window that reaches past a mask or the moving image would compare what isn't there.
        if weights.min() < 1:
            covered = blur_op(weights, [1e6] * fixed.ndim, radius, "symmetric")
            whole = covered.sub_(0.95).mul_(20).clamp_(min=0)
            if whole.sum() > 0.1 * weights.sum():  # unless a thin region has hardly any others
                self.weights = whole

    def score_and_pull(self, warped: Tensor) -> tuple[float, Tensor]:
        scores = lncc_op(warped, self.fixed, *self.options).mul_(self.weights)
        return (scores.sum(dtype=torch.float64) / self.weights.sum()).item(), self.pull(warped)

    def pull(self, warped: Tensor) -> Tensor:
        return lncc_grad_op(self.weights, warped, self.fixed, *self.options)


class MutualInformation:
    def __init__(self, fixed: Grid, weights: Tensor) -> None:
        self.others = fixed.values.view(1, -1), weights.view(1, -1)
        self.bins = _bins_for(fixed)

    def score_and_pull(self, warped: Tensor) -> tuple[float, Tensor]:
        values = warped.view(1, -1)
        joint, gains = _information(joint_histogram_op(values, *self.others, self.bins))
        pull = joint_histogram_grad_op(as_tensor(gains, warped), values, *self.others)
        return float(np.vdot(joint, gains)), pull.view_as(warped)

    def pull(self, warped: Tensor) -> Tensor:
        return self.score_and_pull(warped)[1]


class CorrelationAndInformation:
    """Edges are matched by the first, and what lies between them by the second."""

    def __init__(self, fixed: Grid, weights: Tensor) -> None:
        self.local, self.whole = LocalCorrelation(fixed, weights), MutualInformation(fixed, weights)

    def score_and_pull(self, warped: Tensor) -> tuple[float, Tensor]:
        local, pull = self.local.score_and_pull(warped)
        whole, more = self.whole.score_and_pull(warped)
        return local + _INFORMATION_WEIGHT * whole, pull.add_(more, alpha=_INFORMATION_WEIGHT)

    def pull(self, warped: Tensor) -> Tensor:
        return self.local.pull(warped).add_(self.whole.pull(warped), alpha=_INFORMATION_WEIGHT)


MEASURES: dict[str, type[Measure]] = {
    "lncc": LocalCorrelation,
    "mi": MutualInformation,
    "mse": SquaredDifference,
    "lncc+mi": CorrelationAndInformation,
    "lncc+mse": LocalCorrelation,  # the deformable steps add the squared difference themselves
}


def _bins_for(fixed: Grid) -> int:
    return min(max(round(2 * fixed.values.numel() ** (1 / 3)), 8), _MOST_BINS)


def _information(tables: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's share, and what a point in it adds to the mutual information."""
    joint = tables.cpu().numpy().astype(float) + 1e-6
    joint /= joint.sum((1, 2), keepdims=True)
    return joint, np.log(joint / (joint.sum(1, keepdims=True) * joint.sum(2, keepdims=True)))


def information_of_each(warped: Tensor, fixed: Grid, weights: Tensor) -> np.ndarray:
    """The mutual information of the fixed image with each of a batch."""
    values = warped.flatten(1)
    others = fixed.values.view(1, -1).expand_as(values), weights.flatten(1)
    joint, gains = _information(joint_histogram_op(values, *others, _bins_for(fixed)))
    return (joint * gains).sum((1, 2))


def edge_agreement(fixed: Grid, warped: Tensor, weights: Tensor) -> float:
    """How well the images' edges line up, whatever their contrast: 0 by chance, and 1 at best.

    No optimizer climbs this, so it can judge what they found.
    """
    per_length = as_tensor(fixed.spacing.min() / fixed.spacing[::-1], warped)
    edges, strengths = [], []
    for values in (warped, fixed.values):
        differences = [ahead - behind for behind, ahead in neighbors(values)]
        slope = torch.cat(differences).flatten(1) * per_length[:, None]
        square = slope.square().sum(0)
        # Strong edges count alike, and those far below the mean hardly at all.
        scale = 1 / (square + (square * weights.flatten()).sum() / (weights.sum() + 1e-9) + 1e-12)
        edges.append(slope * scale.sqrt())
        strengths.append(square * scale)
    along = (edges[0] * edges[1]).sum(0).square()
    a, b = strengths
    along, both, aa, bb = (
        (torch.stack([along, a * b, a * a, b * b]) * weights.flatten()).sum(1).tolist()
    )
    axes = max(sum(n > 1 for n in fixed.size), 2)
    return min(max((axes * along - both) / (axes - 1) / ((aa * bb) ** 0.5 + 1e-12), 0.0), 1.0)
