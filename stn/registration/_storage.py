"""The metadata of a scan's file, such as its dtype, palette and pixel size.

The metadata is kept so that results can be saved in the same way as the original file.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._grid import VoxelGrid, checked_matrix

# torch supports few operations on these unsigned dtypes, so they are converted to signed ones.
_SIGNED_DTYPES = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}
# The length of each unit in millimeters. "\u03bcm" means micrometers. It is spelled with the Greek
# letter mu, and not with the micro sign (U+00B5), which looks the same.
MILLIMETERS = {"nm": 1e-6, "mm": 1.0, "cm": 10.0} | dict.fromkeys(
    ["um", "\u03bcm", "micron", "microns", "micrometer"], 1e-3
)


@dataclasses.dataclass(frozen=True)
class Storage:
    """A description of how a file stores a scan's values.

    The numbers in the file have the type `dtype`, and equal `(values - offset) / slope`.

    Attributes:
        labels: Whether the values are segmentation labels, which must never be interpolated.
        palette: The RGB colors of a label map whose values are palette indices.
        transparent: The palette index of the transparent pixels, which count as background. It is
            None if there are no such pixels.
        had_palette: Whether the values are colors that were looked up in a palette.
        alpha: Whether the last channel is the opacity.
        tiff: The kind of TIFF file, if the values were read with the `tifffile` package.
    """

    dtype: str
    slope: float = 1.0
    offset: float = 0.0
    labels: bool = False
    palette: tuple[int, ...] | None = None
    transparent: int | None = None
    had_palette: bool = False
    alpha: bool = False
    tiff: Literal["plain", "imagej", "ome"] | None = None

    @property
    def is_scaled(self) -> bool:
        return (self.slope, self.offset) != (1, 0)

    @property
    def white(self) -> float:
        """The value of a white pixel, which is also the alpha value of an opaque one."""
        return 1.0 if self.dtype.startswith("float") else float(np.iinfo(self.dtype).max)


@dataclasses.dataclass(frozen=True, eq=False)
class ImageGrid(VoxelGrid):
    """The pixel grid of an image file.

    The origin of its world coordinates is the first pixel, and x runs along the last spatial axis.

    Attributes:
        calibrated: Whether the file gives the true size of a pixel, as a microscope does. World
            coordinates are then millimeters instead of pixels.
        itk_spacing: The size of a pixel along x, y[, z] in ITK, which derives it from the dpi.
    """

    calibrated: bool = False
    itk_spacing: tuple[float, ...] = ()


def image_grid(
    size: Sequence[int], spacing: Sequence[float] | None = None, itk_spacing: Sequence[float] = ()
) -> ImageGrid:
    """Return the grid of an image.

    `spacing` is the physical pixel size, if it is known. `itk_spacing` is the pixel size that ITK
    computes from the dpi. Both are in millimeters along x, y[, z].
    """
    affine = VoxelGrid.of_pixels(tuple(size)).affine
    if spacing:
        scale = torch.tensor([*spacing, 1.0], dtype=torch.float64, device="cpu")
        affine = checked_matrix("the matrix of its pixel size", scale[:, None] * affine)
    padded = (*itk_spacing, 1.0, 1.0, 1.0)[: len(size)]
    return ImageGrid(tuple(size), affine, "pixels", calibrated=bool(spacing), itk_spacing=padded)


def is_calibrated(grid: VoxelGrid) -> bool:
    return isinstance(grid, ImageGrid) and grid.calibrated


def itk_spacing_of(grid: VoxelGrid) -> tuple[float, ...]:
    """Return the pixel size that ITK gives to an image, along x, y[, z]."""
    return grid.itk_spacing if isinstance(grid, ImageGrid) else (1.0,) * grid.ndim


def grid_from_dict(stored: dict[str, Any]) -> VoxelGrid:
    grid = VoxelGrid.from_dict(stored)
    if "itk_spacing" not in stored:
        return grid
    spacing = grid.spacing.flip(0).tolist() if stored["calibrated"] else None
    return image_grid(grid.size, spacing, [float(step) for step in stored["itk_spacing"]])


def from_array(values: Tensor | np.ndarray) -> tuple[Tensor, Storage]:
    if not isinstance(values, (Tensor, np.ndarray)):
        raise TypeError(f"values must be a tensor or an array, got {type(values).__name__}")
    dtype = values.dtype.name if isinstance(values, np.ndarray) else str(values.dtype)[6:]
    if not dtype.startswith(("bool", "int", "uint", "float", "bfloat")) or dtype == "float128":
        raise InputError(f"values must be real numbers, got {values.dtype}")
    if isinstance(values, np.ndarray) or dtype in _SIGNED_DTYPES:
        array = values if isinstance(values, np.ndarray) else values.cpu().numpy()
        array = np.require(array, _SIGNED_DTYPES.get(dtype, dtype), "W")
        values = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    stored = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(dtype, dtype)
    return values.detach(), Storage(stored, labels=dtype == "bool")


def apply_orientation(array: np.ndarray, tag: int, row_axis: int = 0) -> np.ndarray:
    """Rotate and mirror an image as its EXIF or TIFF orientation tag says."""
    if tag >= 5:
        array = array.swapaxes(row_axis, row_axis + 1)
    flipped = {2: [1], 3: [0, 1], 4: [0], 6: [1], 7: [0, 1], 8: [0]}.get(tag, [])
    return np.flip(array, tuple(row_axis + axis for axis in flipped))
