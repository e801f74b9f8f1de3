"""Writes images and figures in the format that a path's suffix names."""

from __future__ import annotations

import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from stn._base.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VECTOR_SUFFIXES = (".pdf", ".svg", ".eps")
_SAVE_SETTINGS: dict[Any, Any] = {
    # Embed TrueType (Type 42) fonts, because many publishers reject Matplotlib's default Type 3
    # fonts.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.fonttype": "none",  # Text stays editable.
    "svg.image_inline": True,
    "savefig.bbox": "standard",  # The file keeps the figure's exact size.
}


def check_suffix(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in _VECTOR_SUFFIXES and _pillow_format(path) not in Image.SAVE:
        raise ValueError(
            f"path must end in an image suffix, such as .png, .pdf or .svg, got {str(path)!r}"
        )


def _pillow_format(path: Path) -> str | None:
    return Image.registered_extensions().get(path.suffix.lower())


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        image.save(temporary, _pillow_format(path), **options)


def save_figure(figure: Figure, path: Path, dpi: int = 300) -> None:
    import matplotlib

    with matplotlib.rc_context(_SAVE_SETTINGS), warnings.catch_warnings():
        # Hide the warning that Matplotlib gives for each character that the font lacks. Our
        # function `text_style` has already given one warning for the whole label.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if path.suffix.lower() in _VECTOR_SUFFIXES:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as temporary:
                figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=dpi)
        else:
            # Pillow can write more formats than Matplotlib. So render to an uncompressed TIFF in
            # memory, and let Pillow convert it.
            figure.savefig(buffer := io.BytesIO(), format="tiff", dpi=dpi, transparent=False)
            save_image(Image.open(buffer).convert("RGB"), path, dpi=(dpi, dpi))
