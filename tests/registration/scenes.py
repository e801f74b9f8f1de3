"""Scans drawn from a formula in world coordinates, so any grid can show the same anatomy."""

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation


def oblique(size, spacing, degrees, center=0.0):
    """Return an affine that rotates the grid about its center, and puts it at `center`."""
    ndim = len(size)
    rotation = Rotation.from_euler("zyx", [*degrees, 0, 0][:3], degrees=True).as_matrix()
    affine = np.eye(ndim + 1)
    affine[:-1, :-1] = rotation[:ndim, :ndim] * spacing
    affine[:-1, -1] = center - affine[:-1, :-1] @ (np.array(size) - 1) / 2
    return affine


def world_points(size, affine):
    return np.moveaxis(np.indices(size), 0, -1) @ affine[:-1, :-1].T + affine[:-1, -1]


def blobs(points):
    """Return the value of each of 12 Gaussian blobs, which lie within 20 mm of the origin."""
    random = np.random.RandomState(3)
    centers, widths = random.uniform(-13, 13, (12, points.shape[-1])), random.uniform(3, 6, 12)
    return np.exp(-np.square(points[..., None, :] - centers).sum(-1) / (2 * widths**2))


def anatomy(points):
    return (np.tanh(4 * blobs(points)) @ np.linspace(40, 100, 12)).astype(np.float32)


def regions(points):
    heights = blobs(points)
    return np.where(heights.max(-1) > 0.3, 1 + 20 * heights.argmax(-1), 0).astype(np.uint8)


def deform(points):
    """Apply a smooth deformation that doesn't fold."""
    return points + 2 * np.sin(np.roll(points, 1, -1) / 9) + 1.5


def save(path, values, affine, **fields):
    """Write a NIfTI file using only nibabel, with both the qform and the sform set."""
    affine_4x4, kept = np.eye(4), [*range(len(affine) - 1), 3]
    affine_4x4[np.ix_(kept, kept)] = affine
    image = nibabel.Nifti1Image(values, None, dtype=values.dtype)
    image.header.set_qform(affine_4x4, 1)
    image.header.set_sform(affine_4x4, 1)
    for name, value in fields.items():
        image.header[name] = value
    nibabel.save(image, path)
    return str(path)


GRIDS = {
    "volume": [
        ((22, 26, 18), oblique((22, 26, 18), (2.2, -1.9, 2.8), (20, -12, 7), 1.0)),
        ((27, 17, 24), oblique((27, 17, 24), (1.9, 3.1, 2.1), (-75, 15, 100), -2.0)),
    ],
    "flat": [
        ((48, 40), oblique((48, 40), (1.1, 1.3), (20,), 1.0)),
        ((44, 56), oblique((44, 56), (-1.3, 1.0), (-65,), -2.0)),
    ],
}
# Coronal planes that are a little tilted, and 7 mm apart.
PLANE = Rotation.from_euler("xz", (80, 10), degrees=True).as_matrix()


def _as_slice(size, flat, height):
    affine = np.eye(4)
    affine[:2, :2], affine[:2, 3], affine[2, 2:] = flat[:2, :2], flat[:2, 2], (3, height)
    affine[:3] = PLANE @ affine[:3]
    return (*size, 1), affine


GRIDS["slice"] = [_as_slice(*grid, 7 * at) for at, grid in enumerate(GRIDS["flat"])]


def pair(folder, kind, move=deform):
    """Write scans and label maps such that the fixed scan at x equals the moving one at move(x)."""
    files = {}
    for at, side in enumerate(("fixed", "moving")):
        size, affine = GRIDS[kind][at]
        points = world_points(*GRIDS["flat" if kind == "slice" else kind][at])
        points = move(points) if side == "fixed" else points
        for name, draw in ((side, anatomy), (f"{side}_labels", regions)):
            files[name] = save(folder / f"{name}.nii.gz", draw(points).reshape(size), affine)
    return files


def itk_transform(path):
    if str(path).endswith(".nii.gz"):
        return sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    return sitk.ReadTransform(path)


def itk_resampled(moving, fixed, transform, labels=False):
    """Resample with SimpleITK, and return the array in nibabel's axis order."""
    how = sitk.sitkNearestNeighbor if labels else sitk.sitkLinear
    image = sitk.Resample(sitk.ReadImage(moving), sitk.ReadImage(fixed), transform, how)
    return sitk.GetArrayFromImage(image).T


def itk_points(transform, points):
    """Apply an ITK transform, which works in LPS, to RAS points."""
    signs = np.array([-1, -1, 1][: points.shape[-1]])
    return np.array([transform.TransformPoint(point) for point in points * signs]) * signs


def assert_alike(ours, theirs, tolerance=0.02):
    """Compare two images, allowing 0.1% of voxels to differ because of rounding at edges."""
    ours = np.asarray(ours)
    assert ours.shape == theirs.shape
    assert (theirs != 0).mean() > 0.05
    assert (np.abs(ours.astype(float) - theirs) > tolerance).mean() <= 0.001


def translation(folder, *shift):
    """Write an ITK transform file that shifts points, and return its path."""
    sitk.WriteTransform(sitk.TranslationTransform(len(shift), shift), folder / "shift.tfm")
    return folder / "shift.tfm"
