"""Computes heat maps from a feature map, to choose where a spatial transformer samples.

The transformer takes one or more crops, called glimpses, from each image. Each glimpse has its own
heat map, and is centered on the centroid of that map.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stn.geometry._numerics import (
    at_least_float32,
    channels_to_end,
    constant,
    full_precision,
    precise_matmul,
    unflatten,
)
from stn.geometry.coordinates import pixel_centers, vector
from stn.nn._head import Projection

# The logits are multiplied by this factor, so that a heat map develops a peak within the first few
# hundred training steps.
_SHARPNESS = 4.0
# Glimpses (crops) are placed one after another. To keep them from choosing the same object, this
# amount is subtracted from a heat map's logit at the center of each earlier glimpse.
_REVISIT_PENALTY = 30.0
# With K glimpses (crops), the image is divided into K vertical strips, one per glimpse. A glimpse's
# logits are reduced by this factor times the squared horizontal distance from the middle of its
# strip, so that the glimpses pick objects from left to right.
_COLUMN_PRIOR = 2.0


class Peaks(NamedTuple):
    heatmaps: Tensor  # (N, glimpses, *spatial). Each heat map sums to 1.
    centers: Tensor  # (N, glimpses, ndim). The heat maps' centroids, in normalized coordinates.
    # (N, glimpses * channels). For each glimpse, the mean of the feature map weighted by that
    # glimpse's heat map, times a constant factor.
    features: Tensor


class PeakFinder(nn.Module):
    """A module that computes heat maps, on which a spatial transformer centers its crops.

    Each crop is called a glimpse. The input region that a glimpse shows is called its window. Each
    glimpse has one heat map, which is a softmax over the scores of all positions.

    A position's score is a learned term plus its saliency, which measures how unusual its features
    are. The saliency makes even an untrained layer look at an object. This matters because a window
    on empty background would get no gradient.

    With one glimpse, a score depends only on the features and not on their position, so the window
    moves exactly with its object. With several glimpses, each one also learns a prior over
    positions, and avoids the positions that earlier glimpses chose.

    Args:
        features: The number of channels of the feature map.
        half_sizes: For each glimpse, half the side lengths of its window, in normalized units.
    """

    def __init__(self, features: int, half_sizes: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.half_sizes = [
            tuple(min(side, 1 / 3) for side in half_size) for half_size in half_sizes
        ]
        glimpses, self.ndim = len(half_sizes), len(half_sizes[0])
        # `score` outputs one channel of heat map logits per glimpse (crop). If there are several
        # glimpses, it outputs one extra channel, which is added to each of the other channels.
        self.score = Projection(features, glimpses + (glimpses > 1))
        self.prior = Projection(2 * self.ndim, glimpses) if glimpses > 1 else None

    def forward(self, features: Tensor) -> Peaks:
        expected = self.score.in_features
        if features.dim() != self.ndim + 2 or features.shape[1] != expected:
            raise ValueError(
                f"a HeatmapLocalizer must return a {self.ndim}D feature map with {expected} "
                f"channels, got shape {tuple(features.shape)}"
            )
        size, weight = tuple(features.shape[2:]), self.score.weight
        with full_precision(features):
            cells = channels_to_end(features).flatten(1, -2).to(weight.dtype)
            logits = at_least_float32(self.score(cells)).transpose(1, 2)
            positions = constant(pixel_centers, size, False, like=logits).flatten(0, -2)
            saliency = _saliency(at_least_float32(cells).detach())
            if self.prior is None:
                weights = (logits * _SHARPNESS + saliency).softmax(2)
            else:
                prior = at_least_float32(
                    self.prior(torch.cat([positions, positions * positions], 1).to(weight.dtype))
                )
                logits = logits[:, :-1] + logits[:, -1:] + prior.transpose(0, 1)
                weights = self._sequential_heatmaps(logits * _SHARPNESS + saliency, positions)
            pooled = (weights @ at_least_float32(cells)).flatten(1) * (
                4 / (expected * len(self.half_sizes))
            ) ** 0.5
            return Peaks(unflatten(weights, 2, size), precise_matmul(weights, positions), pooled)

    def _sequential_heatmaps(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Return one heat map per glimpse (crop), computing the maps one after another.

        Each map is suppressed near the centers of the earlier maps, so that it picks a new object.
        """
        maps, bias = [], torch.zeros_like(positions[:, 0])
        for index, half_size in enumerate(self.half_sizes):
            column_offset = len(self.half_sizes) * (positions[:, 0] + 1) - (2 * index + 1)
            maps.append(
                (logits[:, index] + bias - _COLUMN_PRIOR * column_offset * column_offset).softmax(1)
            )
            offsets = positions - precise_matmul(maps[-1].detach(), positions)[:, None]
            distances = (offsets / constant(vector, *half_size, like=positions)).square().sum(2)
            bias = bias - _REVISIT_PENALTY * (-2 * distances).exp()
        return torch.stack(maps, dim=1)


def _saliency(cells: Tensor) -> Tensor:
    """Return how far each position's features are from the mean features of its image.

    `cells` has shape (N, positions, F). The distances (N, 1, positions) are standardized to a mean
    of 0 and a standard deviation of 1 within each image.
    """
    distances = (cells - cells.mean(1, keepdim=True)).square().sum(2).sqrt()[:, None]
    distances = distances - distances.mean(2, keepdim=True)
    return distances * (distances.square().mean(2, keepdim=True) + 1e-6).rsqrt()
