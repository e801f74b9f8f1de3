"""Decoding image files, and converting the PIL images that a dataset returns."""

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

# Only these formats are opened, because Pillow starts external programs to read some others. For
# example, it runs Ghostscript for EPS.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# HEIC files cannot be read. Their suffixes are listed so that such photos are reported as
# unreadable, instead of being skipped silently.
SUFFIXES = frozenset(
    [".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"]
    + [f".{name}" for name in ("ppm", "pgm", "pbm", "pnm", "avif", "jp2", "heic", "heif")]
)
# The largest number of pixels that one byte of a valid file can hold. Deflate compresses at most
# 1032:1, and a PNG pixel has at least one bit. JPEG needs at least one bit for each 8x8 block. A
# file that is too short for the pixel count in its header must be rejected, because the decoders
# would silently invent the missing pixels.
_PIXELS_PER_BYTE = {"PNG": 1032 * 8, "JPEG": 64 * 8}
_BILINEAR = Image.Resampling.BILINEAR
# The padding value for float images. It is so low that it is clipped to black, whichever range of
# pixel values is later mapped to [0, 1].
_BLACK = -1e30
# A pixel still counts as gray if its red and blue values differ from its green value by at most
# this much. Lossy compression causes such differences.
_GRAY_TOLERANCE = 4
# Transparent images are normally drawn on a white background. If all 8-bit values of the result are
# at least this high, the image is nearly invisible, so a black background is used instead.
_FAINT = 224


@dataclass
class DecodedImage(Decoded):
    """A decoded image with its EXIF rotation applied and any transparency removed.

    Its PIL mode is "L" (8-bit gray), "RGB" (8-bit color) or "F" (gray with more than 8 bits).
    """

    image: Image.Image
    size: Size
    extent: Extent | None = None
    orientation: int = 1
    top_byte: int | None = None

    @property
    def channels(self) -> int:
        """The number of channels, 1 or 3."""
        return len(self.image.mode)

    @property
    def nbytes(self) -> int:
        """The size of the pixel data in bytes."""
        return self.image.width * self.image.height * (4 if self.extent else self.channels)

    @property
    def storage(self) -> object:
        """True for 8 bits per channel, and False for more. This determines the tensor's dtype."""
        return self.extent is None

    def is_gray(self) -> bool:
        """Return whether all channels are equal, apart from small compression errors."""
        if self.channels == 1:
            return True
        pixels = np.asarray(self.image).astype(np.int16)
        return bool(np.abs(pixels - pixels[..., 1:2]).max() <= _GRAY_TOLERANCE)

    def digests(self) -> list[bytes]:
        """Return a list with the hash of the image's pixels."""
        return [digest_of(self.image.tobytes())]

    def thumbnails(self) -> np.ndarray:
        """Return a flattened grayscale thumbnail, as an array of shape (1, 256)."""
        gray = self.image.convert("L") if self.channels == 3 else self.image
        small = gray.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
        values = np.frombuffer(small.tobytes(), np.float32 if self.extent else np.uint8)[None]
        return values if self.extent else values.astype(np.float32) / 255

    def resized(self, preprocessing: Preprocessing) -> "DecodedImage":
        """Return the image stretched, padded or cropped to the size in `preprocessing`."""
        image, (height, width) = self.image, preprocessing.size_for(2) or self.size
        if image.size == (width, height):
            return self
        if preprocessing.resize == "crop" and self.size != preprocessing.unscaled_size:
            return replace(self, image=ImageOps.fit(image, (width, height), _BILINEAR))
        inner = image.resize(preprocessing.scaled(self.size)[::-1], _BILINEAR)  # type: ignore[arg-type]
        if inner.size == (width, height):
            return replace(self, image=inner)
        canvas = Image.new(image.mode, (width, height), _BLACK if self.extent else 0)
        canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
        return replace(self, image=canvas)

    def tensor(self, preprocessing: Preprocessing) -> Tensor:
        """Return the preprocessed image (1, C, H, W), as uint8 or as floats in [0, 1]."""
        channels, span = preprocessing.channels or self.channels, preprocessing.value_range
        if channels not in (1, 3):
            raise InputError(
                f"image files have 1 or 3 channels, not {channels}; use a .npy array for other "
                "channel counts"
            )
        image = self.resized(preprocessing).image
        if self.extent:
            gray = in_unit_range(np.array(image), span or self.extent.usual_range())
            return gray.expand(1, channels, -1, -1)
        pixels = np.array(image.convert("L" if channels == 1 else "RGB"))
        pixels = pixels.reshape(1, image.height, image.width, channels).transpose(0, 3, 1, 2)
        # Apply `preprocessing.value_range` to an 8-bit image only if the range lies within 0 to 255
        # and ends above 1. Any other range is meant for other images in the data set, which hold
        # floats or have more than 8 bits.
        narrow = span and span[0] >= 0 and 1 < span[1] <= 255 and span != (0, 255)
        if span and narrow and preprocessing.reading.range_of_images:
            return in_unit_range(pixels, span)
        return torch.from_numpy(pixels)

    @classmethod
    def view(cls, preprocessing: Preprocessing, size: Size) -> MatrixMapping:
        """Return the mapping from positions in the preprocessed tensor to the original image.

        `size` is the size of the original image. The result differs from the base class's only with
        `resize="crop"`, where Pillow crops without rounding to whole pixels.
        """
        if preprocessing.resize != "crop" or size == preprocessing.unscaled_size:
            return super().view(preprocessing, size)
        wanted = preprocessing.size_for(2) or size
        height, width = (new / old for new, old in zip(wanted, size, strict=True))
        ratio = max(height, width)
        return MatrixMapping(torch.tensor([[[width / ratio, 0, 0], [0, height / ratio, 0]]]))


@contextmanager
def _open(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    # Pass a file object instead of the path. With a path, Pillow memory-maps uncompressed TIFF
    # files, and then scrambles the pixels of any file whose orientation tag is a 90-degree
    # rotation.
    with open(path, "rb") as file, Image.open(file, formats=formats) as image:
        yield image


def recognizes(path: Path) -> bool:
    """Return whether a file starts with the header of a supported image format."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), _open(path):
        return True
    return False


@contextmanager
def opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image file, and convert any error in reading it to an `InputError`."""
    try:
        with _open(path) as image:
            _check_size(image, os.path.getsize(path))
            yield image
    except UnidentifiedImageError as error:
        raise InputError(
            "not an image in a supported format; convert it to PNG or JPEG, for example"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"the image is larger than the limit of {MAX_PIXELS:,} pixels; downscale or crop it"
        ) from error
    except Exception as error:  # Pillow raises many exception types for damaged files.
        raise InputError(first_line(error)) from error


def decode(path: str, preprocessing: Preprocessing) -> DecodedImage:
    """Decode an image file. For speed, a very large JPEG is decoded at a reduced resolution."""
    with opened(path) as image:
        if image.format == "TIFF" and preprocessing.strict:
            check_one_page(image)
        stored_size = image.size
        if preprocessing.image_size:
            image.draft(None, (4 * max(preprocessing.image_size),) * 2)
        reduced = image.size != stored_size
        is_16_bit_color = has_16_bit_color(image)
        # Read a TIFF's orientation tag before `load`, which applies and removes the tag. A PNG's
        # tag is available only after `load`.
        orientation = orientation_of(image) if image.format == "TIFF" else None
        image.load()
        orientation = orientation or orientation_of(image)
        decoded = from_pillow(image, preprocessing)
    decoded.orientation = orientation
    if reduced:
        decoded.size = stored_size if orientation >= 5 else stored_size[::-1]
    if is_16_bit_color:
        decoded.top_byte = int(np.asarray(image)[..., :3].max())
    return decoded


def has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether an image file is in color and stores 16 bits per channel.

    Pillow keeps only the top 8 of these bits, so call this function before `image.load()`.
    """
    return image.mode in ("RGB", "RGBA") and ";16" in str(image.tile)


def orientation_of(image: Image.Image) -> int:
    """Return an image's EXIF orientation, from 1 to 8. A missing or invalid tag gives 1."""
    with suppress(Exception):  # Treat damaged EXIF data as no rotation, as image viewers do.
        if (tag := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(tag)
    return 1


def _check_size(image: Image.Image, file_bytes: int) -> None:
    pixels = image.width * image.height
    if pixels > MAX_PIXELS:
        raise InputError(
            f"the {image.width}x{image.height} image is larger than the limit of {MAX_PIXELS:,} "
            "pixels; downscale or crop it"
        )
    if pixels > file_bytes * _PIXELS_PER_BYTE.get(image.format or "", pixels):
        raise InputError(
            f"the file is damaged: its header claims {image.width}x{image.height} pixels, which "
            f"{file_bytes:,} bytes cannot hold"
        )


def check_one_page(image: Image.Image) -> None:
    """Raise `InputError` if a TIFF file has several pages.

    A second page that differs in size from the first is assumed to be a preview, and is allowed.
    """
    size = image.size
    with suppress(EOFError):
        image.seek(1)
        if image.size == size:
            raise InputError(
                "the TIFF file has several pages; save a volume as a .npy array, or save each "
                "page as a separate file"
            )
    image.seek(0)


def from_pillow(image: Image.Image, preprocessing: Preprocessing) -> DecodedImage:
    """Convert a PIL image: apply its EXIF rotation, and remove any transparency.

    Transparent areas become white. If the rest of the image would be nearly invisible on white,
    they become black instead.
    """
    # If the EXIF data is damaged, leave the image unrotated, as image viewers do.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return _from_high_bit_depth_gray(image, preprocessing)
    image = in_srgb(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        foreground = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), foreground)
        if np.asarray(image).min() >= _FAINT and np.asarray(foreground)[..., 3].any():
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), foreground)
    return DecodedImage(image.convert(mode), image.size[::-1])


def in_srgb(image: Image.Image) -> Image.Image:
    """Convert a CMYK image with a valid color profile to sRGB. Return other images unchanged."""
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image


def _from_high_bit_depth_gray(image: Image.Image, preprocessing: Preprocessing) -> DecodedImage:
    values, tags = np.asarray(image).astype(np.float32), getattr(image, "tag_v2", {})
    if not np.isfinite(values).all():
        raise InputError(
            "the image holds NaN or infinity; replace those values with finite numbers"
        )
    white = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    # In TIFF, a photometric interpretation of 0 is WhiteIsZero, so the values must be inverted.
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        values = white - values
    if preprocessing.eight_bit:
        levels = np.rint(values * (255 / white)).clip(0, 255)
        return DecodedImage(Image.fromarray(levels.astype(np.uint8)), values.shape)
    extent = Extent(float(values.min()), float(values.max()), image.mode != "F")
    return DecodedImage(Image.fromarray(values), values.shape, extent)
