"""Converts the inputs and outputs of spatial transformers to RGB images for figures.

This module also computes the outline of the input region that each transformer samples.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ImageColor
from torch import Tensor, nn

from stn.geometry import Mapping, MatrixMapping
from stn.nn import Step
from stn.tasks import _TASKS, Task, _task_name_of
from stn.training.watch._probe import heatmap_of

_COLORS = ("#ff9f1c", "#3fa7ff", "#ff5d8f", "#5be37d", "#c792ff", "#ffe14d")
_HEATMAP_SIDE = 84


@dataclass
class Tiles:
    """One small image for each sample, with the border and outlines to draw on it.

    Attributes:
        pixels: RGB bytes of shape (N, H, W, 3).
        border: The color of the frame around each image, if there is one.
        outlines: A list of (color, lines) pairs. Each `lines` array has shape
            (N, lines, points, 2). A point is (x, y), from 0 at the image's top left corner to 1 at
            its bottom right corner.
    """

    pixels: np.ndarray
    border: str | None = None
    outlines: list[tuple[str, np.ndarray]] = field(default_factory=list)

    @property
    def extent(self) -> tuple[float, float]:
        """The width and height at which to draw each image, where a square image has (1, 1)."""
        height, width = self.pixels.shape[1:3]
        # Wide images, such as lines of text, are drawn up to twice as wide as a square image.
        side = max(height, width / 2)
        return width / side, height / side


def warp_tiles(model: nn.Module, inputs: Tensor, steps: list[Step]) -> list[Tiles]:
    """Return images that show each spatial transformer's input, followed by its outputs.

    Each sampled region is outlined on the input, and the matching output has a border of the same
    color. If a heat map was used to find the region, the heat map is drawn in that color too, in a
    separate image after the input.
    """
    task: Any = _TASKS.members.get(_task_name_of(model), Task)
    backdrop = task.backdrop(inputs)
    strip = [Tiles(to_pixels(inputs))] if not steps else []
    shown = mapped = None
    for step, color in zip(steps, itertools.cycle(_COLORS)):
        if step.input is not shown:
            shown, sources = step.input, Tiles(to_pixels(step.input, backdrop))
            strip.append(sources)
        sources.outlines.append((color, _outline(step)))
        if (heatmap := heatmap_of(step)) is not None:
            if step.guide is not mapped:
                width, height = (max(round(side * _HEATMAP_SIDE), 1) for side in sources.extent)
                mapped = step.guide
                heat = Tiles(np.zeros((len(heatmap), height, width, 3), np.uint8))
                strip.append(heat)
            _paint_heatmaps(heat, heatmap, color)
        strip.append(Tiles(to_pixels(step.output, backdrop, step.input), color))
    return strip


def _paint_heatmaps(tiles: Tiles, heatmaps: Tensor, color: str) -> None:
    flat = (heatmaps.sum(1) if heatmaps.dim() == 4 else heatmaps).float().cpu().nan_to_num(0.0)
    opacity = (flat / flat.amax((1, 2), keepdim=True).clamp(min=1e-12)).sqrt()
    opacity = F.interpolate(opacity[:, None], tiles.pixels.shape[1:3], mode="bilinear")
    paint = torch.tensor(ImageColor.getrgb(color)).float()
    painted = torch.from_numpy(tiles.pixels).float().lerp(paint, opacity.movedim(1, -1))
    tiles.pixels = painted.round().byte().numpy()


def _principal_colors(images: Tensor, reference: Tensor) -> Tensor:
    """Reduce many channels to RGB, using the top three principal components of `reference`."""
    cells = reference.movedim(1, -1).flatten(0, -2).double()
    cells = cells[:: len(cells) // 20_000 + 1]
    centered = cells - cells.mean(0)
    axes = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -3:].flip(1)
    # Choose the sign of each component so that rare, extreme values are drawn bright.
    axes = axes * torch.where((centered @ axes).pow(3).sum(0) < 0, -1, 1)
    low, high = (cells @ axes).quantile(torch.tensor([0.01, 0.99]).double(), dim=0)
    colors = (images.movedim(1, -1).double() @ axes - low) / (high - low).clamp(min=1e-12)
    return colors.movedim(-1, 1).float().nan_to_num(0.0)


def to_pixels(
    images: Tensor, backdrop: Tensor | None = None, like: Tensor | None = None
) -> np.ndarray:
    """Convert a batch of images or volumes to RGB bytes (N, H, W, 3).

    `like` is the batch that determines the display range, and defaults to `images`. Normally, 0 is
    drawn as black and 1 as white. If `like` has values outside [0, 1], the display range is widened
    to include them. If `backdrop` has the same shape as `images`, the two are overlaid: `images` in
    magenta and `backdrop` in green.
    """
    images = images.detach().float().cpu()
    reference = (images if like is None else like.float().cpu()).nan_to_num(0.0, 0.0, 0.0)
    if images.shape[1] > 3 and (backdrop is None or backdrop.shape != images.shape):
        images = _principal_colors(images, reference)
    else:
        low, high = min(float(reference.min()), 0.0), max(float(reference.max()), 1.0)
        images = (images.nan_to_num(low) - low) / (high - low)
    if backdrop is not None and backdrop.shape == images.shape:
        images = torch.stack([images.mean(1), backdrop.float().cpu().mean(1)], dim=1)
    if images.dim() == 5:
        images = images.amax(2)
    # Two channels are drawn as magenta and green, so areas where both are bright look white.
    images = images[:, {1: [0, 0, 0], 2: [0, 1, 0], 3: [0, 1, 2]}[images.shape[1]]]
    return (images.clamp(0, 1) * 255).round().byte().movedim(1, -1).contiguous().numpy()


def _outline_lines(mapping: Mapping) -> Tensor:
    """Return polylines along the edges of the output image, with shape (lines, points, ndim).

    The points are in the normalized coordinates of the mapping's output image. If the mapping is 2D
    and is not a matrix, it can bend straight lines, so interior grid lines are included too.
    """
    straight = isinstance(mapping, MatrixMapping)
    along = torch.linspace(-1, 1, 2 if straight else 25)
    levels = (-1.0, 1.0) if straight or mapping.ndim == 3 else (-1.0, -0.5, 0.0, 0.5, 1.0)
    lines = []
    for axis in range(mapping.ndim):
        for others in itertools.product(levels, repeat=mapping.ndim - 1):
            axes = [torch.full_like(along, level) for level in others]
            lines.append(torch.stack([*axes[:axis], along, *axes[axis:]], dim=1))
    return torch.stack(lines)


def _outline(step: Step) -> np.ndarray:
    lines = _outline_lines(step.mapping)[None]
    points = step.mapping.to_input(lines * _edges(step, step.output)).float().cpu()
    points = (points / _edges(step, step.input))[..., :2]
    return ((points + 1) / 2).expand(len(step.input), -1, -1, -1).numpy()


def _edges(step: Step, images: Tensor) -> Tensor:
    """Return the normalized coordinates (x, y[, z]) of the images' far corner.

    This is the outer corner of the last pixel. Its coordinates are 1 without `align_corners`, and
    slightly more than 1 with it.
    """
    sides = torch.tensor(images.shape[:1:-1])
    return sides / (sides - int(step.layer.align_corners)).clamp(min=1)
