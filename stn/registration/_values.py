"""Interpreting a scan's values: detecting labels and background, and handling transparency."""

from __future__ import annotations

import dataclasses
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.registration._storage import Storage

# A transparent image is normally blended onto white. If every blended value is at least this
# fraction of white, the image would be almost invisible, so it is blended onto black instead.
_FAINT = 0.875
_EXAMINED_VALUES, _QUICKLY_EXAMINED_VALUES, _FEW_VALUES = 2**21, 2**15, 16
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_BACKGROUND_ADVICE = (
    "make the background transparent, or save it as a grayscale image whose background is 0"
)


def as_labels(values: Tensor, storage: Storage) -> tuple[Tensor, Storage]:
    """Return `values` without file format artifacts, and `storage` with `labels` set to true.

    Two artifacts are removed: an alpha channel that has no transparent pixel, and rounding errors
    from NIfTI's value scaling.
    """
    if storage.alpha and not storage.labels and values[..., -1].all():
        # No pixel is transparent, so drop the alpha channel. Black then counts as the background.
        values, storage = values[..., :-1].squeeze(-1), dataclasses.replace(storage, alpha=False)
    if storage.is_scaled and abs(storage.slope) < 1 and values.is_floating_point():
        # nibabel may rescale labels to fill the range of an integer dtype when it saves them. The
        # values that are read back then differ from whole numbers by up to half of `slope`.
        whole = values.round()
        if torch.allclose(values, whole, atol=0.51 * abs(storage.slope), rtol=1e-6):
            fits_byte = whole.min() >= 0 and whole.max() < 256
            values = whole.to(torch.uint8 if fits_byte else torch.int32)
            storage = Storage("uint8" if fits_byte else "int32")
    return values, dataclasses.replace(storage, labels=True)


def label_numbers(values: Tensor, ndim: int, storage: Storage) -> Tensor:
    """Return each voxel's label, which is 0 for the background. An RGB color becomes 0xRRGGBB."""
    if (transparent := storage.transparent) is not None:
        return values.where(values != 0, transparent).where(values != transparent, 0)
    if values.dim() == ndim:
        return values if values.dtype == torch.uint8 else values.long()
    colors = (values[..., :-1] if storage.alpha else values).long()
    base, count = 256 if storage.dtype == "uint8" else 65536, colors.shape[-1]
    numbers = (colors * base ** torch.arange(count, device=values.device).flip(0)).sum(-1)
    if not storage.alpha:
        return numbers
    # With an alpha channel, only transparent pixels are background. Black therefore needs a nonzero
    # label, so it gets the label of white plus 1.
    return numbers.where(numbers != 0, base**count) * (values[..., -1] > 0)


def check_background(name: str, values: Tensor, ndim: int, storage: Storage) -> None:
    """Raise an `InputError` if it is unclear which color of a mask or label map is background."""
    if storage.palette and storage.transparent is None:
        colors = [storage.palette[3 * at : 3 * at + 3] for at in values.unique().tolist()]
        first = storage.palette[:3]
        if first != _BLACK and len(set(colors)) > 1 and (first == _WHITE or _BLACK in colors):
            raise InputError(
                f"the palette of {name} starts with the color {first} instead of black, so it is "
                f"unclear which color is the background; {_BACKGROUND_ADVICE}"
            )
    elif storage.alpha:
        painted = values[values[..., -1] > 0][:, :-1]
        if (painted == 0).all(-1).any() and (painted == storage.white).all(-1).any():
            raise InputError(
                f"{name} has black, white and transparent pixels, so it is unclear which are the "
                f"background; {_BACKGROUND_ADVICE}"
            )
    elif values.dim() > ndim and values.any(-1).all():
        is_white = (values == storage.white).all(-1)
        if is_white.any() and not is_white.all():
            raise InputError(
                f"{name} has white but no black, so it is unclear which color is the background; "
                f"{_BACKGROUND_ADVICE}"
            )


def visible(values: Tensor, ndim: int, storage: Storage) -> Tensor:
    """Return the pixel values with any transparency removed.

    If a mask or label map has transparency, the result is a boolean mask that is false at the
    transparent pixels. Any other image with transparency is blended onto a white background. If it
    would be almost invisible on white, a black background is used instead.
    """
    if storage.labels:
        check_background("the mask", values, ndim, storage)
        if storage.alpha or storage.transparent is not None:
            return label_numbers(values, ndim, storage) != 0
    if not storage.alpha:
        return values
    colors, opacity = values[..., :-1].float(), values[..., -1:].float() / storage.white
    on_white = torch.lerp(colors.new_tensor(storage.white), colors, opacity)
    shown = colors * opacity if on_white.min() >= _FAINT * storage.white else on_white
    return shown if values.is_floating_point() else shown.round().to(values.dtype)


def _sampled_labels(values: Tensor, ndim: int, storage: Storage, count: int) -> Tensor | None:
    """Return about `count` voxels as label numbers, or None if the values are not whole numbers.

    The voxels are complete lines along the longest axis, which comes first in the result.
    """
    lines = values.movedim(max(range(ndim), key=values.size), 0)
    step = math.ceil((values.numel() / count) ** (1 / (ndim - 1)))
    values, storage = as_labels(lines[:, *[slice(None, None, step)] * (ndim - 1)], storage)
    if values.is_floating_point() and values.nan_to_num().frac().any():
        return None
    return label_numbers(values.nan_to_num(), ndim, storage)


def is_clearly_label_map(values: Tensor, ndim: int, storage: Storage) -> bool:
    """Return whether there are three or more whole values, most of which fill solid regions.

    `Alignment.apply` stops only on such values. A program can't be asked what it meant, and often
    interpolates masks, frames with few photons and photographs with a palette on purpose.
    """
    numbers = _sampled_labels(values, ndim, storage, _QUICKLY_EXAMINED_VALUES)
    if numbers is None:
        return False
    array = numbers.cpu().numpy()
    _, index, counts = np.unique(array[1:].ravel(), return_inverse=True, return_counts=True)
    repeats = np.bincount(index, (array[1:] == array[:-1]).ravel())
    return len(counts) >= 3 and bool(np.median(repeats / counts) > 0.6)


def might_be_label_map(values: Tensor, ndim: int, storage: Storage) -> bool:
    """Return whether there is a palette, or whole values that are few or fill solid regions.

    Unlike `is_clearly_label_map`, this includes doubtful cases such as masks. `stn apply` stops on
    all of them, because its user can resolve the doubt with one key.
    """
    if storage.had_palette:
        return True
    numbers = _sampled_labels(values, ndim, storage, _EXAMINED_VALUES)
    if numbers is None:
        return False
    distinct, counts = numbers.unique(return_counts=True)
    # A label map has few distinct values or large constant regions. The test for constant regions
    # ignores the most common value, because the background of an ordinary scan is constant too.
    is_subject = numbers[1:] != distinct[counts.argmax()]
    is_flat = (is_subject & (numbers[1:] == numbers[:-1])).sum() > 0.6 * is_subject.sum()
    return len(distinct) <= _FEW_VALUES or bool(is_flat)


def background(values: Tensor, ndim: int, storage: Storage) -> list[float]:
    """Return the background value around the imaged object, for each channel.

    If most voxels on the border of the image (for a volume, on its 12 edges) are close to their
    median, that median is used. Otherwise the image shows no background, and its lowest value is
    used.
    """
    if storage.labels or storage.alpha:
        return [storage.transparent or 0]
    size, lines = values.shape[:ndim], []
    channels = values[..., None] if values.dim() == ndim else values
    for axis in (axis for axis in range(ndim) if size[axis] > 1 or max(size) == 1):
        for ends in itertools.product((0, -1), repeat=ndim - 1):
            lines.append(channels.movedim(axis, ndim - 1)[ends])
    edges = torch.cat(lines).cpu().double()
    finite = edges[edges.isfinite().all(-1)]
    if 2 * len(finite) < len(edges):
        return [math.nan]
    low, high = values.amin().item(), values.amax().item()
    if not math.isfinite(high - low):
        known = values[values.isfinite()]
        low, high = known.min().item(), known.max().item()
    median = finite.median(0).values
    noise = (finite - median).abs().amax(-1).median()
    if noise > 0.05 * (high - low):
        return [low]
    # Return 0 if no value is negative and the median is at most 3 times the noise level. In a
    # magnitude image such as an MR scan, the true background is 0, but noise raises its median.
    return [0] if low >= 0 and median.max() <= 3 * noise else median.tolist()
