"""Backgrounds, transparency, labels and points, under shifts whose results are known exactly."""

import csv
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from stn import InputError
from stn.cli import main
from stn.registration import Alignment, Report, Scan, load_alignment, read_scan, register
from stn.registration._steps import field_steps
from stn.tasks._subjects import read_label_map
from tests.registration import scenes

SIZE = (30, 40)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shifted(scan, *shift, report=None, **options):
    """Return an alignment of `scan` to itself that shifts points, and save it in the folder `o`."""
    grid, matrix = (
        (scan if isinstance(scan, Scan) else read_scan(scan))._grid,
        np.eye(len(shift) + 1),
    )
    matrix[:-1, -1] = shift
    alignment = Alignment([torch.from_numpy(matrix)], grid, grid, report, **options)
    alignment.save("o")
    return alignment


def spot(column):
    return np.hypot(*(np.indices(SIZE) - np.reshape([15, column], (2, 1, 1)))) < 5


def apply(*keys):
    return main(["apply", "alignment=o", "overwrite=true", *keys])


@pytest.mark.parametrize(("outside", "inside"), [(-1000, 40), (255, 90), (100, 4000), (0, -50)])
def test_the_default_fill_is_the_background_of_the_scan(outside, inside):
    values = np.full((12, 12, 12), outside, "i2")
    values[1:-1, 1:-1] = inside  # The subject fills most of the first and the last slice.
    scan = Scan(values, np.eye(4))
    assert shifted(scan, 4, 0, 0).apply(scan).values[-4:].unique().tolist() == [outside]
    alignment = shifted(scan, 4, 0, 0, fill=7)
    for options, expected in (({}, 7), ({"fill": 9}, 9), ({"labels": True}, 0)):
        assert alignment.apply(scan, **options).values[-4:].unique().tolist() == [expected]


@pytest.mark.parametrize("ndim", [2, 3])
def test_a_field_on_the_fixed_grid_reads_the_scan_at_the_mapped_points(ndim, monkeypatch):
    monkeypatch.setattr("stn.registration._sampling._SLAB_VOXELS", 50)
    random = np.random.default_rng(ndim)
    affines = np.tile(np.eye(ndim + 1), (3, 1, 1))
    affines[:, :-1] += random.normal(0, 0.1, (3, ndim, ndim + 1))
    fixed = Scan(np.zeros((9, 11, 6)[:ndim], "f4"), affines[0])
    moving = Scan(random.random((8, 7, 10)[:ndim], "f4"), affines[1])
    shifts = random.normal(0, 1, (*fixed.size, ndim)).astype("f4")
    steps = [*field_steps(torch.from_numpy(shifts), fixed._grid), torch.from_numpy(affines[2])]
    indices = np.moveaxis(np.indices(fixed.size), 0, -1)
    world = indices @ affines[0, :-1, :-1].T + affines[0, :-1, -1] + shifts
    to_moving = np.linalg.solve(affines[1], affines[2])[:-1]
    points = world @ to_moving[:, :-1].T + to_moving[:, -1]
    values = moving.values.numpy()
    exact = ndimage.map_coordinates(values, np.moveaxis(points, -1, 0), order=1, mode="nearest")
    exact[((points < -0.5) | (points > np.array(moving.size) - 0.5)).any(-1)] = 7
    found = Alignment(steps, fixed._grid, moving._grid, None).apply(moving, fill=7)
    np.testing.assert_allclose(found.values, exact, atol=1e-4)


def test_nan_neither_spreads_nor_changes_its_neighbors():
    values = np.where(spot(20), 5, np.nan).astype("f4")
    Image.fromarray(values).save("a.tif")
    for shift in (0, 0.3, 2.8):
        result = shifted("a.tif", shift, 0).apply("a.tif").values
        np.testing.assert_allclose(result, np.roll(values, -round(shift), 1), rtol=1e-5)


def test_alpha_is_kept_and_hidden_colors_stay_hidden():
    pixels = np.where(spot(20)[..., None], [200, 10, 30, 255], [0, 255, 0, 0]).astype("u1")
    Image.fromarray(pixels).save("a.png")
    shifted("a.png", 2.5, 0)
    assert apply("input=a.png", "output=b.png", "labels=false") == 0
    result = np.array(Image.open("b.png"))
    assert np.abs(result[..., 3] - 127.5 * (1 * spot(17) + spot(18))).max() <= 0.5
    assert (result[result[..., 3] > 0][:, :3] == [200, 10, 30]).all()


def save_layer(path, painted, kind):
    """Save a region on a transparent background, in one of the ways that editors do."""
    if kind == "palette":
        image = Image.fromarray((~painted).astype("u1"))
        image.putpalette([255, 0, 0, 255, 255, 255])
        image.save(path, transparency=1)
    else:
        paint = {"black": [0, 255], "white": [255, 255], "red": [255, 0, 0, 100]}[kind]
        hidden = [255] * (len(paint) - 1) + [0]
        Image.fromarray(np.where(painted[..., None], paint, hidden).astype("u1")).save(path)


@pytest.mark.parametrize("kind", ["black", "white", "red", "palette"])
def test_transparent_is_the_background_of_masks_and_label_maps(kind, monkeypatch):
    save_layer("a.png", spot(10), kind)
    save_layer("b.png", spot(30), kind)
    dice = shifted("a.png", 20, 0).evaluate(fixed_labels="a.png", moving_labels="b.png")["dice"]
    assert (dice["before"], dice["after"], len(dice["labels"])) == (0, 1, 1)
    assert apply("input=b.png", "output=c.png", "labels=true") == 0
    assert ((np.array(Image.open("c.png").convert("RGBA"))[..., 3] > 0) == spot(10)).all()

    def stop(fixed, *_, **__):
        raise LookupError(fixed)

    monkeypatch.setattr("stn.registration._register.solve", stop)
    with pytest.raises(LookupError) as stopped:
        register(torch.rand(SIZE), torch.rand(SIZE), fixed_mask="a.png")
    assert (stopped.value.args[0].mask.numpy() == spot(10)).all()


def test_an_unclear_background_is_refused():
    image = Image.fromarray(spot(10).astype("u1"))
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save("palette.png")
    image.putpalette([255, 255, 255, 255, 0, 0])
    image.convert("RGB").save("color.png")
    for name in ("palette.png", "color.png"):
        with pytest.raises(InputError, match="unclear which color"):
            shifted(name, 0, 0).evaluate(fixed_labels=name, moving_labels=name)
        with pytest.raises(InputError, match="unclear which color"):
            register(torch.rand(SIZE), torch.rand(SIZE), moving_mask=name)


def test_apply_stops_until_it_is_told_whether_to_blend(capsys):
    labels = (np.arange(40) // 2 * 9 * np.ones((30, 1))).astype("u1")
    grainy = np.random.RandomState(0).randint(0, 255, (*SIZE, 3), "u1")
    Image.fromarray(spot(10) * grainy[..., 0] // 40).save("few.png")
    Image.fromarray(labels.repeat(3, 1)[:, :40] + 100 * spot(10).astype("u1")).save("flat.png")
    Image.fromarray(grainy).quantize().save("palette.png")
    Image.fromarray(np.where(spot(10), grainy[..., 0], 200).astype("u1")).save("padded.png")
    shifted("few.png", 0.5, 0.5)
    for name in ("few.png", "flat.png", "palette.png"):
        assert apply(f"input={name}", "output=new.png") == 1
        assert "labels=false" in capsys.readouterr().err
        assert not Path("new.png").exists()
        assert apply(f"input={name}", "output=b.png", "labels=false") == 0
    assert apply("input=padded.png", "output=b.png") == 0


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_labels_that_nibabel_has_scaled_are_whole(dtype):
    labels = np.arange(120.0).reshape(4, 5, 6) % 8
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4), dtype=dtype), "a.nii")
    assert (nibabel.load("a.nii").get_fdata() != labels).any()
    shifted("a.nii", 0, 0, 0)
    assert apply("input=a.nii", "output=b.nii", "labels=true") == 0
    assert (nibabel.load("b.nii").get_fdata() == labels).all()
    for_training = read_label_map(Path("a.nii"), (6, 5, 4), None)
    assert sorted(for_training.ravel()) == sorted(labels.ravel())


def test_a_failed_alignment_is_applied_with_exit_code_1():
    np.save("a.npy", np.random.RandomState(0).rand(*SIZE))
    alignment = shifted("a.npy", 1, 0, report=Report("rigid", "mi", 0, 0, 1, "no match"))
    assert alignment.evaluate()["status"] == "failed"
    with pytest.warns(match="no match"):
        load_alignment("o")
    assert apply("input=a.npy", "output=b.npy") == 1
    assert Path("b.npy").exists()


def test_an_alignment_of_format_1_still_loads():
    Image.new("L", SIZE).save("a.tif", dpi=(300, 300))
    shifted("a.tif", 1, 2)
    stored = json.loads(Path("o/alignment.json").read_text()) | {"format": 1}
    for side in ("fixed", "moving"):
        del stored[side]["calibrated"], stored[side]["itk_spacing"]
    Path("o/alignment.json").write_text(json.dumps(stored))
    assert load_alignment("o").to_moving([[0, 0]]).tolist() == [[1, 2]]


def test_the_mapping_of_a_linear_alignment_is_on_the_device_of_the_scans():
    alignment = shifted(Scan(torch.zeros(SIZE)), 1, 2, device=torch.device("meta"))
    for mapping in (alignment.mapping, alignment.inverse().mapping):
        assert (mapping.coefficients.is_meta, mapping.coefficients.dtype) == (True, torch.float32)


def transformed(text, *keys, name="a.csv"):
    Path(name).write_text(text, encoding="utf-8")
    assert apply(f"input={name}", "output=b.csv", *keys) == 0
    with open("b.csv", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


VOLUME, IMAGE = Scan(torch.zeros(20, 20, 20), np.eye(4)), Scan(torch.zeros(SIZE))
SLICER = (
    "# Markups fiducial file version = 5.6\n# CoordinateSystem = {}\n# columns = id,x,y,z,label\n"
)


@pytest.mark.parametrize(
    ("scan", "text", "keys", "expected"),
    [
        (VOLUME, "# x y z\n11 12 13\n", [], [10, 10, 10]),
        (VOLUME, "# x y z\n11,12,13\n", [], [10, 10, 10]),
        (VOLUME, "# z,y,x\n13 12 11\n3 2 1\n", [], [10, 10, 10]),
        (VOLUME, "# landmarks\n11 12 13\n", [], [10, 10, 10]),
        (VOLUME, "#,x,y,z\n1,11,12,13\n", [], [1, 10, 10, 10]),
        (VOLUME, "X (cm),Y (\u00b5m),z_mm\n1.1,12000,13\n", [], [1, 10000, 10]),
        (IMAGE, "x_px,y_px\n11,12\n", [], [10, 10]),
        (IMAGE, "x,y\n11,12\n", ["lps=true"], [10, 10]),
    ],
)
def test_points_in_other_layouts_and_units(scan, text, keys, expected):
    shifted(scan, *(1, 2, 3)[: scan.ndim])
    assert list(map(float, transformed(text, *keys)[1])) == expected


@pytest.mark.parametrize(("system", "sign"), [("LPS", -1), ("0", 1)])
def test_3d_slicers_point_files(system, sign):
    shifted(VOLUME, 1, 2, 3)
    text = SLICER.format(system) + f"1,{11 * sign},{12 * sign},13,tip,2,0\n"
    heading, row = transformed(text, name="a.fcsv")
    assert heading[:5] == ["id", "x", "y", "z", "label"]
    assert row == ["1", f"{10.0 * sign}", f"{10.0 * sign}", "10.0", "tip", "2", "0"]
    assert apply("input=a.fcsv", "output=b.fcsv") == 0
    assert Path("b.fcsv").read_text() == SLICER.format(system) + ",".join(row) + "\n"


@pytest.mark.parametrize(
    ("scan", "text", "message"),
    [
        (VOLUME, "x,y,z\n-11,-12,13\n-15,-8,2\n", "lps=true, and not voxel indices"),
        (VOLUME, "x_px,y_px,z_px\n11,12,13\n", "'x_px' holds pixel indices"),
        (IMAGE, "X (mm),Y (mm)\n11,12\n", "give the points in pixels"),
    ],
)
def test_points_in_the_wrong_coordinates_are_refused(scan, text, message, capsys):
    shifted(scan, *[0] * scan.ndim)
    Path("a.csv").write_text(text)
    assert apply("input=a.csv", "output=b.csv") == 1
    assert message in capsys.readouterr().err


def test_numbers_in_other_columns_are_kept_as_they_are():
    shifted(IMAGE, 0, 0)
    cells = ["+0.5", "-1,5", "-.5", "-1E-07", "-007", "-3%"]
    _, row = transformed(f"x;y;a;b;c;d;e;f;g\n1;2;{';'.join(cells)};-1+A1\n")
    assert row[2:] == [*cells, "'-1+A1"]


def test_points_with_no_exact_inverse_are_marked():
    shifts = np.zeros((20, 20, 1, 1, 2), "f4")
    shifts[..., 0] = -8  # In ITK, the field is discontinuous at the edge of its grid.
    scenes.save("torn.nii.gz", shifts, np.eye(4), intent_code=1007)
    Path("a.csv").write_text("x,y\n2,5\n12,5\n")
    with pytest.warns(match="no exact match"):
        load_alignment("torn.nii.gz").to_fixed([[2, 5]])
    assert main(["apply", "alignment=torn.nii.gz", "input=a.csv", "output=b.csv"]) == 0
    assert [line.split(",")[2] for line in Path("b.csv").read_text().split()] == [
        "inexact",
        "1",
        "0",
    ]


def test_python_stops_on_a_label_map_but_interpolates_masks_and_dim_frames():
    labels = torch.tensor(3 * spot(10) + 7 * spot(28))
    alignment = shifted(Scan(labels), 0.4, 0.4)
    for values in (labels, labels.float()):
        with pytest.raises(InputError, match="labels=True"):
            alignment.apply(values)
    assert torch.equal(alignment.apply(labels, labels=True).values, labels)
    assert len(alignment.apply(labels, labels=False).values.unique()) > 3
    for values in (spot(10), np.random.default_rng(0).poisson(3 * spot(10))):
        assert alignment.apply(values.astype("f4")).values.frac().any()
