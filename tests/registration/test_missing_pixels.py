"""Float TIFF files with NaN pixels, such as masked or stitched images, under known shifts."""

import numpy as np
import pytest
import tifffile

from stn.cli import main
from stn.registration import load_alignment, load_alignments
from tests.registration import scenes

SIZE = (56, 64)
SHIFTS = [(0, 0), (3, -2), (-2, 1), (1, 3)]  # The motion of each image, in pixels (x, y).
POINTS = np.array([[24.0, 22.0], [40.0, 24.0], [30.0, 36.0]])
INNER = (slice(4, -4), slice(4, -4))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cells(shift=(0, 0)):
    points = np.moveaxis(np.indices(SIZE)[::-1], 0, -1) - (np.array(SIZE[::-1]) - 1) / 2
    return scenes.anatomy(points - shift)


def with_nan(index):
    """Return a shifted image with a NaN border, a NaN hole, and scattered NaN pixels.

    The border and the hole don't move with the image, so they would pull a fit toward no shift.
    """
    image = cells(SHIFTS[index])
    image[:, :5] = image[24:30, 30:38] = np.nan
    image[np.random.default_rng(index).random(SIZE) < 0.01] = np.nan
    return image


def assert_aligned(result, index):
    """Check that each NaN has moved with its image, and that the other pixels show the scene."""
    moved = np.roll(with_nan(index), np.negative(SHIFTS[index]), (1, 0))
    assert result.dtype == np.float32
    assert (np.isnan(result) == np.isnan(moved))[INNER].all()
    assert np.nanmax(np.abs(result - cells())[INNER]) < 0.03 * np.ptp(cells())


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
def test_register_ignores_nan_pixels_and_keeps_them(transform):
    tifffile.imwrite("a.tif", with_nan(0))
    tifffile.imwrite("b.tif", with_nan(1))
    keys = ["fixed=a.tif", "moving=b.tif", f"transform={transform}"]
    assert main(["register", *keys, "output_dir=out", "progress=false"]) == 0
    errors = load_alignment("out").to_moving(POINTS).numpy() - POINTS - SHIFTS[1]
    assert np.abs(errors).max() < 0.1
    assert_aligned(tifffile.imread("out/warped.tif"), 1)


@pytest.mark.parametrize("source", ["stack.tif", "frame*.tif"])
def test_align_ignores_nan_pixels_and_keeps_them(source):
    frames = np.stack([with_nan(index) for index in range(len(SHIFTS))])
    tifffile.imwrite("stack.tif", frames, imagej=True, metadata={"axes": "TYX"})
    for index, frame in enumerate(frames):
        tifffile.imwrite(f"frame{index}.tif", frame)
    keys = [f"input={source}", "reference=first"]
    assert main(["align", *keys, "output_dir=out", "progress=false"]) == 0
    for index, alignment in enumerate(load_alignments("out")):
        assert np.abs(alignment.to_moving(POINTS).numpy() - POINTS - SHIFTS[index]).max() < 0.1
        if source == "stack.tif":
            assert_aligned(tifffile.imread("out/aligned.tif")[index], index)
        else:
            assert_aligned(tifffile.imread(f"out/aligned/frame{index}.tif"), index)
