"""Arranges small images (tiles) and labels in a Matplotlib figure of an exact size in inches."""

from __future__ import annotations

import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stn.tasks._figures import families_for
from stn.training.watch._tiles import Tiles

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Size = tuple[float, float | None]

_PAGE_WIDTH = 6.9
# If neither the number of columns nor the figure's height is given, `arrange` limits the number of
# columns so that a square image is at least this many inches wide.
_MIN_SIDE = 0.45
_TILE_GAP = 0.02  # the gap, in inches, between images that show the same sample or class
_GROUP_GAP = 0.09
_FONT_SIZE, _MIN_FONT_SIZE = 8.0, 6.0  # in points
_LINE_SPACING = 1.3


def text_style(text: str) -> dict[str, Any]:
    """Return Matplotlib text properties that draw `text` literally, without parsing math or TeX.

    The properties include fonts that have the characters of `text`, if any are installed.
    """
    from matplotlib import rcParams

    families = families_for(text)
    if families is None:
        warnings.warn(
            f"No installed font has all the characters of {text!r}, so the figure shows boxes for "
            "some. Install a font for this language, such as one of the Noto fonts.",
            stacklevel=2,
        )
    family = [*rcParams["font.family"], *(families or ())]
    return {"family": family, "parse_math": False, "usetex": False}


def arrange(
    strip: Sequence[Tiles],
    labels: Sequence[str],
    size: Size | None,
    columns: int | None,
    headings: Sequence[str] = (),
) -> Figure:
    """Return a figure that shows a grid of labeled groups of small images (tiles).

    Each entry of `strip` holds one tile per label. Group `i` consists of tile `i` of every entry.
    By default, the tiles of a group are drawn side by side below `labels[i]`. If `headings` is
    given, the tiles of a group are stacked vertically instead. `headings[k]` is then written to the
    left of each row of tiles from `strip[k]`.
    """
    from matplotlib.figure import Figure

    count, along = len(labels), int(bool(headings))
    # Each pair below is (x, y). `along` is 0 if a group's tiles are side by side, and 1 if they are
    # stacked.
    extents = np.array([tiles.extent for tiles in strip])
    group, gaps = extents.max(0), np.full(2, _GROUP_GAP)
    group[along] = extents[:, along].sum()
    gaps[along] += _TILE_GAP * (len(strip) - 1)
    heading_style: dict[str, Any] = text_style("") | {"fontsize": _FONT_SIZE}
    margin = max((_text_width(text, heading_style) + _GROUP_GAP for text in headings), default=0)
    natural_width = margin + (columns or count) * (0.8 * group[0] + gaps[0])
    width, height = size or (min(natural_width, _PAGE_WIDTH), None)
    styles = [text_style(label) for label in labels]

    def fit(n_columns: int) -> tuple[float, float, list[tuple[str, float]]]:
        """Return the layout for `n_columns` columns.

        The result is the side of a square tile, the height of the labels, and each wrapped label
        with its font size.
        """
        cell_width = (width - margin) / n_columns
        wrapped = _wrap(labels, styles, cell_width - _GROUP_GAP)
        above = max(len(text.splitlines()) * points for text, points in wrapped)
        above *= _LINE_SPACING / 72
        cell_height = height / math.ceil(count / n_columns) if height else math.inf
        side = min((np.array([cell_width, cell_height - above]) - gaps) / group)
        return float(side), above, wrapped

    if columns is None and height is not None:
        candidates = sorted({math.ceil(count / rows) for rows in range(1, count + 1)})
        columns = max(candidates, key=lambda n_columns: fit(n_columns)[0])
    elif columns is None:
        columns = _even_columns(count, (width - margin) / (_MIN_SIDE * group[0] + gaps[0]))
    rows = math.ceil(count / columns)
    side, above, wrapped = fit(columns)
    if side <= 0:
        raise ValueError(
            f"size={(width, height)} leaves no room for the images in {columns} columns and {rows} "
            "rows; use a larger size, fewer images or shorter labels"
        )
    filled = side * group + gaps - _GROUP_GAP
    height = height or rows * (above + filled[1] + _GROUP_GAP)
    cell = np.array([(width - margin) / columns, height / rows])
    figure = Figure(figsize=(width, height), layout="none")  # type: ignore[arg-type]

    for index, ((label, points), style) in enumerate(zip(wrapped, styles, strict=True)):
        row, column = divmod(index, columns)
        # Positions here are measured from the top left corner. Matplotlib's y axis points up, so y
        # is flipped (1 - y) before it is passed to Matplotlib.
        corner = np.array([margin, above / 2]) + cell * (column, row) + (cell - filled) / 2
        if label:
            x, y = (corner[0] + filled[0] / 2) / width, 1 - (corner[1] - 0.015) / height
            figure.text(x, y, label, ha="center", va="bottom", fontsize=points, **style)
        for number, (tiles, extent) in enumerate(zip(strip, side * extents, strict=True)):
            centering = (filled - extent) / 2
            centering[along] = 0
            (left, top), (across, down) = np.array([corner + centering, extent]) / (width, height)
            _draw(figure.add_axes((left, 1 - top - down, across, down)), tiles, index, side)
            if headings and column == 0:
                x, y = (corner[0] - _GROUP_GAP) / width, 1 - top - down / 2
                figure.text(x, y, headings[number], ha="right", va="center", **heading_style)
            corner[along] += extent[along] + _TILE_GAP
    return figure


def _even_columns(count: int, room: float) -> int:
    """Return the number of grid columns that leaves the fewest cells empty for `count` items.

    `room` is the number of columns that would fit in the figure. The result is at most
    `min(room, count)`, and is more than half of that number. It is always at least 1.
    """
    most = max(min(int(room), count), 1)
    return min(range(most, most // 2, -1), key=lambda columns: -count % columns)


def _text_width(text: str, style: dict[str, Any]) -> float:
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import text_to_path

    font = FontProperties(family=style["family"], size=style["fontsize"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `text_style` already warned about missing characters.
        return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _wrap(
    labels: Sequence[str], styles: Sequence[dict[str, Any]], room: float
) -> list[tuple[str, float]]:
    """Break each label into lines at most `room` inches wide, and return it with its font size."""
    pairs = list(zip(labels, styles, strict=True))
    # Shrink the font until the longest word fits. A smaller font is easier to read than a word that
    # is broken in two.
    widths = [
        _text_width(word, style | {"fontsize": _FONT_SIZE})
        for label, style in pairs
        for word in label.split()
    ]
    points = min(max(0.98 * _FONT_SIZE * room / max([1e-6, *widths]), _MIN_FONT_SIZE), _FONT_SIZE)

    def wrap_line(line: str, style: dict[str, Any]) -> str:
        parts, length = [line], len(line)
        while length > 1 and any(_text_width(part, style) > room for part in parts):
            length = max(map(len, parts)) - 1
            parts = textwrap.wrap(line, max(length, 1))
        return "\n".join(parts)

    return [
        ("\n".join(wrap_line(x, style | {"fontsize": points}) for x in label.splitlines()), points)
        for label, style in pairs
    ]


def _draw(axes: Axes, tiles: Tiles, index: int, side: float) -> None:
    """Draw image `index` of `tiles`. The axes use pixel coordinates, as in `imshow`."""
    from matplotlib.collections import LineCollection
    from matplotlib.patches import Rectangle

    height, width = tiles.pixels.shape[1:3]
    axes.imshow(tiles.pixels[index], aspect="auto", origin="upper", interpolation="antialiased")
    axes.set_axis_off()
    # Larger images get thicker lines: 1 point per inch of the image's side length (`side`), but at
    # least 0.4 points and at most 1 point.
    thickness = min(max(side, 0.4), 1.0)
    for color, outlines in tiles.outlines:
        lines = outlines[index] * (width, height) - 0.5
        # Lines with more than two points belong to a warped grid, not to a simple box. Draw them
        # thinner, so that they don't hide the image.
        weight = thickness * (0.6 if lines.shape[1] > 2 else 1)
        collection = LineCollection(list(lines), colors=color, linewidths=weight, capstyle="round")
        axes.add_collection(collection, autolim=False)
    if tiles.border:
        frame = Rectangle((-0.5, -0.5), width, height, fill=False, edgecolor=tiles.border)
        frame.set(linewidth=thickness, clip_on=False)
        axes.add_patch(frame)
