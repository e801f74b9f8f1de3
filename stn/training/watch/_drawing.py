"""Draws preview images during training. It uses Pillow, which is much faster than Matplotlib."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor, nn

from stn.training.watch._probe import observe
from stn.training.watch._tiles import Tiles, to_pixels, warp_tiles

_TILE = 84
_GAP = 2
_MARGIN = 10
_WIDTH = 900
_MAX_SAMPLES = 16
_MAX_STEPS = 6


def draw_warps(model: nn.Module, inputs: Tensor) -> Image.Image:
    """Draw the first few inputs as small images, each with the spatial transformers' outputs."""
    inputs = inputs[:_MAX_SAMPLES]
    strip = warp_tiles(model, inputs, observe(model, inputs)[-_MAX_STEPS:])
    return _arrange([_render(tiles) for tiles in strip])


def draw_inputs(inputs: Tensor) -> Image.Image:
    tiles = _render(Tiles(to_pixels(inputs)))
    width, height = tiles[0].width + _GAP, tiles[0].height + _GAP
    size = min(len(tiles), 8) * width + _GAP, -(-len(tiles) // 8) * height + _GAP
    sheet = Image.new("RGB", size, "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (_GAP + index % 8 * width, _GAP + index // 8 * height))
    return sheet


def _render(tiles: Tiles) -> list[Image.Image]:
    width, height = (max(round(side * _TILE), 1) for side in tiles.extent)
    is_enlarged = height >= 2 * tiles.pixels.shape[1]
    resample = Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BILINEAR
    images = [Image.fromarray(array).resize((width, height), resample) for array in tiles.pixels]
    pens = [ImageDraw.Draw(image) for image in images]
    for color, outlines in tiles.outlines:
        # Clamp the points, because Pillow visits every pixel of a line, even far outside the image.
        points = np.nan_to_num(outlines, nan=10).clip(-10, 10) * (width - 1, height - 1)
        for pen, lines in zip(pens, points.reshape(*points.shape[:2], -1).tolist(), strict=True):
            for line in lines:
                pen.line(line, fill=color)
    if tiles.border:
        for pen in pens:
            pen.rectangle((0, 0, width - 1, height - 1), outline=tiles.border)
    return images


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
