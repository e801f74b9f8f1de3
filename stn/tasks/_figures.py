"""What the tasks' figures share."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from stn._base.files import save_figure

_USUAL_FONT = "DejaVu Sans"


def drawable(text: str) -> str:
    return text.encode(errors="replace").decode()  # file names need not be valid Unicode


@functools.cache
def _installed() -> list[tuple[str, frozenset[int]]]:
    """Each font's family and characters. Matplotlib's own list misses newly installed ones."""
    from matplotlib import font_manager, ft2font

    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {f.fname for f in manager.ttflist}):
        with suppress(Exception):  # such as fonts of colored bitmaps
            manager.addfont(path)
    fonts = []
    # The last resort has a box for every character, and TeX's fonts reuse codes.
    for family in sorted({font.name for font in manager.ttflist}):
        if not re.match(r"Last ?Resort|cm|STIXNonUni", family):
            with suppress(OSError, RuntimeError, ValueError):
                path = manager.findfont(font_manager.FontProperties(family=[family]))
                fonts.append((family, frozenset(ft2font.FT2Font(path).get_charmap())))
    return sorted(fonts, key=lambda font: font[0] != _USUAL_FONT)


def families_for(text: str) -> list[str] | None:
    """Installed fonts that between them have all its characters, if there are such."""
    families, missing = [_USUAL_FONT], {ord(c) for c in drawable(text) if ord(c) > 0xFF}
    for family, characters in _installed() if missing else ():
        if missing & characters:
            families, missing = [*families, family], missing - characters
    return None if missing else list(dict.fromkeys(families))


def legible(names: Sequence[str]) -> list[str]:
    """A name that no font can show gives way to its number, counted from 0."""
    return [drawable(name) if families_for(name) else f"#{i}" for i, name in enumerate(names)]


def draw_examples(
    inputs: Sequence[Tensor],
    titles: Sequence[str],
    path: Path,
    mark: Callable[[Any, int], None] | None = None,
) -> None:
    """`mark` is called with each picture's axes and its number."""
    from matplotlib.figure import Figure

    wide = 2 if inputs and inputs[0].shape[-1] >= 2 * inputs[0].shape[-2] else 1
    across = min(8 // wide, max(len(inputs), 2))
    down = max(1, math.ceil(len(inputs) / across))
    figure = Figure(figsize=(1.5 * wide * across, 1.8 * down))
    figure.subplots_adjust(0.01, 0.02 / down, 0.99, 1 - 0.22 / down, 0.1, 0.35)
    if not inputs:
        figure.text(0.5, 0.5, "No mistakes to show", ha="center")
    for place, (sample, title) in enumerate(zip(inputs, titles, strict=True), start=1):
        axes = figure.add_subplot(down, across, place)
        axes.imshow(_picture(sample), cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()
        if mark is not None:
            axes.set_autoscale_on(False)
            mark(axes, place - 1)
        axes.set_title(drawable(title), fontsize=8, parse_math=False, family=families_for(title))
    save_figure(figure, path)


def _picture(sample: Tensor) -> np.ndarray:
    """(H, W) or (H, W, 3). Volumes are seen from the front, and other channels side by side."""
    image = (sample.amax(1) if sample.ndim == 4 else sample).clamp(0, 1).numpy()
    return image.transpose(1, 2, 0) if len(image) == 3 else np.hstack(list(image[:4]))
