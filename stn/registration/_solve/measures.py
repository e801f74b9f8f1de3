"""The similarity metrics that registration maximizes, and the edge agreement that checks a result.

A metric compares a warped image with a fixed image. Its score is a mean over the voxels. Its
gradient is that of the sum, with respect to each warped voxel. With this choice, the magnitude of
neither depends on the image size.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stn.backends.reference.fields import neighbors
from stn.functional._ops.filters import blur_op, lncc_grad_op, lncc_op
from stn.functional._ops.histogram import joint_histogram_grad_op, joint_histogram_op
from stn.registration._solve.grids import PyramidLevel, as_tensor

_WINDOW_RADIUS = 2  # This is in voxels, measured along the axis with the smallest spacing.
_VARIANCE_EPSILON = 1e-5
_MAX_BINS = 32
_MI_WEIGHT = 0.3  # The weight of mutual information, when local correlation has weight 1.


class SimilarityMetric(Protocol):
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None: ...
    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]: ...
    def gradient(self, warped: Tensor) -> Tensor: ...


class SquaredDifference:
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.fixed, self.weights = fixed.values, weights

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        gradient = self.gradient(warped)
        total = (gradient * (self.fixed - warped)).sum(dtype=torch.float64) / self.weights.sum()
        return -0.5 * total.item(), gradient

    def gradient(self, warped: Tensor) -> Tensor:
        return (self.fixed - warped).mul_(self.weights)


class LocalCorrelation:
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.fixed, self.weights = fixed.values, weights
        radius = [
            max(round(_WINDOW_RADIUS * fixed.spacing.min() / step), 1) for step in fixed.spacing
        ]
        self.options = (radius, _VARIANCE_EPSILON, False)
        # Ignore windows that extend outside a mask or the moving image, as they hold invalid data.
        if weights.min() < 1:
            covered = blur_op(weights, [1e6] * fixed.ndim, radius, "symmetric")
            interior = covered.sub_(0.95).mul_(20).clamp_(min=0)
            # In a thin region that would leave almost no windows, so keep the original weights.
            if interior.sum() > 0.1 * weights.sum():
                self.weights = interior

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        scores = lncc_op(warped, self.fixed, *self.options).mul_(self.weights)
        return (scores.sum(dtype=torch.float64) / self.weights.sum()).item(), self.gradient(warped)

    def gradient(self, warped: Tensor) -> Tensor:
        return lncc_grad_op(self.weights, warped, self.fixed, *self.options)


class MutualInformation:
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.others = fixed.values.view(1, -1), weights.view(1, -1)
        self.bins = _bins_for(fixed)

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        values = warped.view(1, -1)
        joint, pointwise = _pointwise_information(
            joint_histogram_op(values, *self.others, self.bins)
        )
        gradient = joint_histogram_grad_op(as_tensor(pointwise, warped), values, *self.others)
        return float(np.vdot(joint, pointwise)), gradient.view_as(warped)

    def gradient(self, warped: Tensor) -> Tensor:
        return self.score_and_gradient(warped)[1]


class CorrelationAndInformation:
    """Local correlation, which aligns edges, plus mutual information, which aligns flat regions."""

    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.correlation, self.information = (
            LocalCorrelation(fixed, weights),
            MutualInformation(fixed, weights),
        )

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        correlation, gradient = self.correlation.score_and_gradient(warped)
        information, information_gradient = self.information.score_and_gradient(warped)
        return correlation + _MI_WEIGHT * information, gradient.add_(
            information_gradient, alpha=_MI_WEIGHT
        )

    def gradient(self, warped: Tensor) -> Tensor:
        return self.correlation.gradient(warped).add_(
            self.information.gradient(warped), alpha=_MI_WEIGHT
        )


METRIC_CLASSES: dict[str, type[SimilarityMetric]] = {
    "lncc": LocalCorrelation,
    "mi": MutualInformation,
    "mse": SquaredDifference,
    "lncc+mi": CorrelationAndInformation,
    "lncc+mse": LocalCorrelation,  # `deform` adds the squared error term itself.
}


def _bins_for(fixed: PyramidLevel) -> int:
    return min(max(round(2 * fixed.values.numel() ** (1 / 3)), 8), _MAX_BINS)


def _pointwise_information(tables: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the joint probability and the pointwise mutual information of each histogram bin."""
    joint = tables.cpu().numpy().astype(float) + 1e-6
    joint /= joint.sum((1, 2), keepdims=True)
    return joint, np.log(joint / (joint.sum(1, keepdims=True) * joint.sum(2, keepdims=True)))


def batch_mutual_information(warped: Tensor, fixed: PyramidLevel, weights: Tensor) -> np.ndarray:
    """Return the mutual information between the fixed image and each image of a warped batch."""
    values = warped.flatten(1)
    others = fixed.values.view(1, -1).expand_as(values), weights.flatten(1)
    joint, pointwise = _pointwise_information(joint_histogram_op(values, *others, _bins_for(fixed)))
    return (joint * pointwise).sum((1, 2))


def edge_agreement(fixed: PyramidLevel, warped: Tensor, weights: Tensor) -> float:
    """Score how well the edges of two images line up: 0 for chance and 1 for a perfect match.

    The score doesn't depend on the contrast of the images. No optimizer maximizes it, so it is an
    independent check of their results.
    """
    per_length = as_tensor(fixed.spacing.min() / fixed.spacing[::-1], warped)
    edges, strengths = [], []
    for values in (warped, fixed.values):
        differences = [ahead - behind for behind, ahead in neighbors(values)]
        gradient = torch.cat(differences).flatten(1) * per_length[:, None]
        square = gradient.square().sum(0)
        # Normalize the gradients, so that all strong edges get about the same weight and edges far
        # weaker than the mean get almost none.
        scale = 1 / (square + (square * weights.flatten()).sum() / (weights.sum() + 1e-9) + 1e-12)
        edges.append(gradient * scale.sqrt())
        strengths.append(square * scale)
    along = (edges[0] * edges[1]).sum(0).square()
    a, b = strengths
    along, both, aa, bb = (
        (torch.stack([along, a * b, a * a, b * b]) * weights.flatten()).sum(1).tolist()
    )
    axes = max(sum(n > 1 for n in fixed.size), 2)
    return min(max((axes * along - both) / (axes - 1) / ((aa * bb) ** 0.5 + 1e-12), 0.0), 1.0)
