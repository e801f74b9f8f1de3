"""Alignments that each release has saved still open, and map points to where they did.

The files were saved from the matrices and the displacement below, so the expected values come from
those formulas.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

from stn.registration import RegistrationWarning, Report, Scan, load_alignment, load_alignments
from stn.registration._alignment import FORMAT_VERSION
from stn.registration._sets import store
from tests.registration.scenes import world_points

# Release 0.3.0 wrote alignment_v1, and 0.4.0 wrote alignment_v2 and set_v1. Never modify them.
SAVED = Path(__file__).with_name("saved")
AFFINE_3D = [[0.9, -0.2, 0.1, 3], [0.2, 1.1, 0, -2], [-0.1, 0.05, 1, 1.5], [0, 0, 0, 1]]
AFFINE_2D = [[0.95, -0.1, 1.5], [0.15, 1.05, -0.5], [0, 0, 1]]
PROJECTIVE = [[0.95, -0.1, 1.5], [0.15, 1.05, -0.5], [0.004, -0.002, 1]]


def pixels(size, spacing=1.0):
    return size, np.array([[0, spacing, 0], [spacing, 0, 0], [0, 0, 1]])


# The size and the affine matrix of the fixed and the moving grid.
GRIDS = {
    "scans": (
        ((5, 6, 4), np.array([[0, -2, 0, 6], [1.5, 0, 0, -4], [0, 0, 2.5, -3], [0, 0, 0, 1]])),
        ((7, 5, 6), np.array([[2, 0, 0, -5], [0, 3, 0, -7], [0, 0, 2, -4], [0, 0, 0, 1.0]])),
    ),
    # These were TIFF files with 300 and 150 dpi, which change the units of the ITK files.
    "images": (pixels((8, 10)), pixels((9, 12))),
    # These were ImageJ files, whose pixel sizes are in millimeters.
    "calibrated": (pixels((8, 10), 0.5), pixels((9, 12), 0.25)),
}
FORMAT_1 = {
    "affine_scans": AFFINE_3D,
    "deformable_scans": AFFINE_3D,
    "affine_images": AFFINE_2D,
    "deformable_images": AFFINE_2D,
}
FORMAT_2 = FORMAT_1 | {"projective_images": PROJECTIVE, "deformable_calibrated": AFFINE_2D}


def project(matrix, points):
    homogeneous = points @ np.transpose(matrix)[:-1] + np.transpose(matrix)[-1]
    return homogeneous[..., :-1] / homogeneous[..., -1:]


def assert_maps(alignment, matrix, has_field, fixed, moving):
    """Check the points in both directions, and an image, which also depends on the saved grids."""
    points = world_points(*fixed).reshape(-1, len(matrix) - 1)
    expected = project(matrix, points + has_field * 0.2 * np.sin(np.roll(points, 1, -1) / 3))
    assert alignment.is_linear != has_field
    np.testing.assert_allclose(alignment.matrix, matrix, atol=1e-12)
    np.testing.assert_allclose(alignment.to_moving(points), expected, atol=1e-4)
    np.testing.assert_allclose(alignment.to_fixed(expected), points, atol=1e-2)

    size, affine = moving
    values = np.random.default_rng(0).random(size, "f4")
    indices = project(np.linalg.inv(affine), expected)
    is_inside = ((indices >= 0) & (indices <= np.array(size) - 1)).all(-1)
    result = alignment.apply(Scan(values, affine) if len(size) == 3 else values)
    assert result.size == fixed[0] and is_inside.sum() >= 10
    np.testing.assert_allclose(result.affine, fixed[1], atol=1e-12)
    sampled = ndimage.map_coordinates(values, indices[is_inside].T, order=1)
    np.testing.assert_allclose(result.values.flatten()[is_inside], sampled, atol=1e-3)


@pytest.mark.parametrize(
    ("version", "name"), [*((1, name) for name in FORMAT_1), *((2, name) for name in FORMAT_2)]
)
def test_a_saved_alignment_of_each_format_opens(version, name):
    alignment = load_alignment(SAVED / f"alignment_v{version}" / name)
    transform, kind = name.split("_")
    assert alignment.report == Report(transform, "mi", 0.25, 0.75, 0.5)
    assert_maps(alignment, FORMAT_2[name], transform == "deformable", *GRIDS[kind])


def test_a_saved_series_of_format_1_opens():
    with pytest.warns(RegistrationWarning, match=r"frame 2 \(blank\)"):
        alignments = load_alignments(SAVED / "set_v1/projective_series")
    # The blank frame has the transform of the frame before it.
    for alignment, matrix in zip(alignments, (AFFINE_2D, PROJECTIVE, PROJECTIVE), strict=True):
        assert_maps(alignment, matrix, False, pixels((8, 10)), pixels((8, 10)))
    assert alignments[1].report == Report("projective", "lncc", 0.25, 0.75, 0.5)
    assert alignments[2].report.failure == "the frame is blank"


def test_a_saved_set_of_files_of_format_1_opens():
    with pytest.warns(RegistrationWarning, match=r"cara/t1\.nii\.gz \(corrupt\)"):
        first, second, corrupt = load_alignments(SAVED / "set_v1/deformable_files")
    template, other = GRIDS["scans"]
    assert_maps(first, np.eye(4), True, template, template)
    assert_maps(second, AFFINE_3D, True, template, other)
    assert_maps(corrupt, np.eye(4), False, template, other)
    assert corrupt.report.failure == "the file is damaged"


@pytest.mark.parametrize(
    ("kind", "file", "newest"),
    [
        ("alignment", "alignment.json", FORMAT_VERSION),
        ("set", "alignments.jsonl", store._FORMAT_VERSION),
    ],
)
def test_every_format_has_saved_files(kind, file, newest):
    for version in range(1, newest + 1):
        paths = SAVED.glob(f"{kind}_v{version}/*/{file}")
        assert {json.loads(p.read_text().splitlines()[0])["format"] for p in paths} == {version}
