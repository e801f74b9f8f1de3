"""Float TIFF files with NaN pixels, such as masked or stitched images, under known shifts."""

import numpy as np
import pytest
import tifffile
from scipy import ndimage

from stn.cli import main
from stn.registration import align, load_alignment, load_alignments, register
from tests.registration import scenes

SIZE = (56, 64)
SHIFTS = [(0, 0), (3, -2), (-2, 1), (1, 3)]  # The motion of each image, in pixels (x, y).
POINTS = np.array([[24.0, 22.0], [40.0, 24.0], [30.0, 36.0]])
INNER = (slice(4, -4), slice(4, -4))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def smooth_blobs(shift):
    points = np.moveaxis(np.indices(SIZE)[::-1], 0, -1) - (np.array(SIZE[::-1]) - 1) / 2
    return scenes.anatomy(points - shift)


def texture(shift=(0, 0)):
    noise = np.random.default_rng(7).random(SIZE, "f4")
    return np.roll(ndimage.gaussian_filter(noise, 2, mode="wrap"), shift, (1, 0))


def with_nan(index):
    """Return a shifted image with a NaN border, a NaN hole, and scattered NaN pixels.

    The border and the hole don't move with the image, so they would pull a fit toward no shift.
    """
    image = texture(SHIFTS[index])
    image[:, :5] = image[24:30, 30:38] = np.nan
    image[np.random.default_rng(index).random(SIZE) < 0.01] = np.nan
    return image


def assert_aligned(result, index):
    """Check that each NaN has moved with its image, and that the other pixels show the scene."""
    moved = np.roll(with_nan(index), np.negative(SHIFTS[index]), (1, 0))
    assert result.dtype == np.float32
    assert (np.isnan(result) == np.isnan(moved))[INNER].all()
    assert np.nanmax(np.abs(result - texture())[INNER]) < 0.03 * np.ptp(texture())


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


@pytest.mark.parametrize(("period", "height"), [(9, 1), (14, 3)])
def test_a_fit_does_not_lock_onto_rows_of_nan(period, height):
    frames = np.stack([smooth_blobs(shift) for shift in SHIFTS])
    for index, frame in enumerate(frames):
        frame[(np.arange(SIZE[0]) - index) % period < height] = np.nan
    moved = register(frames[0], frames[1], "rigid").to_moving(POINTS).numpy()
    assert np.abs(moved - POINTS - SHIFTS[1]).max() < 0.25
    # The mean is in no frame's position, so compare the frames with each other.
    moved = np.stack([each.to_moving(POINTS) for each in align(frames).alignments])
    assert np.abs(moved - moved[0] - np.array(SHIFTS)[:, None]).max() < 0.1
