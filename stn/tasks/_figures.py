"""Helpers for the figures of all tasks: choosing fonts and drawing a grid of images."""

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

_DEFAULT_FONT = "DejaVu Sans"


def valid_unicode(text: str) -> str:
    """Replace invalid Unicode characters, which file names can contain, with "?"."""
    return text.encode(errors="replace").decode()


@functools.cache
def _installed_fonts() -> list[tuple[str, frozenset[int]]]:
    """Return each installed font's family name and code points, with the default font first.

    The system's font folders are searched too, because Matplotlib's cached font list does not
    include newly installed fonts.
    """
    from matplotlib import font_manager, ft2font

    manager = font_manager.fontManager
    for path in sorted(set(font_manager.findSystemFonts()) - {f.fname for f in manager.ttflist}):
        with suppress(Exception):  # Matplotlib can't load some fonts, such as color bitmap fonts.
            manager.addfont(path)
    fonts = []
    # Look up each font family with a font weight that exists in that family. Matplotlib logs a
    # warning if the requested weight is missing.
    by_weight = sorted(manager.ttflist, key=lambda f: (f.style == "normal", f.weight == 400))
    for family, weight in sorted({font.name: font.weight for font in by_weight}.items()):
        # Skip the fonts that would draw wrong glyphs: Last Resort draws a box for every character,
        # and TeX's fonts use the character codes for other symbols.
        if not re.match(r"Last ?Resort|cm|STIXNonUni", family):
            with suppress(OSError, RuntimeError, ValueError):
                path = manager.findfont(font_manager.FontProperties(family=[family], weight=weight))
                fonts.append((family, frozenset(ft2font.FT2Font(path).get_charmap())))
    return sorted(fonts, key=lambda font: font[0] != _DEFAULT_FONT)


def families_for(text: str) -> list[str] | None:
    """Return installed font families that together can draw all of `text`, or None.

    The result is None if some character is missing from every installed font.
    """
    families, missing = [_DEFAULT_FONT], {ord(c) for c in valid_unicode(text) if ord(c) > 0xFF}
    for family, characters in _installed_fonts() if missing else ():
        if missing & characters:
            families, missing = [*families, family], missing - characters
    return None if missing else list(dict.fromkeys(families))


def displayable_names(names: Sequence[str]) -> list[str]:
    """Return `names` in a form that can be drawn in a figure.

    If the installed fonts can't draw a name, the name is replaced by its index, such as "#3".
    """
    return [valid_unicode(name) if families_for(name) else f"#{i}" for i, name in enumerate(names)]


def draw_examples(
    inputs: Sequence[Tensor],
    titles: Sequence[str],
    path: Path,
    mark: Callable[[Any, int], None] | None = None,
) -> None:
    """Draw the inputs in a grid with a title above each, and save the figure to `path`.

    If `mark` is given, it is called with each image's axes and index, and can draw on the image.
    """
    from matplotlib.figure import Figure

    cell_width = 2 if inputs and inputs[0].shape[-1] >= 2 * inputs[0].shape[-2] else 1
    columns = min(8 // cell_width, max(len(inputs), 2))
    rows = max(1, math.ceil(len(inputs) / columns))
    figure = Figure(figsize=(1.5 * cell_width * columns, 1.8 * rows))
    figure.subplots_adjust(0.01, 0.02 / rows, 0.99, 1 - 0.22 / rows, 0.1, 0.35)
    if not inputs:
        figure.text(0.5, 0.5, "No mistakes to show", ha="center")
    for number, (sample, title) in enumerate(zip(inputs, titles, strict=True), start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(_to_image(sample), cmap="gray", vmin=0, vmax=1)
        axes.set_axis_off()
        if mark is not None:
            axes.set_autoscale_on(False)
            mark(axes, number - 1)
        # Without `y`, Matplotlib measures all the hidden ticks to place the title, which is slow.
        axes.set_title(
            valid_unicode(title), y=1, fontsize=8, parse_math=False, family=families_for(title)
        )
    save_figure(figure, path)


def _to_image(sample: Tensor) -> np.ndarray:
    """Convert a sample to an (H, W) or (H, W, 3) array for `imshow`.

    A volume is shown as its maximum along the depth axis. A sample with three channels is shown as
    RGB. With any other number of channels, up to four channels are placed side by side.
    """
    image = (sample.amax(1) if sample.ndim == 4 else sample).clamp(0, 1).numpy()
    return image.transpose(1, 2, 0) if len(image) == 3 else np.hstack(list(image[:4]))
