"""DecodedImage files, and pictures that a data set gives."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from stn._base.errors import InputError, first_line
from stn.data.preprocessing import Extent, Preprocessing, Size, in_unit_range
from stn.data.readers.base import THUMBNAIL_SIDE, Decoded, digest_of
from stn.geometry import MatrixMapping

MAX_PIXELS = 150_000_000

# Pillow knows more formats, but some of them start other programs (EPS runs Ghostscript).
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# HEIC is here although it cannot be read, so that such photos are named and not passed over.
SUFFIXES = frozenset(
    [".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"]
    + [f".{name}" for name in ("ppm", "pgm", "pbm", "pnm", "avif", "jp2", "heic", "heif")]
)
# No file of these formats can hold more pixels per byte: deflate packs at most 1032:1, of one
# bit per pixel, and JPEG spends at least a bit on each 8x8 block. Their decoders would make up
# the missing pixels without complaint.
_PIXELS_PER_BYTE = {"PNG": 1032 * 8, "JPEG": 64 * 8}
_BILINEAR = Image.Resampling.BILINEAR
_BLACK = -1e30  # in any value range, for margins
_GRAY_TOLERANCE = 4  # lossy formats tint gray by a few levels
_FAINT = 224  # a picture with nothing darker doesn't show on white


@dataclass
class DecodedImage(Decoded):
    """An upright, opaque picture: 8-bit gray ("L") or color ("RGB"), or deeper gray ("F")."""

    image: Image.Image
    size: Size
    extent: Extent | None = None
    orientation: int = 1
    top_byte: int | None = None

    @property
    def channels(self) -> int:
        return len(self.image.mode)

    @property
    def nbytes(self) -> int:
        return self.image.width * self.image.height * (4 if self.extent else self.channels)

    @property
    def storage(self) -> object:
        return self.extent is None

    def shows_gray(self) -> bool:
        if self.channels == 1:
            return True
        pixels = np.asarray(self.image).astype(np.int16)
        return bool(np.abs(pixels - pixels[..., 1:2]).max() <= _GRAY_TOLERANCE)

    def digests(self) -> list[bytes]:
        return [digest_of(self.image.tobytes())]

    def thumbnails(self) -> np.ndarray:
        gray = self.image.convert("L") if self.channels == 3 else self.image
        small = gray.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
        values = np.frombuffer(small.tobytes(), np.float32 if self.extent else np.uint8)[None]
        return values if self.extent else values.astype(np.float32) / 255

    def shrunk(self, target: Preprocessing) -> "DecodedImage":
        image, (height, width) = self.image, target.size_for(2) or self.size
        if image.size == (width, height):
            return self
        if target.resize == "crop" and self.size != target.unscaled_size:
            return replace(self, image=ImageOps.fit(image, (width, height), _BILINEAR))
        inner = image.resize(target.scaled(self.size)[::-1], _BILINEAR)  # type: ignore[arg-type]
        if inner.size == (width, height):
            return replace(self, image=inner)
        canvas = Image.new(image.mode, (width, height), _BLACK if self.extent else 0)
        canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        return replace(self, image=canvas)

    def tensor(self, target: Preprocessing) -> Tensor:
        channels, span = target.channels or self.channels, target.value_range
        if channels not in (1, 3):
            raise InputError(f"pictures have 1 or 3 channels, not {channels}; use a .npy array")
        image = self.shrunk(target).image
        if self.extent:
            gray = in_unit_range(np.array(image), span or self.extent.usual_range())
            return gray.expand(1, channels, -1, -1)
        pixels = np.array(image.convert("L" if channels == 1 else "RGB"))
        pixels = pixels.reshape(1, image.height, image.width, channels).transpose(0, 3, 1, 2)
        # Beside deeper pictures, whose range is wider, those of 8 bits keep their own.
        narrow = span and span[0] >= 0 and 1 < span[1] <= 255 and span != (0, 255)
        if span and narrow and target.reading.range_of_images:
            return in_unit_range(pixels, span)
        return torch.from_numpy(pixels)

    @classmethod
    def view(cls, target: Preprocessing, size: Size) -> MatrixMapping:
        """Pillow's crop is not rounded to whole pixels."""
        if target.resize != "crop" or size == target.unscaled_size:
            return super().view(target, size)
        wanted = target.size_for(2) or size
        height, width = (new / old for new, old in zip(wanted, size, strict=True))
        ratio = max(height, width)
        return MatrixMapping(torch.tensor([[[width / ratio, 0, 0], [0, height / ratio, 0]]]))


@contextmanager
def _open(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    # Given a path, Pillow maps an uncompressed TIFF file, and scrambles one that lies on its side.
    with open(path, "rb") as file, Image.open(file, formats=formats) as image:
        yield image


def recognizes(path: Path) -> bool:
    """Whether a file whose name doesn't tell begins like a picture."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), _open(path):
        return True
    return False


def decode(path: str, target: Preprocessing) -> DecodedImage:
    """A JPEG much larger than the target is decoded at a reduced size, which is faster."""
    try:
        with _open(path) as image:
            _check_size(image, os.path.getsize(path))
            if image.format == "TIFF" and target.strict:
                _check_one_page(image)
            stored_size = image.size
            if target.image_size:
                image.draft(None, (4 * max(target.image_size),) * 2)
            reduced = image.size != stored_size
            deep_color = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile)
            # Loading turns a TIFF upright and drops its tag, but is what finds a PNG's.
            orientation = _orientation(image) if image.format == "TIFF" else None
            image.load()
            orientation = orientation or _orientation(image)
            picture = from_pillow(image, target)
    except UnidentifiedImageError as error:
        raise InputError("not a picture in a supported format") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise InputError(first_line(error)) from error
    picture.orientation = orientation
    if reduced:
        picture.size = stored_size if orientation >= 5 else stored_size[::-1]
    if deep_color:
        picture.top_byte = int(np.asarray(image)[..., :3].max())
    return picture


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # as in `from_pillow`
        if (tag := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(tag)
    return 1


def _check_size(image: Image.Image, file_bytes: int) -> None:
    pixels = image.width * image.height
    if pixels > MAX_PIXELS:
        raise InputError(
            f"{image.width}x{image.height} is larger than the limit of {MAX_PIXELS:,} pixels"
        )
    if pixels > file_bytes * _PIXELS_PER_BYTE.get(image.format or "", pixels):
        raise InputError(
            f"its header claims {image.width}x{image.height} pixels, "
            f"which {file_bytes:,} bytes cannot hold"
        )


def _check_one_page(image: Image.Image) -> None:
    """A smaller second page is only a preview."""
    size = image.size
    with suppress(EOFError):
        image.seek(1)
        if image.size == size:
            raise InputError(
                "it has several pages; save a volume as a .npy array, or each page as a file"
            )
    image.seek(0)


def from_pillow(image: Image.Image, target: Preprocessing) -> DecodedImage:
    """Apply the EXIF rotation, and put transparency on white, or on black if that hides all."""
    # Viewers show a picture whose metadata is damaged as it is stored.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return _deep_gray(image, target)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        strokes = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), strokes)
        if np.asarray(image).min() >= _FAINT and np.asarray(strokes)[..., 3].any():
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), strokes)
    return DecodedImage(image.convert(mode), image.size[::-1])


def _deep_gray(image: Image.Image, target: Preprocessing) -> DecodedImage:
    values, tags = np.asarray(image).astype(np.float32), getattr(image, "tag_v2", {})
    if not np.isfinite(values).all():
        raise InputError("it holds NaN or infinity")
    white = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
        values = white - values
    if target.eight_bit:
        levels = np.rint(values * (255 / white)).clip(0, 255)
        return DecodedImage(Image.fromarray(levels.astype(np.uint8)), values.shape)
    extent = Extent(float(values.min()), float(values.max()), image.mode != "F")
    return DecodedImage(Image.fromarray(values), values.shape, extent)
