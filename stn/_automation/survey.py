"""A first look at a user's files, for the settings that must be known before they are read."""

import math
import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from stn._base.errors import InputError
from stn.data.augmentation import make_distortion
from stn.data.preprocessing import Preprocessing, Size
from stn.data.readers.image import DecodedImage
from stn.data.samples import Samples
from stn.data.sources import Listing
from stn.data.sources.files import Files
from stn.data.spec import DataSpec
from stn.tasks import Classification, Task
from stn.training._config.resolve import is_open
from stn.training._loop.task_data import list_for

_IMAGES_LOOKED_AT = 24
_SIDE = 64  # of a square with as many pixels as a small network learns from in a minute
# It captures the subject of a BIDS name such as sub-01_ses-2_T1w.nii, or else the whole path.
_BIDS_SUBJECT = r"^(?:(?:.*/)?(sub-[A-Za-z0-9]+)[_./].*|(.*))$"


class Survey(NamedTuple):
    """What a look at the files has shown.

    Attributes:
        suggested: values for keys of `data`.
        has_image_classes: whether the task is to classify image files, as they are.
        listing: the samples, unless the suggested values change how they are listed.
    """

    suggested: dict[str, Any]
    has_image_classes: bool
    listing: Listing | None


def survey(
    given: Mapping[str, Any], spec: DataSpec, task: Task, size: Size | None = None
) -> Survey:
    """Look at `data.root`.

    Args:
        given: what the user set.
        spec: its `data` section, with defaults for the other keys.
        size: the input size of a trained model, which then is the one to suggest for images.
    """
    listing = list_for(spec, task)
    samples = listing.main
    suggested: dict[str, Any] = {}
    # A subclass of the task may have another loss or other targets.
    classifies = type(task) is Classification and not make_distortion(
        "data.distortion", spec.distortion
    )
    usual = _usual_size(samples) if classifies else None
    if usual:
        suggested["image_size"] = list(size or _training_size(usual))
    # A test set that was cut from the training samples would be smaller, and more like them.
    if samples.splits.keys() == {"train", "val"} and not listing.others:
        suggested["test_size"] = "val"
    if is_open(given, "data.group") and is_open(given, "data.group_column"):
        if samples.person_column:
            suggested["group_column"] = samples.person_column
        elif _repeats_bids_subjects(samples):
            suggested["group"] = _BIDS_SUBJECT
    return Survey(suggested, usual is not None, None if "group_column" in suggested else listing)


def _repeats_bids_subjects(samples: Samples) -> bool:
    subjects = []
    for index, name in enumerate(samples.names or ()):
        match = re.search(_BIDS_SUBJECT, name)
        if match and match[1] and match[1] != samples.values[index]:  # or the subject is the class
            subjects.append(match[1])
    return len(set(subjects)) < len(subjects)


def _usual_size(samples: Samples) -> Size | None:
    """The median height and width of some of the images. None for samples of another kind."""
    if not isinstance(samples.store, Files):
        return None
    sizes = []
    for index in range(0, len(samples), math.ceil(len(samples) / _IMAGES_LOOKED_AT)):
        try:
            decoded = samples.store.decode([index], Preprocessing(image_size=(_SIDE,)))
        except InputError:  # reading all of them will name the file
            continue
        if not isinstance(decoded, DecodedImage):
            return None
        sizes.append(decoded.size)
    return tuple(map(statistics.median_low, zip(*sizes, strict=True))) or None


def _training_size(usual: Size) -> Size:
    """About 64x64 pixels, in the usual shape unless that is nearly square. Small images stay."""
    height, width = usual
    if (scale := _SIDE / math.sqrt(height * width)) >= 1:
        return usual
    if 2 / 3 < height / width < 3 / 2:
        return _SIDE, _SIDE
    return tuple(max(8, 8 * round(side * scale / 8)) for side in usual)
