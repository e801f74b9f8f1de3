"""Write the benchmark's image pairs, except for the brain pairs.

Each data set has a function that reads files from `data` and writes pairs into `folder`.
The arrays of 2D images have x as their first axis, as in a NIfTI file.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.registration.pairs import ScanPair, read_volume


def gray(path: Path, reduction: int = 1) -> np.ndarray:
    return np.asarray(Image.open(path).convert("F").reduce(reduction)).T


def transformed(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    mapped = points @ matrix[:, :-1].T + matrix[:, -1]
    return mapped[:, :-1] / mapped[:, -1:]


def write_with_matrix(
    folder: Path, fixed: np.ndarray, moving: np.ndarray, matrix: np.ndarray, **placement: Any
) -> None:
    """Write an image pair, with ground-truth points sampled where the two images overlap.

    `matrix` is the true transform from array indices in `fixed` to array indices in `moving`.
    """
    points = np.argwhere(np.ones(fixed.shape))[::97]
    targets = transformed(matrix, points)
    inside = ((targets >= 0) & (targets <= np.array(moving.shape) - 1)).all(1)
    truth = {"points": points[inside], "targets": targets[inside]}
    ScanPair(folder).write(fixed, moving, **placement, **truth)


def _rigid(degrees: float, center: np.ndarray, shift: np.ndarray) -> np.ndarray:
    matrix = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    matrix[:, 2] = *(center + shift - matrix[:2, :2] @ center), 1
    return matrix


def _scenes(data: Path) -> list[list[Path]]:
    return [sorted(scene.glob("img*")) for scene in sorted((data / "photographs").iterdir())]


def photographs(data: Path, folder: Path) -> None:
    doubling = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]])
    for first, *others in _scenes(data):
        for number, other in enumerate(others, 2):
            matrix = np.linalg.solve(doubling, np.loadtxt(first.with_name(f"H1to{number}p")))
            name = f"{first.parent.name}{number}"
            write_with_matrix(folder / name, gray(first, 2), gray(other, 2), matrix @ doubling)


def tiles(data: Path, folder: Path) -> None:
    """Cut two tiles from a photograph, rotate one by up to 5 degrees, and add noise to both."""
    random, side = np.random.default_rng(0), 256
    for scene, overlap in itertools.product(_scenes(data)[::2], (60, 40, 25)):
        whole, center = gray(scene[0]), np.full(2, side / 2)
        shift = np.array([side * (1 - overlap / 100), random.uniform(-10, 10)])
        to_fixed, corner = _rigid(random.uniform(-5, 5), center, shift), _rigid(0, center, center)
        fixed, moving = (
            ndimage.affine_transform(whole, corner @ matrix, output_shape=(side, side))
            + random.normal(0, 2, (side, side))
            for matrix in (np.eye(3), to_fixed)
        )
        name = f"{scene[0].parent.name}{overlap}"
        write_with_matrix(folder / name, fixed, moving, np.linalg.inv(to_fixed))


def unrelated(data: Path, folder: Path) -> None:
    images = [gray(scene[0], 2) for scene in _scenes(data)]
    images += [gray(data / "retina/refer.jpg", 4), gray(data / "frames/pc12-unreg.tif")]
    images += [gray(min((data / "histology/lung").glob("*.jpg")), 2)]
    images += [read_volume(min(data.glob("2D/*/slice_orig.nii.gz")))]
    for step, i in itertools.product((1, 2), range(len(images))):
        ScanPair(folder / f"{i}-{step}").write(images[i], images[i - step])


def frames(data: Path, folder: Path, photons: int) -> None:
    """Pair a video frame with rotated and shifted copies, and add shot noise to both images.

    The rotation is at most 5 degrees, and the shift is at most 8 pixels along each axis.
    """
    random, frame = np.random.default_rng(photons), gray(data / "frames/pc12-unreg.tif")
    frame = frame * photons / frame.max()
    points = np.argwhere(frame > 0.1 * photons)
    for i in range(20):
        center = np.array(frame.shape) / 2
        matrix = _rigid(random.uniform(-5, 5), center, random.uniform(-8, 8, 2))
        moved = ndimage.affine_transform(frame, np.linalg.inv(matrix), mode="nearest").clip(0)
        noisy = random.poisson(frame), random.poisson(moved)
        ScanPair(folder / str(i)).write(*noisy, points=points, targets=transformed(matrix, points))


def histology(data: Path, folder: Path) -> None:
    # The lung landmarks were marked at 50% of the full image size, but the lung images here are at
    # 5%. The landmarks are therefore scaled by 0.1.
    for tissue, scale in (("lung", 0.1), ("kidney", 1.0)):
        images = sorted((data / "histology" / tissue).glob("*.jpg"))
        fixed = next(path for path in images if "-He-" in path.name or "_HE" in path.name)
        for i, moving in enumerate(path for path in images if path != fixed):
            points, targets = (
                scale * np.loadtxt(path.with_suffix(".csv"), delimiter=",", skiprows=1)[:, 1:]
                for path in (fixed, moving)
            )
            count = min(len(points), len(targets))
            ScanPair(folder / f"{tissue}{i}").write(
                gray(fixed), gray(moving), points=points[:count], targets=targets[:count]
            )


def retina(data: Path, folder: Path) -> None:
    """Write a pair of retina images, with SIFT matches as the ground truth.

    The matches are found after CLAHE contrast equalization. Only those that agree with one
    homography are kept.
    """
    import cv2

    from benchmarks.registration.run import sift_matches

    paths = [data / "retina" / name for name in ("refer.jpg", "query.jpg")]
    equalize = cv2.createCLAHE(4.0).apply
    points, targets = sift_matches(*(equalize(np.array(Image.open(p))[..., 1].T) for p in paths))
    kept = cv2.findHomography(points, targets, cv2.RANSAC, 3.0)[1][:, 0] > 0
    fixed, moving = map(gray, paths)
    ScanPair(folder / "0").write(fixed, moving, points=points[kept], targets=targets[kept])


def liver(data: Path, folder: Path) -> None:
    import SimpleITK as sitk

    def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
        name = path.name.split(".")[0].removesuffix("_unmasked")
        words = path.with_name(f"{name}LMliver.vtk").read_text().split()
        start = words.index("POINTS") + 3
        points = np.array(words[start : start + 3 * int(words[start - 2])], float).reshape(-1, 3)
        return sitk.GetArrayFromImage(sitk.ReadImage(path)).T, points / spacing

    for first in sorted(data.glob("liver/*/exhMaster*.mha")):
        # All scans of a subject share one grid. Use the first scan's spacing for all of them,
        # because one of the other files has a wrong spacing in its header.
        spacing = sitk.ReadImage(first).GetSpacing()
        for i, other in enumerate(sorted(first.parent.glob("cyc*.mha"))):
            (fixed, points), (moving, targets) = read(first), read(other)
            ScanPair(folder / f"{first.parent.name}-{i}").write(
                fixed, moving, spacing, points=points, targets=targets
            )


def heart(data: Path, folder: Path) -> None:
    spacing = _load(data / "heart/sa_ED.nii.gz").header.get_zooms()
    for phases in (("ED", "ES"), ("ES", "ED")):
        fixed, moving, fixed_labels, moving_labels = (
            read_volume(data / f"heart/{kind}sa_{phase}.nii.gz")
            for kind, phase in itertools.product(("", "label_"), phases)
        )
        ScanPair(folder / phases[0]).write(
            fixed, moving, spacing, fixed_labels=fixed_labels, moving_labels=moving_labels
        )


def slabs(data: Path, folder: Path) -> None:
    """Pair 8-slice slabs of a proton-density MRI scan with a T1 scan of the same head.

    Each slab's affine is rotated and shifted at random. The ground truth comes from stn's rigid
    registration of the two whole scans.
    """
    from stn.registration import register

    paths = [data / f"head/chris_{contrast}.nii.gz" for contrast in ("PD", "t1")]
    (whole, head), random = map(_load, paths), np.random.default_rng(0)
    to_head = np.linalg.solve(head.affine, register(paths[0], paths[1], "rigid").matrix.numpy())
    for first in range(8, 44, 6):
        slab, error = whole.slicer[:, :, first : first + 8], np.eye(4)
        axis, direction = (x / np.linalg.norm(x) for x in random.normal(size=(2, 3)))
        error[:3, :3] = Rotation.from_rotvec(np.radians(10) * axis).as_matrix()
        error[:3, 3] = 10 * direction
        scans, affines = (slab.get_fdata(), head.get_fdata()), (error @ slab.affine, head.affine)
        write_with_matrix(folder / str(first), *scans, to_head @ slab.affine, affines=affines)


def _load(path: Path) -> Any:
    return nibabel.load(path)
