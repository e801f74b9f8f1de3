"""Draws input images with the sampled region outlined, next to the transformers' outputs."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from stn.geometry import Mapping, MatrixMapping
from stn.nn import Step
from stn.tasks import _TASKS, Task, _task_name_of
from stn.training.watch._probe import heatmap_of, observe

_TILE = 84
_GAP = 2
_MARGIN = 10
_WIDTH = 900
_MAX_STEPS = 6
_COLORS = ("#ff9f1c", "#3fa7ff", "#ff5d8f", "#5be37d", "#c792ff", "#ffe14d")


def draw_warps(model: nn.Module, inputs: Tensor) -> Image.Image:
    """Draw a strip of tiles for each sample: the input, then each spatial transformer's output.

    Each sampled region is outlined on the input, and the matching output has a border of the same
    color. Any heat maps are drawn after their input, in the color of their glimpse.
    """
    steps = observe(model, inputs)[-_MAX_STEPS:]
    task: Any = _TASKS.members.get(_task_name_of(model), Task)
    backdrop = task.backdrop(inputs)
    columns = [_tiles(inputs)] if not steps else []
    shown = mapped = None
    for step, color in zip(steps, _COLORS, strict=False):
        if step.input is not shown:
            shown, sources = step.input, _tiles(step.input, backdrop)
            columns.append(sources)
        _outline(sources, step, color)
        if (heatmap := heatmap_of(step)) is not None:
            if step.guide is not mapped:
                mapped, heat = step.guide, [Image.new("RGB", tile.size) for tile in sources]
                columns.append(heat)
            _draw_heatmaps(heat, heatmap, color)
        columns.append(_tiles(step.output, backdrop, step.input))
        for tile in columns[-1]:
            ImageDraw.Draw(tile).rectangle((0, 0, tile.width - 1, tile.height - 1), outline=color)
    return _arrange(columns)


def draw_inputs(inputs: Tensor) -> Image.Image:
    tiles = _tiles(inputs)
    width, height = tiles[0].width + _GAP, tiles[0].height + _GAP
    size = min(len(tiles), 8) * width + _GAP, -(-len(tiles) // 8) * height + _GAP
    sheet = Image.new("RGB", size, "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (_GAP + index % 8 * width, _GAP + index // 8 * height))
    return sheet


def _draw_heatmaps(tiles: list[Image.Image], heatmaps: Tensor, color: str) -> None:
    flat = (heatmaps.sum(1) if heatmaps.dim() == 4 else heatmaps).float().cpu().nan_to_num(0.0)
    intensities = flat / flat.amax((1, 2), keepdim=True).clamp(min=1e-12)
    for tile, intensity in zip(tiles, (intensities.sqrt() * 255).byte().numpy(), strict=True):
        tile.paste(
            color, mask=Image.fromarray(intensity).resize(tile.size, Image.Resampling.BILINEAR)
        )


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


def _tiles(
    images: Tensor, backdrop: Tensor | None = None, like: Tensor | None = None
) -> list[Image.Image]:
    """Convert a batch to small RGB images for display.

    Values outside [0, 1] are rescaled using the range of the batch, or the range of `like` if
    given.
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
    pixels = (images.clamp(0, 1) * 255).round().byte().movedim(1, -1).contiguous().numpy()
    height, width = pixels.shape[1:3]
    # Wide images, such as lines of text, may be twice as wide as a normal tile.
    zoom = _TILE / max(height, width if width < 2 * height else width / 2)
    size = max(round(width * zoom), 1), max(round(height * zoom), 1)
    resample = Image.Resampling.NEAREST if zoom >= 2 else Image.Resampling.BILINEAR
    return [Image.fromarray(array).resize(size, resample) for array in pixels]


def _outline_lines(mapping: Mapping) -> Tensor:
    """Return lines along the edges of the output, with shape (lines, points, ndim).

    For a 2D mapping that can curve straight lines, interior grid lines are included too.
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


def _outline(tiles: list[Image.Image], step: Step, color: str) -> None:
    points = step.mapping.to_input(_outline_lines(step.mapping)[None])[..., :2].float().cpu()
    # Clamp the points, because Pillow visits every pixel of a line, even far outside the tile.
    points = (points.nan_to_num(20.0).clamp(-20, 20) + 1) / 2 * (torch.tensor(tiles[0].size) - 1)
    for tile, lines in zip(tiles, points.flatten(2).tolist(), strict=False):
        pen = ImageDraw.Draw(tile)
        for line in lines:
            pen.line(line, fill=color)


def _arrange(columns: list[list[Image.Image]]) -> Image.Image:
    strips = list(zip(*columns, strict=False))
    width = sum(tile.width + _GAP for tile in strips[0]) - _GAP + _MARGIN
    height = max(tile.height for tile in strips[0]) + _MARGIN
    n_columns = max(min(_WIDTH // width, 4, len(strips)), 1)
    n_rows = min(len(strips) // n_columns, 4)
    sheet = Image.new("RGB", (n_columns * width + _MARGIN, n_rows * height + _MARGIN), "white")
    for index, strip in enumerate(strips[: n_columns * n_rows]):
        left, top = _MARGIN + index % n_columns * width, _MARGIN + index // n_columns * height
        for tile in strip:
            sheet.paste(tile, (left, top))
            left += tile.width + _GAP
    return sheet
