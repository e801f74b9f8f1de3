"""Making pairs of subjects' scans, and reading their label maps."""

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

MISSING = -(2**24)  # in a map of labels, a voxel whose scan has no finite value there


class Pairing(Distortion):
    """Inputs are the moving image's channels, then the fixed one's. Label maps are paired alike."""

    task = "registration"
    _source_ndims = (2, 3)

    def _output(self, source: SampleForm) -> SampleForm:
        return source._replace(channels=2 * source.channels)


class WithEachOther(Pairing):
    sources, distinct = 2, True

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return images.reshape(draws.count, -1, *size)

    def _targets(self, labels: Tensor) -> Tensor:
        return labels.reshape(-1, 2, *labels.shape[2:]) if labels.dim() > 1 else labels[::2]


class WithAtlas(Pairing):
    def __init__(self, path: str, labels: str | None, fitted: Preprocessing, masks: bool) -> None:
        """With `masks`, targets are maps even without `labels`, and mark the missing voxels."""
        atlas = readers.decode(str(Path(path).expanduser()), fitted)
        if atlas.extent and fitted.reading.inferred_range:  # an average has a scale of its own
            fitted = dataclasses.replace(fitted, value_range=atlas.extent.usual_range())
        self.image, self.map = to_unit(atlas.tensor(fitted)), None
        if labels or masks:
            values = np.zeros((1, *atlas.size), np.int32)
            if labels:
                values = read_label_map(Path(labels).expanduser(), atlas.size, fitted.form)
            if masks and atlas.missing is not None:
                values[atlas.missing[0]] = MISSING
            whole = torch.from_numpy(values)[None]
            view = atlas.view(fitted, atlas.size)
            self.map = view.sample(whole, fitted.image_size, mode="nearest")

    def _inputs(self, images: Tensor, size: Size, draws: Draws) -> Tensor:
        return torch.cat([images, self.image.to(images).expand_as(images)], dim=1)

    def _targets(self, labels: Tensor) -> Tensor:
        if self.map is None:
            return labels
        return torch.cat([labels, self.map.to(labels).expand_as(labels)], dim=1)


def names_files(samples: Samples) -> bool:
    """Whether the samples' values are paths. One is enough, so that a missing one is an error."""
    items = samples.values.items
    return isinstance(items, (list, tuple)) and any(
        isinstance(item, str) and readers.reader_for(item) for item in items
    )


def check_one_kind(samples: Samples) -> None:
    """Folders that repeat each other's file names hold label maps or second contrasts too."""
    paths = [Path(name) for name in samples.names or () if readers.reader_for(name) is readers.scan]
    repeated = [name for name, count in Counter(path.name for path in paths).items() if count > 1]
    if isinstance(samples.values, FolderNames) and samples.labelled and len(repeated) > 1:
        raise InputError(
            f"{samples.source} has {list_briefly(repeated, 3)} in several folders, so not all are scans of "
            "one kind; list each subject's scan, and any label map, in a CSV file"
        )


def map_of(sample: Sample, of_scan: str, of_map: str) -> Path:
    start, found, end = str((sample.folder / sample.name).absolute()).rpartition(of_scan)
    if not found:
        raise InputError(f"its path has no '{of_scan}', which task.labels would replace")
    return Path(start + of_map + end)


def read_label_map(path: Path, size: Size, form: str | None) -> np.ndarray:
    """(1, *size) of int32, turned as its scan is."""
    decoded = readers.decode(str(path), Preprocessing(form=form))
    if isinstance(decoded, Arrays):
        labels = decoded.values[0]
    else:  # the indices of a palette, which the reader would give as colors
        with Image.open(path) as image:
            labels = np.array(ImageOps.exif_transpose(image))[None]
    if labels.shape[1:] != size:
        raise InputError(f"{path} is {list(labels.shape[1:])}, but its scan is {list(size)}")
    if ((whole := labels.astype(np.int32)) != labels).any():
        raise InputError(f"{path} is no label map: it must hold whole numbers below 2**31")
    return whole


def is_incomplete(path: str | None, form: str | None) -> bool:
    """Whether there is a scan, and it has voxels that are NaN or infinite."""
    if path is None:
        return False
    return (
        readers.decode(str(Path(path).expanduser()), Preprocessing(form=form)).missing is not None
    )


def mark_missing(maps: Tensor, samples: Samples) -> None:
    """Set the resized `maps` to `MISSING` wherever a missing voxel goes into the resized scan."""
    for index, sample in enumerate(samples):
        decoded = samples.store.decode([index], Preprocessing(form=samples.form))
        if decoded.missing is not None:
            missing = torch.from_numpy(np.ascontiguousarray(decoded.missing, np.float32))
            resized = sample.view.sample(missing, samples.input_size, antialias=True)
            maps[index][resized[0] > 1e-3] = MISSING
