"""Turns a map of features into the places where a layer's windows go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stn.geometry._numerics import (
    channels_to_end,
    constant,
    full_precision,
    product,
    unflatten,
    widen,
)
from stn.geometry.coordinates import lattice, vector
from stn.nn._head import Projection

_SHARPNESS = 4.0  # a map must grow a peak within the first few hundred steps
_AVOIDANCE = 30.0  # what a place loses, in logits, once a glimpse has been there
_COLUMNS = 2.0  # each glimpse's pull to a column of its own, so they take objects in reading order


class Found(NamedTuple):
    heatmaps: Tensor  # (N, glimpses, *spatial), each adding up to 1
    centers: Tensor  # (N, glimpses, ndim)
    features: Tensor  # (N, glimpses * F), each glimpse's under its own heat map


class Finder(nn.Module):
    """Scores every position, and takes a softmax over them.

    Scores add to how much a position stands out, since a window that starts on nothing gets no
    gradient. One glimpse knows nothing of position, so it follows its object exactly. Several learn
    where each tends to look, and each avoids the places of those before it.

    Args:
        reaches: for each glimpse, half its window's sides, in normalized units.
    """

    def __init__(self, features: int, reaches: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.reaches = [tuple(min(side, 1 / 3) for side in reach) for reach in reaches]
        glimpses, self.ndim = len(reaches), len(reaches[0])
        self.score = Projection(features, glimpses + (glimpses > 1))  # one more for all
        self.prior = Projection(2 * self.ndim, glimpses) if glimpses > 1 else None

    def forward(self, features: Tensor) -> Found:
        expected = self.score.in_features
        if features.dim() != self.ndim + 2 or features.shape[1] != expected:
            raise ValueError(
                f"a heat-map localizer must return a {self.ndim}D map of {expected} features, "
                f"got shape {tuple(features.shape)}"
            )
        size, weight = tuple(features.shape[2:]), self.score.weight
        with full_precision(features):
            cells = channels_to_end(features).flatten(1, -2).to(weight.dtype)
            logits = widen(self.score(cells)).transpose(1, 2)
            places = constant(lattice, size, False, like=logits).flatten(0, -2)
            odd = _oddness(widen(cells).detach())
            if self.prior is None:
                weights = (logits * _SHARPNESS + odd).softmax(2)
            else:
                prior = widen(self.prior(torch.cat([places, places * places], 1).to(weight.dtype)))
                logits = logits[:, :-1] + logits[:, -1:] + prior.transpose(0, 1)
                weights = self._in_turn(logits * _SHARPNESS + odd, places)
            pooled = (weights @ widen(cells)).flatten(1) * (
                4 / (expected * len(self.reaches))
            ) ** 0.5
            return Found(unflatten(weights, 2, size), product(weights, places), pooled)

    def _in_turn(self, logits: Tensor, places: Tensor) -> Tensor:
        maps, bias = [], torch.zeros_like(places[:, 0])
        for index, reach in enumerate(self.reaches):
            aside = len(self.reaches) * (places[:, 0] + 1) - (2 * index + 1)
            maps.append((logits[:, index] + bias - _COLUMNS * aside * aside).softmax(1))
            offsets = places - product(maps[-1].detach(), places)[:, None]
            distances = (offsets / constant(vector, *reach, like=places)).square().sum(2)
            bias = bias - _AVOIDANCE * (-2 * distances).exp()
        return torch.stack(maps, dim=1)


def _oddness(cells: Tensor) -> Tensor:
    """(N, 1, cells): each one's distance from the image's mean features, as a standard score."""
    apart = (cells - cells.mean(1, keepdim=True)).square().sum(2).sqrt()[:, None]
    apart = apart - apart.mean(2, keepdim=True)
    return apart * (apart.square().mean(2, keepdim=True) + 1e-6).rsqrt()
