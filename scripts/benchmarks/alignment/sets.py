"""Write the benchmark's series and sets, so that all tools get the same input.

Each function fills a folder with the input and with `truth.npz`. For a series, the truth has
`positions` of shape (frames, points, ndim): where some points of the subject are in each frame, as
array indices. It also has the voxel `spacing`. For a set of subjects, it has their `labels`.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import tifffile
from scipy import linalg, ndimage

from benchmarks.registration.pairs import read_volume


def motion(
    count: int, size: tuple[int, ...], spacing: Any, degrees: float, shift: float, seed: int
) -> np.ndarray:
    """Return rigid matrices between array indices: a random drift, plus jitter a quarter as large.

    The largest rotation about an axis is `degrees`. The largest shift along an axis is `shift`, in
    the units of `spacing`.
    """
    random, ndim = np.random.default_rng(seed), len(size)
    planes = list(itertools.combinations(range(ndim), 2))
    drift, jitter = random.normal(size=(2, count, len(planes) + ndim))
    drift = drift.cumsum(0) - drift.cumsum(0).mean(0)
    path = drift / drift.std(0) + jitter / 4
    to_world = np.diag([*spacing, 1.0])
    to_world[:-1, -1] = -np.multiply(spacing, np.subtract(size, 1) / 2)
    matrices = []
    for pose in path / np.abs(path).max(0):
        generator = np.zeros((ndim + 1, ndim + 1))
        for (i, j), angle in zip(planes, np.radians(degrees * pose[ndim:]), strict=True):
            generator[i, j], generator[j, i] = angle, -angle
        rigid = linalg.expm(generator)
        rigid[:-1, -1] = shift * pose[:ndim]
        matrices.append(np.linalg.solve(to_world, rigid @ to_world))
    return np.array(matrices)


def moved(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return ndimage.affine_transform(values, np.linalg.inv(matrix), mode="nearest").clip(0)


def positions(matrices: np.ndarray, subject: np.ndarray) -> np.ndarray:
    points = np.argwhere(subject)
    points = points[:: max(len(points) // 200, 1)]
    return points @ matrices[:, :-1, :-1].transpose(0, 2, 1) + matrices[:, None, :-1, -1]


def microscopy(data: Path, folder: Path, photons: int, count: int) -> None:
    """Move one frame by up to 5 degrees and 8 pixels, and add shot noise to each copy."""
    frame = tifffile.imread(data / "frames/pc12-unreg.tif")[0].astype(float)
    frame *= photons / frame.max()
    random, matrices = np.random.default_rng(photons), motion(count, frame.shape, (1, 1), 5, 8, 1)
    stack = np.array([random.poisson(moved(frame, matrix)) for matrix in matrices], np.uint16)
    tifffile.imwrite(folder / "series.tif", stack, imagej=True, metadata={"axes": "TYX"})
    np.savez(folder / "truth.npz", positions=positions(matrices, frame > 0.1 * photons), spacing=1)


def mri(data: Path, folder: Path, sources: int, count: int) -> None:
    """Move the first `sources` volumes of a series in turn, by up to 3 degrees and 3 mm.

    Each copy gets new noise, as strong as the noise of the series. The first and the last slice
    are dropped afterward, because moving the head fills them with invented values.
    """
    image: Any = nibabel.load(data / "head/pcasl.nii.gz")
    volumes, spacing = np.moveaxis(image.get_fdata(), -1, 0), image.header.get_zooms()[:3]
    head = volumes[0] > 0.2 * volumes[0].max()
    noise = (volumes[-1] - volumes[-3])[head].std() / 2**0.5
    random, matrices = np.random.default_rng(sources), motion(count, head.shape, spacing, 3, 3, 2)
    series = np.stack([moved(volumes[i % sources], m) for i, m in enumerate(matrices)], -1)
    series = np.abs(series + random.normal(0, noise, series.shape))[:, :, 1:-1].astype(np.float32)
    result = nibabel.Nifti1Image(series, image.affine, image.header, dtype=np.float32)
    nibabel.save(result, folder / "series.nii")
    head[..., [0, -1]] = False
    np.savez(folder / "truth.npz", positions=positions(matrices, head) - (0, 0, 1), spacing=spacing)


def slices(data: Path, folder: Path, count: int) -> None:
    """Write the last `count` brain slices."""
    subjects = sorted((data / "2D").glob("OASIS_*"))[-count:]
    (folder / "images").mkdir(exist_ok=True)
    for number, subject in enumerate(subjects):
        values = read_volume(subject / "slice_norm.nii.gz").astype(np.float32)
        image = nibabel.Nifti1Image(values, np.eye(4))
        image.set_qform(np.eye(4), 1)
        nibabel.save(image, folder / "images" / f"{number:02}.nii")
    labels = [read_volume(subject / "slice_seg24.nii.gz") for subject in subjects]
    np.savez(folder / "truth.npz", labels=np.array(labels, np.uint8))
