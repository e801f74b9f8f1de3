"""Write the benchmark's pairs of brain scans as NIfTI files, so all tools get the same input."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

# A lookup table from T1 intensities (white matter is 1) to simulated T2 intensities. In T2, the
# background and white matter are dark, fluid is bright, and gray matter lies between them.
_T1_LEVELS, _T2_LEVELS = (0, 0.08, 0.3, 0.7, 1.0, 1.3), (0, 1.0, 0.95, 0.55, 0.3, 0.25)
_ROTATION_ANGLES = (15, 30, 45, 60)  # degrees
_HIPPOCAMPI, _BOX = (14, 30), (35, 50, 35)  # their labels, and the size of a box around one


@dataclass(frozen=True)
class ScanPair:
    """A folder with two scans (fixed.nii, moving.nii) and their ground truth (truth.npz).

    The ground truth has one of two forms. One is a label map for each scan. The other is `points`
    in the fixed scan and their `targets` in the moving scan, both as voxel indices. A pair of
    unrelated images has no ground truth.
    """

    folder: Path

    def write(
        self,
        fixed: np.ndarray,
        moving: np.ndarray,
        spacing: float | Sequence[float] = 1,
        affines: Sequence[np.ndarray] | None = None,
        **truth: object,
    ) -> ScanPair:
        self.folder.mkdir(parents=True, exist_ok=True)
        for i, (name, values) in enumerate((("fixed", fixed), ("moving", moving))):
            affine = np.diag([*np.broadcast_to(spacing, 3), 1.0])
            sides = np.array(values.shape)
            affine[: values.ndim, 3] = -np.diag(affine)[: values.ndim] * (sides - 1) / 2
            affine = affine if affines is None else affines[i]
            image = nibabel.Nifti1Image(values.astype(np.float32), affine)
            image.set_qform(affine, 1)
            nibabel.save(image, self.folder / f"{name}.nii")
        np.savez_compressed(self.folder / "truth.npz", **truth)  # type: ignore[arg-type]
        return self


def read_volume(path: Path) -> np.ndarray:
    return np.asarray(nibabel.load(path).dataobj).squeeze()  # type: ignore[attr-defined]


def other_contrast(values: np.ndarray, seed: int) -> np.ndarray:
    """Simulate a T2-like scan from a T1 scan, with a smooth bias field and noise."""
    random = np.random.default_rng(seed)
    remapped = np.interp(values / np.percentile(values[values > 0], 85), _T1_LEVELS, _T2_LEVELS)
    coarse = random.uniform(0.85, 1.15, (3,) * values.ndim)
    bias_field = ndimage.zoom(coarse, np.array(values.shape) / 3, order=1)
    return np.abs(remapped * bias_field + random.normal(0, 0.02, values.shape))


def _halved(values: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(values, 0.6)[::2, ::2, ::2]


def between_subjects(
    subjects: list[Path], folder: Path, *, contrasts: int = 1, half_size: bool = False
) -> list[ScanPair]:
    """Write the subjects' scans as pairs: subjects 0 and 1, subjects 2 and 3, and so on.

    The first subject of each pair provides the fixed scan, and the second the moving scan.
    """
    is_volume = (subjects[0] / "aligned_norm.nii.gz").exists()
    names = ("aligned_norm", "aligned_seg35") if is_volume else ("slice_norm", "slice_seg24")
    pairs = []
    for i, both in enumerate(zip(subjects[::2], subjects[1::2], strict=True)):
        images, labels = ([read_volume(s / f"{name}.nii.gz") for s in both] for name in names)
        if contrasts == 2:
            images[1] = other_contrast(images[1], i)
        if half_size:
            images, labels = [_halved(x) for x in images], [x[::2, ::2, ::2] for x in labels]
        pair = ScanPair(folder / str(i))
        fixed, moving = images
        pair.write(fixed, moving, 1 + half_size, fixed_labels=labels[0], moving_labels=labels[1])
        pairs.append(pair)
    return pairs


def hippocampi(subjects: list[Path], folder: Path) -> None:
    """Write a pair of 35x50x35 boxes around each hippocampus, for every two subjects."""
    names = "aligned_norm", "aligned_seg35"
    scans = [[read_volume(s / f"{x}.nii.gz").swapaxes(1, 2) for x in names] for s in subjects]
    for label in _HIPPOCAMPI:
        crops = []
        for image, labels in scans:
            points = np.argwhere(labels == label)
            corner = (points.min(0) + points.max(0) - _BOX) // 2
            box = tuple(map(slice, corner, corner + _BOX))
            crops.append((image[box], labels[box]))
        for i, (fixed, moving) in enumerate(itertools.combinations(crops, 2)):
            pair = ScanPair(folder / f"{label}-{i}")
            pair.write(fixed[0], moving[0], fixed_labels=fixed[1], moving_labels=moving[1])


def rotated_pairs(subjects: list[Path], folder: Path) -> list[ScanPair]:
    """Write pairs whose true alignment is a known rigid transform.

    The fixed scan is a subject's volume. The moving scan is the same volume with a simulated T2
    contrast, rotated and then shifted by up to 10 mm along each axis.
    """
    pairs = []
    for i, (subject, degrees) in enumerate(zip(subjects, _ROTATION_ANGLES, strict=False)):
        random = np.random.default_rng(i)
        fixed, size = read_volume(subject / "aligned_norm.nii.gz"), np.full(3, 224)
        axis = random.normal(size=3)
        rotation = Rotation.from_rotvec(
            np.radians(degrees) * axis / np.linalg.norm(axis)
        ).as_matrix()
        shift = (
            (size - 1) / 2 + random.uniform(-10, 10, 3) - rotation @ (np.array(fixed.shape) - 1) / 2
        )
        other = other_contrast(fixed, i)
        moving = ndimage.affine_transform(
            other, rotation.T, -rotation.T @ shift, tuple(size), order=1
        )
        points = np.argwhere(fixed > 0)[::101]
        targets = points @ rotation.T + shift
        pairs.append(ScanPair(folder / str(i)).write(fixed, moving, points=points, targets=targets))
    return pairs
