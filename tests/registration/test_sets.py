"""Tests of `stn align` and `align`: the files that they read and write, and interruptions.

The expected images are drawn from a formula, and the outputs are read with tifffile and nibabel.
"""

import csv
import gzip
import json
import re
import tracemalloc
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from stn import InputError
from stn.cli import main
from stn.registration import Alignment, RegistrationWarning, Scan, align, load_alignments, read_scan
from stn.registration._sets import align as align_module
from stn.registration._sets import figure, stack
from stn.registration._sets.fit import FrameFit
from tests.pages import run_walk_through
from tests.registration import scenes
from tests.support.paths import REPOSITORY

SHIFTS = [(0, 0), (2, -1), (-3, 2), (1, 3), (-2, -2)]  # The motion of each frame, in pixels (x, y).
INNER = (..., slice(4, -4), slice(4, -4))


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def known_fit(monkeypatch):
    """Replace the fit and the figure, which take most of the time, to test the files alone.

    Frame i gets the matrix `known_fit.matrices[i]`, or else the shift `SHIFTS[i]` in pixels.
    """

    def fit_frames(frames, template, first=0, **options):
        for index in range(first, len(frames)):
            if index == fit_frames.interrupt_at:
                raise KeyboardInterrupt
            try:
                frame = frames[index]
            except InputError as error:
                yield FrameFit(index, None, "corrupt", str(error))
                continue
            fit_frames.seen[index] = frame.values
            matrix = torch.eye(frame.ndim + 1, dtype=torch.float64)
            if fit_frames.matrices is None:
                steps = torch.tensor(SHIFTS[index % len(SHIFTS)], dtype=torch.float64)
                axes = [-2, -3] if frame._grid.world == "pixels" else [0, 1]
                matrix[:, -1] += frame.affine[:, axes] @ steps
            else:
                matrix = torch.tensor(fit_frames.matrices[index])
            yield FrameFit(index, Alignment([matrix], template._grid, frame._grid), "ok")

    def find_template(frames, reference, **options):
        return frames[0] if isinstance(reference, str) else reference, None

    fit_frames.matrices, fit_frames.interrupt_at, fit_frames.seen = None, None, {}
    monkeypatch.setattr(align_module, "fit_frames", fit_frames)
    monkeypatch.setattr(align_module, "find_template", find_template)
    monkeypatch.setattr(figure, "draw_motion", lambda path, *_: path.touch())
    return fit_frames


def drifting(*shape, dtype="u1"):
    """Return noise (T, *shape) that moves by `SHIFTS` along its last two axes."""
    still = np.random.RandomState(0).randint(1, 120, shape).astype(dtype)
    return np.stack([np.roll(still, shift, (-1, -2)) for shift in SHIFTS])


def cells(shift=(0, 0), size=(56, 64)):
    points = np.moveaxis(np.indices(size)[::-1], 0, -1) - (np.array(size[::-1]) - 1) / 2
    return scenes.anatomy(points - shift)


def run(*arguments):
    assert main([*arguments, *["progress=false"] * (arguments[0] == "align")]) == 0


def error_of(capsys, *arguments):
    assert main(arguments) == 1
    return capsys.readouterr().err


def motion(folder="out"):
    with open(f"{folder}/motion.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in rows[0]}


def numbers(table, *names):
    return np.array([[float(cell or "nan") for cell in table[name]] for name in names]).T


def assert_steady(aligned, first):
    assert aligned.dtype == first.dtype and aligned.shape == (len(SHIFTS), *first.shape)
    assert (aligned[INNER] == first[INNER]).all()


def test_a_drifting_stack_becomes_steady_and_a_blank_frame_is_flagged(capsys):
    shifts = np.array([(0, 0), (1.5, -0.5), (0, 0), (2.25, 1), (-1, 2)])
    frames = np.stack([cells(shift) for shift in shifts]).astype("u2")
    frames[2] = 0
    tifffile.imwrite("a.tif", frames, imagej=True, metadata={"axes": "TYX", "finterval": 0.5})
    run("align", "input=a.tif", "output_dir=out")
    assert "1 of 5 frames could not be aligned: frame 2 (blank)" in capsys.readouterr().err
    table, ok = motion(), [0, 1, 3, 4]
    assert table["status"] == ["ok", "ok", "blank", "ok", "ok"] and table["shift_x_px"][2] == ""
    found = numbers(table, "shift_x_px", "shift_y_px")[ok]
    assert np.allclose(found - found[0], shifts[ok], atol=0.1)
    assert numbers(table, "time_s")[:, 0].tolist() == [0, 0.5, 1, 1.5, 2]
    expected = cells(-found[0])
    assert np.abs(tifffile.imread("out/aligned.tif")[ok] - expected)[INNER].mean() < 1.5
    assert np.abs(tifffile.imread("out/template.tif") - expected)[INNER].mean() < 1.5
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["status"], summary["ok"], summary["blank"]) == ("aligned", 4, 1)
    assert Image.open("out/motion.png").size == (1200, 650)
    assert not list(Path("out").glob("*.partial"))


@pytest.mark.slow
def test_the_how_to_page():
    page = (REPOSITORY / "docs/sets.md").read_text(encoding="utf-8")
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names := {})
    run_walk_through("sets.md")
    table = motion("steady")
    assert [at for at, status in enumerate(table["status"]) if status != "ok"] == [25]
    errors = np.delete(numbers(table, "shift_x_px", "shift_y_px") - names["drift"], 25, 0)
    assert errors.std(0).max() < 0.1


def test_a_template_of_scans_on_different_grids_and_their_labels():
    for at, (size, affine) in enumerate(scenes.GRIDS["flat"]):
        Path(f"s{at}").mkdir()
        points = scenes.world_points(size, affine)
        points = scenes.deform(points) if at else points
        scenes.save(f"s{at}/t1.nii.gz", scenes.anatomy(points), affine)
        scenes.save(f"s{at}/seg.nii.gz", scenes.regions(points), affine)
    run("align", "input=s[0-9]/t1.nii.gz", "output_dir=out", "transform=deformable")
    assert motion()["file"] == ["s0/t1.nii.gz", "s1/t1.nii.gz"]
    template = nibabel.load("out/template.nii.gz")
    assert np.allclose(nibabel.load("out/aligned/s1/t1.nii.gz").affine, template.affine)
    for at, frame in enumerate(["0", "s1/t1.nii.gz"]):
        files = f"input=s{at}/seg.nii.gz", f"output={at}.nii"
        run("apply", "alignment=out", f"frame={frame}", *files, "labels=true")
    first, second = (np.asarray(nibabel.load(f"{at}.nii").dataobj) for at in range(2))
    assert (first == second)[first > 0].mean() > 0.85
    alignments, points = load_alignments("out"), np.array([[3.0, -4.0], [-6.0, 5.0]])
    mapped = alignments[0].to_moving(alignments[1].to_fixed(points))
    assert np.allclose(mapped, scenes.deform(points), atol=0.8)


def test_tensors_in_a_list_are_aligned_in_python():
    images = [cells(), torch.from_numpy(cells((2, -1))), Scan(cells((-1, 1.5)))]
    result = align(images, "translation", "first")
    assert np.allclose(result.alignments[-1].to_moving([[30.0, 30.0]]), [[29, 31.5]], atol=0.1)
    assert np.abs(result.aligned[1].values.numpy() - cells())[INNER].mean() < 1
    assert len(result.alignments) == 3 and len(result.aligned[1:]) == 2
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TYX", {"imagej": True}),
        ("ZYX", {"imagej": True, "byteorder": ">"}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("TYXS", {"imagej": True, "photometric": "rgb"}),
        ("TCZYX", {"ome": True, "compression": "zlib"}),
        ("CTYX", {"ome": True, "bigtiff": True}),
        ("TSYX", {"photometric": "rgb", "planarconfig": "separate"}),
        ("TZYXS", {"photometric": "rgb", "tile": (16, 16)}),
        ("YXT", {"photometric": "minisblack"}),
    ],
)
def test_a_tiff_stack_keeps_its_kind_and_its_axes(known_fit, axes, options):
    frame_axis = "T" if "T" in axes else "Z"
    others = "".join(axis for axis in axes if axis not in f"{frame_axis}YX")
    sizes = [{"Z": 6, "C": 2, "S": 3}[axis] for axis in others]
    pixels, order = drifting(*sizes, 20, 24, dtype="u1" if "S" in axes else "u2"), f"{others}YX"
    stored = np.einsum(f"{frame_axis}{order}->{axes}", pixels)
    tifffile.imwrite("a.tif", stored, metadata={"axes": axes}, **options)
    run("align", "input=a.tif", "output_dir=out")
    with tifffile.TiffFile("out/aligned.tif") as ours, tifffile.TiffFile("a.tif") as theirs:
        assert (ours.is_imagej, ours.is_ome) == (theirs.is_imagej, theirs.is_ome)
        assert ours.pages[0].photometric == theirs.pages[0].photometric
        series = ours.series[0]
        assert series.axes == frame_axis + axes.replace(frame_axis, "")
        assert_steady(np.einsum(f"{series.axes}->{frame_axis}{order}", series.asarray()), pixels[0])


@pytest.mark.parametrize("kind", ["imagej", "ome"])
@pytest.mark.parametrize("is_big", [False, True])
def test_a_tiff_stack_keeps_its_spacing_and_time_step(known_fit, monkeypatch, kind, is_big):
    if is_big:
        monkeypatch.setattr(stack, "_MAX_TIFF_BYTES", 1000)
    notes = {"unit": "nm", "spacing": 900, "finterval": 2, "tunit": "min", "mode": "composite"}
    if kind == "ome":
        notes = {
            "PhysicalSizeXUnit": "\u00b5m",
            "PhysicalSizeX": 0.25,
            "PhysicalSizeY": 0.5,
            "PhysicalSizeZ": 0.9,
        }
        notes |= {"TimeIncrement": 120, "Channel": {"Name": ["\u03b1-tubulin", "<b>"]}}
    pixels, options = drifting(6, 2, 20, 24), {kind: True, "resolution": (1 / 250, 1 / 500)}
    tifffile.imwrite("a.tif", pixels, metadata=notes | {"axes": "TZCYX"}, **options)
    run("align", "input=a.tif", "output_dir=out", "channel=1")
    assert known_fit.seen[3].tolist() == pixels[3, :, 1].tolist()
    found = numbers(motion(), "time_s", "shift_x_um", "shift_y_um")
    assert np.allclose(found, np.c_[np.arange(5) * 120, np.array(SHIFTS) * (0.25, 0.5)])
    assert np.allclose(read_scan("out/template.tif").spacing, (9e-4, 5e-4, 2.5e-4))
    with tifffile.TiffFile("out/aligned.tif") as file:
        assert_steady(file.asarray(), pixels[0])
        assert np.allclose(file.pages[0].resolution, (1 / 250, 1 / 500))
        if kind == "imagej":
            assert notes.items() <= file.imagej_metadata.items()
            assert (len(file.pages) == 1, file.is_bigtiff) == (is_big, False)
        else:
            found = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            assert [each["Name"] for each in found.pop("Channel")] == notes.pop("Channel")["Name"]
            assert notes.items() <= found.items() and file.is_bigtiff == is_big


def test_a_stack_of_an_old_imagej_keeps_its_unit(known_fit):
    description = b"ImageJ=1.38\nimages=5\nunit=\xb5m\n"
    pixels = drifting(20, 24)
    tifffile.imwrite("a.tif", pixels, description=description, metadata=None, resolution=(2, 2))
    run("align", "input=a.tif", "output_dir=out")
    with tifffile.TiffFile("out/aligned.tif") as file:
        assert file.imagej_metadata["unit"] == "\\u00B5m"
        assert_steady(file.asarray(), pixels[0])


def test_separate_files_can_be_a_series(known_fit):
    pixels = drifting(20, 24)
    for at, frame in enumerate(pixels):
        Image.fromarray(frame[1:] if at == 2 else frame).save(f"t{at}.png")
    with pytest.warns(RegistrationWarning, match=r"t2.png \(corrupt\)"):
        result = align("t*.png", series=True)
    assert "not one series" in result.alignments[2].report.failure
    assert result.alignments[2].matrix.equal(result.alignments[1].matrix)
    assert (result.aligned[3].values.numpy()[INNER] == pixels[0][INNER]).all()


def test_plain_pages_and_the_axes_key(known_fit, capsys):
    pixels = drifting(3, 2, 20, 24)
    pages = [Image.fromarray(page) for page in pixels[:, 0, 0]]
    pages[0].save("pillow.tif", save_all=True, append_images=pages[1:], compression="tiff_lzw")
    for page in pixels[:, 0, 0]:
        tifffile.imwrite("appended.tif", page, append=True)
    for name in ("pillow", "appended"):
        run("align", f"input={name}.tif", f"output_dir={name}")
        assert_steady(tifffile.imread(f"{name}/aligned.tif"), pixels[0, 0, 0])
    tifffile.imwrite("flat.tif", pixels.reshape(-1, 20, 24), metadata=None)
    run("align", "input=flat.tif", "output_dir=flat", "axes=TZ3C2YX")
    assert_steady(tifffile.imread("flat/aligned.tif"), pixels[0])
    tifffile.imwrite("a.tif", pixels, photometric="minisblack")
    assert "axes=TZCYX" in error_of(capsys, "align", "input=a.tif", "output_dir=out")
    for axes in ("TYX", "TZ4CYX", "TTCYX", "ZCYX", "TZ0CYX"):
        assert "axes" in error_of(capsys, "align", "input=a.tif", "output_dir=out", f"axes={axes}")
    tifffile.imwrite("appended.tif", pixels[0, 0, 0, 1:], append=True)
    assert "pages differ" in error_of(capsys, "align", "input=appended.tif", "output_dir=out")
    assert not Path("out").exists()


def test_a_corrupt_page_is_flagged_and_written_as_zeros(known_fit):
    pixels = drifting(20, 24)
    tifffile.imwrite("a.tif", pixels, compression="zlib")
    with tifffile.TiffFile("a.tif") as file:
        offset = file.pages[3].dataoffsets[0]
    with open("a.tif", "rb+") as file:
        file.seek(offset)
        file.write(bytes(40))
    run("align", "input=a.tif", "output_dir=out")
    table, aligned = motion(), tifffile.imread("out/aligned.tif")
    assert table["status"][3] == "corrupt" and "damaged" in table["reason"][3]
    assert not aligned[3].any() and (aligned[4][INNER] == pixels[0][INNER]).all()
    assert float(table["framewise_displacement_px"][4]) == 1 + 4  # It is measured from frame 2.


def save_nifti(path, volumes, kind=nibabel.Nifti1Image, order="<"):
    """Save int16 volumes (T, Z, Y, X) with scaling, a time step and an extension."""
    affine = scenes.oblique(volumes.shape[:0:-1], (2, -2.5, 3), (20, -12, 7))
    header = kind.header_class(endianness=order)
    image = kind(volumes.T, affine, header, dtype="i2")
    image.header.set_slope_inter(0.37, -1024)
    image.header.set_xyzt_units("mm", "msec")
    image.header["pixdim"][4] = 800
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note"))
    nibabel.save(image, path)


@pytest.mark.parametrize(
    ("name", "kind", "order"),
    [("a.nii.gz", nibabel.Nifti1Image, "<"), ("a.nii", nibabel.Nifti2Image, ">")],
)
def test_a_nifti_series_keeps_its_header(known_fit, name, kind, order):
    volumes = drifting(4, 20, 24, dtype="i2") * 275
    save_nifti(name, volumes, kind, order)
    run("align", f"input={name}", "output_dir=out")
    ours, theirs = nibabel.load("out/aligned.nii.gz"), nibabel.load(name)
    assert ours.header == theirs.header and ours.header.extensions == theirs.header.extensions
    assert (ours.dataobj.slope, ours.dataobj.inter) == (theirs.dataobj.slope, -1024)
    # Rounding errors in the positions change the largest steps of this noise by one unit.
    assert np.abs(ours.dataobj.get_unscaled().T - volumes[0])[INNER].max() <= 1
    assert np.allclose(known_fit.seen[2], theirs.dataobj[..., 2], atol=0.01)
    assert np.allclose(numbers(motion(), "time_s")[:, 0], np.arange(5) * 0.8)


def test_a_series_is_written_on_the_grid_of_a_reference(known_fit):
    save_nifti("a.nii", drifting(4, 20, 24, dtype="i2"))
    cropped = nibabel.load("a.nii").slicer[4:-4:2, 4:-4, :, 0]
    scenes.save("reference.nii", cropped.get_fdata(), cropped.affine)
    run("align", "input=a.nii", "output_dir=out", "reference=reference.nii")
    ours = nibabel.load("out/aligned.nii.gz")
    assert np.allclose(ours.get_fdata(), cropped.get_fdata()[..., None], atol=0.01)
    assert np.allclose(ours.affine, cropped.affine, atol=1e-4)
    assert np.allclose(ours.header.get_zooms(), (4, 2.5, 3, 800))
    assert ours.header.get_xyzt_units() == ("mm", "msec")


def test_a_nifti_file_that_is_cut_short_or_damaged_or_3d(known_fit, capsys):
    volumes = drifting(4, 20, 24, dtype="i2")
    save_nifti("a.nii", volumes)
    whole = gzip.compress(Path("a.nii").read_bytes())
    Path("cut.nii.gz").write_bytes(whole[:-300])
    Path("cut.nii").write_bytes(Path("a.nii").read_bytes()[:-300])
    for name in ("cut.nii", "cut.nii.gz"):
        with pytest.warns(RegistrationWarning, match="could not be aligned"):
            statuses = align(name).motion["status"]
        assert statuses[:3] == ["ok"] * 3 and statuses[-1] == "corrupt"
    Path("bad.nii.gz").write_bytes(whole[:-8] + bytes(8))
    assert "damaged" in error_of(capsys, "align", "input=bad.nii.gz", "output_dir=out")
    scenes.save("3d.nii", volumes[:, 0].T, np.eye(4))
    assert "axes=XYT" in error_of(capsys, "align", "input=3d.nii", "output_dir=out")
    run("align", "input=3d.nii", "output_dir=out", "axes=XYT")
    assert_steady(np.asarray(nibabel.load("out/aligned.nii.gz").dataobj).T, volumes[0, 0])
    refusal = error_of(capsys, "register", "fixed=a.nii", "moving=a.nii", "output_dir=pair")
    assert "stn align" in refusal


def test_a_folder_is_read_in_natural_order_without_its_stray_files(known_fit):
    Path("in/sub").mkdir(parents=True)
    pixels, names = drifting(3, 20, 24), ["=1.png", "F2.png", "f9.tif", "f10.png", "f11.ppm"]
    for name, frame in zip(names, pixels, strict=True):
        Image.fromarray(np.moveaxis(frame, 0, -1)).save(f"in/{name}")
    for name in ("._f1.png", "Thumbs.db", "notes.txt", "f12.png"):
        Path("in", name).write_text("no image")
    run("align", "input=in", "output_dir=out")
    assert motion()["file"] == ["'=1.png", *names[1:], "f12.png"]
    assert motion()["status"] == ["ok"] * 5 + ["corrupt"]
    written = [*names[:-1], "f11.ppm.png"]
    assert {path.name for path in Path("out/aligned").iterdir()} == set(written)
    aligned = np.stack([Image.open(f"out/aligned/{name}") for name in written])
    assert_steady(np.moveaxis(aligned, -1, 1), pixels[0])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", '\ufeff# a comment.png\r\nin\\b, 2.png \r\n\r\n"in/a.png"\r\n'),
        ("list.csv", "Study 4\n\nage;file\n3,5;in/b, 2.png\n4;in/a.png\n;\n"),
        ("list.csv", 'labels,Path\nx.png,"in/b, 2.png"\ny.png,in/a.png'),
    ],
)
def test_a_list_of_files_keeps_its_order(known_fit, capsys, name, text):
    Path("set/in").mkdir(parents=True)
    Path("set", name).write_text(text, encoding="utf-8", newline="")
    Image.fromarray(drifting(20, 24)[0]).save("set/in/b, 2.png")
    assert "no file 'in/a.png'" in error_of(capsys, "align", f"input=set/{name}", "output_dir=out")
    Image.fromarray(drifting(20, 24)[1]).save("set/in/a.png")
    assert align(f"set/{name}").motion["file"] == ["b, 2.png", "a.png"]


@pytest.mark.parametrize("ndim", [2, 3])
def test_the_table_gives_the_parameters_about_the_center(known_fit, ndim):
    random, size = np.random.RandomState(ndim), (14, 12, 10)[:ndim]
    center = random.uniform(-80, 80, ndim)
    affine = scenes.oblique(size, (2, -3, 4)[:ndim], (25,), center)
    shifts, scales = random.uniform(-5, 5, (4, ndim)), random.uniform(0.8, 1.2, (4, ndim))
    angles = random.uniform(-40, 40, (4, 3)) * ((1, 1, 1) if ndim == 3 else (0, 0, 1))
    linear = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[:, :ndim, :ndim]
    shear = np.eye(ndim)
    shear[0, 1] = 0.1
    known_fit.matrices = matrices = np.tile(np.eye(ndim + 1), (4, 1, 1))
    matrices[:, :-1, :-1] = linear * scales[:, None] @ shear
    matrices[:, :-1, -1] = center + shifts - matrices[:, :-1, :-1] @ center
    table = align([Scan(random.rand(*size), affine)] * 4, "affine").motion
    axes = "xyz"[:ndim]
    headings = [f"rotation_{axis}_deg" for axis in axes] if ndim == 3 else ["rotation_deg"]
    assert np.allclose([table[name] for name in headings], angles.T[-len(headings) :])
    assert np.allclose([table[f"shift_{axis}_mm"] for axis in axes], shifts.T)
    assert np.allclose([table[f"scale_{axis}"] for axis in axes], scales.T)
    assert np.allclose(table["shear_xy"], 0.1)
    steps = np.abs(np.diff(np.c_[shifts, 50 * np.radians(angles)], axis=0)).sum(1)
    assert np.allclose(table["framewise_displacement_mm"], [0, *steps])
    points = scenes.world_points(size, affine).reshape(-1, ndim)
    moved = points @ matrices[:, :-1, :-1].swapaxes(1, 2) + matrices[:, None, :-1, -1]
    distances = np.square(np.diff(moved, axis=0)).sum(-1).mean(-1) ** 0.5
    assert np.allclose(table["framewise_rms_mm"], [0, *distances], rtol=0.01)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4", "f8"])
@pytest.mark.parametrize("axes", ["TYX", "TYXC", "TCZYX"])
def test_batches_give_what_each_alignment_gives(known_fit, dtype, axes):
    random, ndim = np.random.RandomState(1), 2 + ("Z" in axes)
    shape = [{"T": 5, "C": 2, "Z": 6, "Y": 13, "X": 17}[axis] for axis in axes]
    array = random.uniform(0, 250, shape).astype(dtype)
    if dtype == "f4":
        array[2].flat[40] = np.nan
    known_fit.matrices = np.tile(np.eye(ndim + 1), (5, 1, 1))
    known_fit.matrices[:, :-1] += random.uniform(-0.2, 0.2, (5, ndim, ndim + 1))
    result = align(array, "affine", axes=axes, fill=7, output_dir="out")
    written = tifffile.imread("out/aligned.tif")
    assert (written.shape, written.dtype) == (array.shape, array.dtype)
    order = f"{axes}->T{'C' * ('C' in axes)}{'ZYX'[-ndim:]}"
    before, after = (
        np.einsum(order, a).reshape(5, -1, *result.template.size) for a in (array, written)
    )
    for at, alignment in enumerate(result.alignments):
        expected = alignment.apply(before[at, None, -1:], fill=7).values.numpy()
        assert np.allclose(
            after[at, -1], expected, atol=0.01 if "f" in dtype else 1, equal_nan=True
        )
        assert (expected == 7).any()


def test_labels_and_points_follow_a_series(known_fit, capsys):
    pixels = drifting(20, 24)
    notes = {"axes": "TYX", "unit": "um"}
    tifffile.imwrite("a.tif", pixels, imagej=True, metadata=notes, resolution=(4, 4))
    tifffile.imwrite("labels.tif", pixels // 40)
    run("align", "input=a.tif", "output_dir=out")
    whole = "apply", "alignment=out", "input=labels.tif", "output=b.tif"
    assert "labels=true" in error_of(capsys, *whole)
    run(*whole, "labels=true")
    assert_steady(tifffile.imread("b.tif"), pixels[0] // 40)
    with tifffile.TiffFile("b.tif") as file:
        assert file.pages[0].resolution == (1, 1)
    run("apply", "alignment=out", "input=out/aligned.tif", "output=back.tif", "inverse=true")
    assert (tifffile.imread("back.tif")[INNER] == pixels[INNER]).all()
    Path("p.csv").write_text("x_px,y_px\n10,10\n")
    points = "apply", "alignment=out", "input=p.csv", "output=q.csv"
    assert "add frame=" in error_of(capsys, *points)
    assert "from 0 to 4" in error_of(capsys, *points, "frame=5")
    run(*points, "frame=2")
    assert np.loadtxt("q.csv", delimiter=",", skiprows=1).tolist() == [13, 8]
    tifffile.imwrite("short.tif", pixels[:2])
    short = "apply", "alignment=out", "input=short.tif", "output=c.tif"
    assert "has 2 frames" in error_of(capsys, *short)


def test_an_interrupted_run_keeps_the_old_results_and_continues(known_fit, capsys):
    def contents(folder):
        return {path.name: path.read_bytes() for path in Path(folder).glob("*.*") if path.is_file()}

    tifffile.imwrite("a.tif", drifting(20, 24))
    command = "align", "input=a.tif", "output_dir=out"
    run(*command, "transform=translation")
    old = contents("out")
    assert "overwrite=true" in error_of(capsys, *command)
    known_fit.interrupt_at = 3
    assert main([*command, "overwrite=true"]) == 130 and contents("out") == old
    with open("out/align.partial/alignments.jsonl", "a") as file:
        file.write('{"name": nu')  # A killed process can leave half a line.
    known_fit.interrupt_at, known_fit.seen = None, {}
    run(*command, "overwrite=true")
    assert list(known_fit.seen) == [3, 4] and not Path("out/align.partial").exists()
    run("align", "input=a.tif", "output_dir=whole")
    resumed, whole = contents("out"), contents("whole")
    assert [name for name in whole if resumed[name] != whole[name]] in ([], ["summary.json"])


def test_a_run_with_other_inputs_does_not_continue_an_interrupted_one(known_fit, capsys):
    command = "align", "input=a.tif", "output_dir=out"
    tifffile.imwrite("a.tif", drifting(20, 24))
    known_fit.interrupt_at = 3
    assert main(command) == 130
    assert "interrupted run with other" in error_of(capsys, *command, "transform=affine")
    tifffile.imwrite("a.tif", drifting(20, 25))
    assert "interrupted run with other" in error_of(capsys, *command)
    known_fit.interrupt_at, known_fit.seen = None, {}
    run(*command, "overwrite=true")
    assert list(known_fit.seen) == [0, 1, 2, 3, 4]
    again = "align", "input=out/aligned.tif", "output_dir=out", "overwrite=true"
    assert "is an input" in error_of(capsys, *again)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("channel=1", "from 0 to 0"),
        ("channel=-1", "from 0 to 0"),
        ("reference=frist", "mean, first, previous or a file"),
        ("mask=small.png", "same size"),
        ("fill=nan", "fill must be finite"),
        ("device=tpu", "can't be used"),
        ("input=absent.tif", "no such file"),
        ("input=small.png", "4D NIfTI file or a TIFF stack"),
        ("input=small.tif", "a single image"),
        ("input=empty", "holds no images"),
    ],
)
def test_a_mistake_is_reported_before_the_fit(known_fit, capsys, key, message):
    tifffile.imwrite("a.tif", drifting(20, 24))
    for name in ("small.png", "small.tif"):
        Image.new("L", (5, 5), 1).save(name)
    Path("empty").mkdir()
    keys = [key] if key.startswith("input") else ["input=a.tif", key]
    assert message in error_of(capsys, "align", *keys, "output_dir=out")
    assert not known_fit.seen and not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tif", "a.nii.gz"])
def test_a_long_series_is_never_in_memory(known_fit, name):
    class Forgetful(dict):
        def __setitem__(self, key, value):
            pass

    known_fit.seen, pixels = Forgetful(), np.tile(drifting(128, 128, dtype="f4"), (150, 1, 1))
    if name == "a.tif":
        tifffile.imwrite(name, pixels)
    else:
        scenes.save(name, pixels[:, None].T, np.eye(4))
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="error"):
            align(name, output_dir="out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pixels.nbytes / 4
