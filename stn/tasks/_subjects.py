"""Pairing scans for registration, and reading their label maps."""

from __future__ import annotations

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from stn._base.errors import InputError, list_briefly
from stn.data import readers
from stn.data.columns import FolderNames
from stn.data.distortions._base import Distortion, Draws, SampleForm
from stn.data.preprocessing import Preprocessing, Size, to_unit
from stn.data.readers.array import Arrays
from stn.data.samples import Sample, Samples

MISSING = -(2**24)  # In a label map, this value marks the voxels where the scan is NaN or infinite.


class Pairing(Distortion):
    """The base class of `Distortion`s that stack a moving and a fixed image into one model input.

    The input has the moving image's channels followed by the fixed image's channels. Label maps are
    combined in the same order.
    """

    task = "registration"
    _source_ndims = (2, 3)

    def _output(self, source: SampleForm) -> SampleForm:
        return source._replace(channels=2 * source.channels)


class SubjectPairing(Pairing):
    """Pairs each sample with a different sample."""

    sources, distinct = 2, True

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return images.reshape(draws.count, -1, *size)

    def _targets(self, labels: Tensor) -> Tensor:
        return labels.reshape(-1, 2, *labels.shape[2:]) if labels.dim() > 1 else labels[::2]


class AtlasPairing(Pairing):
    """Pairs each sample with an atlas, which is the fixed image of every pair."""

    def __init__(self, path: str, labels: str | None, fitted: Preprocessing, masks: bool) -> None:
        """Read the atlas from `path`, and its label map from `labels` if that is given.

        If `masks` is true, the label map is set to `MISSING` wherever the atlas is NaN or infinite.
        If `masks` is true but `labels` is None, a map of zeros is created to hold these marks.
        """
        atlas = readers.decode(str(Path(path).expanduser()), fitted)
        # Unless the user has set a value range, normalize the atlas by its own range. An atlas is
        # often an average of scans, so its range may differ from that of the subjects' scans.
        if atlas.extent and fitted.reading.inferred_range:
            fitted = dataclasses.replace(fitted, value_range=atlas.extent.usual_range())
        self.image, self.map = to_unit(atlas.tensor(fitted)), None
        if labels or masks:
            values = np.zeros((1, *atlas.size), np.int32)
            if labels:
                values = read_label_map(Path(labels).expanduser(), atlas.size, fitted.form)
            if masks and atlas.missing is not None:
                values[atlas.missing[0]] = MISSING
            full_size = torch.from_numpy(values)[None]
            view = atlas.view(fitted, atlas.size)
            self.map = view.sample(full_size, fitted.image_size, mode="nearest")

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return torch.cat([images, self.image.to(images).expand_as(images)], dim=1)

    def _targets(self, labels: Tensor) -> Tensor:
        if self.map is None:
            return labels
        return torch.cat([labels, self.map.to(labels).expand_as(labels)], dim=1)


def values_are_paths(samples: Samples) -> bool:
    """Return whether the samples' target values are paths of files, such as label maps.

    The result is true if at least one value ends in the suffix of a supported image or scan format.
    The caller then reads every value as a file, so a value that is not a path causes an error
    instead of going unnoticed.
    """
    items = samples.values.items
    return isinstance(items, (list, tuple)) and any(
        isinstance(item, str) and readers.reader_for(item) for item in items
    )


def check_one_kind(samples: Samples) -> None:
    """Raise `InputError` if two or more scan file names each occur in several folders.

    Repeated names suggest that some folders hold label maps or scans of another modality, which
    would be mistaken for more subjects.
    """
    paths = [Path(name) for name in samples.names or () if readers.reader_for(name) is readers.scan]
    repeated = [name for name, count in Counter(path.name for path in paths).items() if count > 1]
    if isinstance(samples.values, FolderNames) and samples.labelled and len(repeated) > 1:
        raise InputError(
            f"{samples.source} has {list_briefly(repeated, 3)} in several folders, so the files "
            "are probably not all scans of one kind; use a CSV file that lists each subject's "
            "scan and, if there is one, its label map"
        )


def label_map_path(sample: Sample, scan_part: str, map_part: str) -> Path:
    """Return the path of a scan's label map.

    It is the scan's path, with the last occurrence of `scan_part` replaced by `map_part`.
    """
    start, found, end = str((sample.folder / sample.name).absolute()).rpartition(scan_part)
    if not found:
        raise InputError(
            f"the label map can't be found, because the scan's path has no '{scan_part}'; set "
            "task.labels=[OLD,NEW], so that replacing OLD with NEW in a scan's path gives the "
            "path of its label map"
        )
    return Path(start + map_part + end)


def read_label_map(path: Path, size: Size, form: str | None) -> np.ndarray:
    """Read a label map as int32 of shape (1, *size), in the same orientation as its scan."""
    decoded = readers.decode(str(path), Preprocessing(form=form))
    if isinstance(decoded, Arrays):
        labels = decoded.values[0]
        # nibabel may store labels as scaled integers. After scaling back, a label can be wrong by
        # up to half of the file's scale factor. Round the labels if their error is that small.
        if (error := np.abs(labels - np.rint(labels)).max() if labels.dtype.kind == "f" else 0) > 0:
            step = abs(readers.scan.decode_scan(path, form, exact=False).slope)
            labels = np.rint(labels) if step < 1 and error <= 0.51 * step + 1e-4 else labels
    else:  # Read the palette indices with Pillow, because our reader would convert them to colors.
        with Image.open(path) as image:
            labels = np.array(ImageOps.exif_transpose(image))[None]
    if labels.shape[1:] != size:
        raise InputError(
            f"the label map {path} has size {list(labels.shape[1:])}, but its scan has size "
            f"{list(size)}; resample the label map to the size of the scan"
        )
    if ((integers := labels.astype(np.int32)) != labels).any():
        raise InputError(f"{path} is not a label map: it must hold whole numbers below 2**31")
    return integers


def has_missing_voxels(path: str | None, form: str | None) -> bool:
    """Return whether the scan at `path` has NaN or infinite voxels, or False if `path` is None."""
    if path is None:
        return False
    return (
        readers.decode(str(Path(path).expanduser()), Preprocessing(form=form)).missing is not None
    )


def mark_missing(maps: Tensor, samples: Samples) -> None:
    """Set the label maps to `MISSING` wherever their scans are NaN or infinite, in place.

    The maps are already resized to the model's input size. A voxel of a map is marked if any NaN or
    infinite voxel contributes to the resized scan at that position.
    """
    for index, sample in enumerate(samples):
        decoded = samples.store.decode([index], Preprocessing(form=samples.form))
        if decoded.missing is not None:
            missing = torch.from_numpy(np.ascontiguousarray(decoded.missing, np.float32))
            resized = sample.view.sample(missing, samples.input_size, antialias=True)
            maps[index][resized[0] > 1e-3] = MISSING
