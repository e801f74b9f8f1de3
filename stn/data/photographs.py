"""Whether samples are pictures in files, and a size that suits them."""

import math
import statistics

from stn._base.errors import InputError
from stn.data.preprocessing import Preprocessing, Size
from stn.data.readers.picture import Picture
from stn.data.samples import Samples
from stn.data.sources.files import Files

_LOOKED_AT = 24
_SIDE = 64  # of a square with as many pixels as a small network learns from in a minute


def usual_size(samples: Samples) -> Size | None:
    """The median height and width of some of the pictures. None for samples of another kind."""
    if not isinstance(samples.store, Files):
        return None
    sizes = []
    for index in range(0, len(samples), math.ceil(len(samples) / _LOOKED_AT)):
        try:
            decoded = samples.store.decode([index], Preprocessing(image_size=(_SIDE,)))
        except InputError:  # the scan names it
            continue
        if not isinstance(decoded, Picture):
            return None
        sizes.append(decoded.size)
    return tuple(map(statistics.median_low, zip(*sizes, strict=True))) or None


def training_size(usual: Size) -> Size:
    """Of that shape, unless it is nearly square. Small pictures keep their size."""
    height, width = usual
    if (scale := _SIDE / math.sqrt(height * width)) >= 1:
        return usual
    if 2 / 3 < height / width < 3 / 2:
        return _SIDE, _SIDE
    return tuple(max(8, 8 * round(side * scale / 8)) for side in usual)
