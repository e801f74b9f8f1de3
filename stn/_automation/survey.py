"""Takes a quick look at the user's files, and suggests settings for loading and splitting them."""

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
from stn.data.sources import ListedSamples
from stn.data.sources.files import Files
from stn.data.spec import DataSpec
from stn.tasks import Classification, Clustering, Task
from stn.training._config.resolve import is_unset
from stn.training._loop.task_data import list_task_samples

_IMAGES_TO_MEASURE = 24
# The suggested image size has at most about `_SIDE * _SIDE` pixels. At that size, a small network
# trains in about a minute.
_SIDE = 64
# Clustering warps every prototype onto every image, so it gets smaller images.
_CLUSTERING_SIDE = 32
# This captures the subject in a BIDS file name, such as sub-01 in sub-01_ses-2_T1w.nii. For any
# other name, it captures the whole path.
_BIDS_SUBJECT = r"^(?:(?:.*/)?(sub-[A-Za-z0-9]+)[_./].*|(.*))$"


class Survey(NamedTuple):
    """The result of a quick inspection of the user's files.

    Attributes:
        suggested: The suggested values for keys of the `data` section.
        has_image_classes: True if the task is to classify image files and no `data.distortion` is
            set.
        listing: The list of samples. It is None if the suggested settings change how the samples
            are listed, so that they must be listed again.
    """

    suggested: dict[str, Any]
    has_image_classes: bool
    listing: ListedSamples | None


def survey(
    given: Mapping[str, Any], spec: DataSpec, task: Task, size: Size | None = None
) -> Survey:
    """List the files in `data.root`, and suggest settings for them.

    The suggestions cover the image size, the test split, and which samples must stay together in
    one split, such as those of one patient.

    Args:
        given: The settings that the user set explicitly.
        spec: The `data` section of `given`, with default values for the keys that it lacks.
        task: The task that will read the targets.
        size: The input size of a trained model. If given, it is suggested as the image size.
    """
    listing = list_task_samples(spec, task)
    samples = listing.main
    suggested: dict[str, Any] = {}
    # Test for the exact type, because a subclass of `Classification` may have a different loss or
    # different targets.
    classifies = type(task) is Classification and not make_distortion(
        "data.distortion", spec.distortion
    )
    median = _median_size(samples) if classifies or isinstance(task, Clustering) else None
    if median:
        side = _SIDE if classifies else _CLUSTERING_SIDE
        suggested["image_size"] = list(size or _training_size(median, side))
    # If the data has only "train" and "val" splits, use "val" as the test split. A test split taken
    # from the training samples would be smaller, and more similar to the training data.
    if samples.splits.keys() == {"train", "val"} and not listing.others:
        suggested["test_size"] = "val"
    if is_unset(given, "data.group") and is_unset(given, "data.group_column"):
        if samples.person_column:
            suggested["group_column"] = samples.person_column
        elif _repeats_bids_subjects(samples):
            suggested["group"] = _BIDS_SUBJECT
    has_image_classes = classifies and median is not None
    return Survey(suggested, has_image_classes, None if "group_column" in suggested else listing)


def _repeats_bids_subjects(samples: Samples) -> bool:
    """Return whether several files have the same BIDS subject, such as sub-01, in their names."""
    subjects = []
    for index, name in enumerate(samples.names or ()):
        match = re.search(_BIDS_SUBJECT, name)
        # Ignore a subject that is also the class label. Grouping by subject would put all files of
        # that class in one split, but every split needs every class.
        if match and match[1] and match[1] != samples.values[index]:
            subjects.append(match[1])
    return len(set(subjects)) < len(subjects)


def _median_size(samples: Samples) -> Size | None:
    """Return the median height and width of a few of the images.

    Return None if the samples are not image files, or if none of those files can be read.
    """
    if not isinstance(samples.store, Files):
        return None
    sizes = []
    for index in range(0, len(samples), math.ceil(len(samples) / _IMAGES_TO_MEASURE)):
        try:
            decoded = samples.store.decode([index], Preprocessing(image_size=(_SIDE,)))
        except InputError:  # The unreadable file is reported later, when all files are read.
            continue
        if not isinstance(decoded, DecodedImage):
            return None
        sizes.append(decoded.size)
    return tuple(map(statistics.median_low, zip(*sizes, strict=True))) or None


def _training_size(median: Size, side: int = _SIDE) -> Size:
    """Return the size to which images of size `median` should be resized for training.

    The result has about `side * side` pixels. The aspect ratio is kept, except that nearly square
    images become square. A `median` with at most that many pixels is returned unchanged.
    """
    height, width = median
    if (scale := side / math.sqrt(height * width)) >= 1:
        return median
    if 2 / 3 < height / width < 3 / 2:
        return side, side
    return tuple(max(8, 8 * round(length * scale / 8)) for length in median)
