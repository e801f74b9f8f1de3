"""The similarity metrics that registration maximizes.

A metric compares a warped image with a fixed image. Its score is a mean over the voxels. Its
gradient is the derivative of the sum over the voxels (not of the mean) with respect to each warped
voxel. As a result, the magnitudes of the score and of the gradient don't depend on the image size.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
from torch import Tensor

from stn.functional._ops.filters import blur_op, lncc_grad_op, lncc_op
from stn.functional._ops.histogram import joint_histogram_grad_op, joint_histogram_op
from stn.registration._solve.pyramid import PyramidLevel, as_tensor, total
from stn.registration._solve.slabs import in_slabs

# The radius of the local correlation window, in voxels along the axis with the smallest spacing.
_WINDOW_RADIUS = 2
_VARIANCE_EPSILON = 1e-5
_FAINT_VARIANCE = 100 * _VARIANCE_EPSILON
_MAX_BINS = 32
_MI_WEIGHT = 0.3  # Multiplies the mutual information before it is added to the local correlation.


class SimilarityMetric(Protocol):
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None: ...
    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]: ...
    def gradient(self, warped: Tensor) -> Tensor: ...


class SquaredDifference:
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.fixed, self.weights, self.count = fixed.values, weights, total(weights)

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        gradient = self.gradient(warped)
        return -0.5 * total(gradient * (self.fixed - warped)) / self.count, gradient

    def gradient(self, warped: Tensor) -> Tensor:
        return (self.fixed - warped).mul_(self.weights)


class Correlation:
    """Correlation over the whole image, which averages out noise better than a local metric."""

    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.weights, self.count = weights, total(weights)
        self.fixed = self._standardized(fixed.values)[0]

    def _standardized(self, values: Tensor) -> tuple[Tensor, float]:
        centered = values - total(values * self.weights) / self.count
        deviation = (total(centered.square().mul_(self.weights)) / self.count + 1e-12) ** 0.5
        return centered.div_(deviation), deviation

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        values, deviation = self._standardized(warped)
        score = total((values * self.fixed).mul_(self.weights)) / self.count
        return score, values.mul_(-score).add_(self.fixed).mul_(self.weights).div_(deviation)

    def gradient(self, warped: Tensor) -> Tensor:
        return self.score_and_gradient(warped)[1]


class LocalCorrelation:
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.fixed, self.weights = fixed.values, weights
        radius = [max(round(_WINDOW_RADIUS * scale), 1) for scale in fixed.axis_scales.tolist()]
        self.options, self.reach = (radius, _VARIANCE_EPSILON, False), radius[0]
        # Give zero weight to a voxel whose correlation window extends outside a mask or outside the
        # moving image, because such a window contains invalid data.
        if weights.min() < 1:
            covered = blur_op(weights, [1e6] * fixed.ndim, radius, "symmetric")
            interior = covered.sub_(0.95).mul_(20).clamp_(min=0)
            # Keep the original weights if almost no voxels would remain, as in a thin mask.
            if total(interior) > 0.1 * total(weights):
                self.weights = interior
        self.count = total(self.weights)

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        images = warped, self.fixed
        scores = in_slabs(lambda *x: lncc_op(*x, *self.options), images, self.reach)
        return total(scores.mul_(self.weights)) / self.count, self.gradient(warped)

    def gradient(self, warped: Tensor) -> Tensor:
        images = self.weights, warped, self.fixed
        return in_slabs(lambda *x: lncc_grad_op(*x, *self.options), images, 2 * self.reach)


class WeightedLocalCorrelation(LocalCorrelation):
    """Local correlation that gives little weight to the windows where the fixed image is faint.

    Where the variance is near `_VARIANCE_EPSILON`, the score rises with the contrast of the warped
    image. A matrix can then gain by moving edges into such windows, which changes its scale by 10%
    on very smooth images. Images with sharp edges are aligned more accurately without the weights.
    """

    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        super().__init__(fixed, weights)
        # An image's correlation with itself is (variance / (variance + epsilon)) ** 2.
        options = self.options[0], _FAINT_VARIANCE, False
        contrast = in_slabs(lambda x: lncc_op(x, x, *options), [self.fixed], self.reach)
        self.weights = contrast.mul_(self.weights)
        self.count = total(self.weights) + 1e-9


class MutualInformation:
    def __init__(self, fixed: PyramidLevel, weights: Tensor) -> None:
        self.others = fixed.values.view(1, -1), weights.view(1, -1)
        self.bins = _bins_for(fixed)

    def score_and_gradient(self, warped: Tensor) -> tuple[float, Tensor]:
        values = warped.view(1, -1)
        counts = joint_histogram_op(values, *self.others, self.bins)
        joint = counts.cpu().numpy().astype(float) + 1e-6
        joint /= joint.sum()
        pointwise = np.log(joint / (joint.sum(1, keepdims=True) * joint.sum(2, keepdims=True)))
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
    "weighted_lncc": WeightedLocalCorrelation,
    "ncc": Correlation,
    "mi": MutualInformation,
    "mse": SquaredDifference,
    "lncc+mi": CorrelationAndInformation,
    "lncc+mse": LocalCorrelation,  # The function `deform` adds the "mse" term separately.
}


def _bins_for(fixed: PyramidLevel) -> int:
    return min(max(round(2 * fixed.values.numel() ** (1 / 3)), 8), _MAX_BINS)


def batch_mutual_information(warped: Tensor, fixed: PyramidLevel, weights: Tensor) -> np.ndarray:
    """Return the mutual information between the fixed image and each image of a warped batch."""
    values = warped.flatten(1)
    others = fixed.values.view(1, -1).expand_as(values), weights.flatten(1)
    joint = joint_histogram_op(values, *others, _bins_for(fixed)).add_(1e-6)
    joint /= joint.sum((1, 2), keepdim=True)

    def entropy(probabilities: Tensor) -> Tensor:
        return -probabilities.log().mul_(probabilities).flatten(1).sum(1)

    return (entropy(joint.sum(1)) + entropy(joint.sum(2)) - entropy(joint)).cpu().numpy()
