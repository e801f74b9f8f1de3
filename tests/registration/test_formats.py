"""TIFF, NRRD, MetaImage, DICOM and ITK's other transform files, against the libraries of each."""

import gzip
import locale
import sys
import tracemalloc

import cv2
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageOps

from stn import InputError
from stn.cli import main
from stn.registration import load_alignment, read_scan
from tests.registration import scenes
from tests.registration.scenes import assert_alike, itk_points, itk_resampled, itk_transform

AFFINE = scenes.oblique((5, 6, 7), (2, -3, 4), (20, -12, 7), 30.0)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(shape, dtype="u2"):
    return (np.random.RandomState(0).rand(*shape) * 120 ** min(int(dtype[1]), 4)).astype(dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
@pytest.mark.parametrize("axes", ["YX", "ZYX", "YXS", "ZYXS"])
def test_a_tiff_file_keeps_its_values_at_any_depth(axes, dtype):
    pixels = noise([{"Z": 5, "Y": 6, "X": 7, "S": 3}[axis] for axis in axes], dtype)
    tifffile.imwrite("a.tif", pixels, photometric="rgb" if "S" in axes else "minisblack")
    scan = read_scan("a.tif")
    assert (scan.ndim, scan.values.tolist()) == (len(axes.strip("S")), pixels.tolist())
    scan.save("b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), pixels, strict=True)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_color_keeps_its_depth(channels, suffix):
    pixels = noise((6, 7, channels))
    cv2.imwrite(f"a{suffix}", pixels)
    scan = read_scan(f"a{suffix}")
    assert scan.values.tolist() == pixels[..., [2, 1, 0, 3][:channels]].tolist()
    scan.save(f"b{suffix}")
    assert (cv2.imread(f"b{suffix}", cv2.IMREAD_UNCHANGED) == pixels).all()


def test_premultiplied_alpha_is_undone():
    pixels = np.full((6, 7, 4), [100, 200, 0, 13107], "u2")
    tifffile.imwrite("a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert read_scan("a.tif").values[0, 0].tolist() == [500, 1000, 0, 13107]


@pytest.mark.parametrize("tag", range(1, 9))
def test_the_orientation_tag_is_applied_once(tag):
    pixels, exif = noise((6, 7), "u1"), Image.Exif()
    exif[274] = tag
    Image.fromarray(pixels).save("a.png", exif=exif)
    Image.fromarray(pixels).save("a.tif", exif=exif)
    tifffile.imwrite("b.tif", pixels.astype("f8"), extratags=[(274, "H", 1, tag)])
    with Image.open("a.png") as image:
        expected = np.array(ImageOps.exif_transpose(image)).tolist()
    for name in ("a.png", "a.tif", "b.tif"):
        assert read_scan(name).values.tolist() == expected


def write_calibrated(path, pixels, kind, axes="ZYX"):
    """Write a stack whose voxels measure 0.5, 0.25 and 2 micrometers along x, y and z."""
    if kind == "imagej":
        options = {"resolution": (2, 4), "metadata": {"unit": "\\u00B5m", "spacing": 2}}
    else:
        sizes = {"X": 0.5, "Y": 250, "YUnit": "nm", "Z": 2}
        options = {"metadata": {f"PhysicalSize{key}": size for key, size in sizes.items()}}
    options["metadata"]["axes"] = axes
    tifffile.imwrite(path, pixels, photometric="minisblack", **{kind: True}, **options)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_pixel_size_is_read_and_saved(kind):
    pixels = noise((5, 2, 6, 7))
    write_calibrated("a.tif", pixels, kind, "ZCYX")
    scan = read_scan("a.tif")
    assert scan.values.tolist() == np.moveaxis(pixels, 1, -1).tolist()
    assert scan.spacing == pytest.approx((2e-3, 0.25e-3, 0.5e-3))
    scan.save("b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert getattr(file, f"is_{kind}")
        assert (file.asarray() == pixels).all()
    assert read_scan("b.tif").spacing == pytest.approx(scan.spacing)


@pytest.mark.slow
def test_a_stack_is_registered_in_its_physical_units():
    # A rotation is rigid only if the voxel size is honored.
    spacing, size = np.array([0.5, 0.25, 2]), np.array([32, 64, 10])
    points = np.moveaxis(np.indices(size[::-1]), 0, -1)[..., ::-1] * spacing
    center, rotation = (size - 1) * spacing / 2, scenes.oblique((1, 1, 1), (1, 1, 1), (15,))[:3, :3]
    for name, at in (("a", (points - center) @ rotation.T), ("b", points - center)):
        write_calibrated(f"{name}.tif", scenes.anatomy(3 * at), "imagej")
    assert main(["register", "fixed=a.tif", "moving=b.tif", "transform=rigid", "output_dir=o"]) == 0
    assert np.allclose(load_alignment("o").matrix[:3, :3], rotation, atol=0.02)
    assert read_scan("o/warped.tif").spacing == pytest.approx(spacing[::-1] / 1000)
    moved = (rotation @ [3, 2, 0] + center) / spacing
    for unit, scale in (("px", 1), ("um", spacing)):
        heading = f"x_{unit},y_{unit},z_{unit}"
        np.savetxt("p.csv", [moved * scale], delimiter=",", header=heading)
        assert main(["apply", "alignment=o", "input=p.csv", f"output={unit}.csv"]) == 0
        found = np.loadtxt(f"{unit}.csv", delimiter=",", skiprows=1) / scale * spacing
        assert np.allclose(found, center + np.array([3, 2, 0]), atol=0.15)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_pages_are_a_volume_but_a_time_series_or_lost_pages_are_refused(tmp_path):
    pixels = noise((5, 20, 30), "u1")
    pages = [Image.fromarray(page) for page in pixels]
    pages[0].save("a.tif", save_all=True, append_images=pages[1:], compression="tiff_lzw")
    for page in pixels:
        tifffile.imwrite("b.tif", page, append=True)
    for name in ("a.tif", "b.tif"):
        assert read_scan(name).values.tolist() == pixels.tolist()
    write_calibrated("c.tif", pixels, "imagej")
    for name in ("a.tif", "b.tif", "c.tif"):
        (tmp_path / "cut.tif").write_bytes((tmp_path / name).read_bytes()[:2000])
        with pytest.raises(InputError, match="damaged"):
            read_scan("cut.tif")
    write_calibrated("time.tif", pixels, "imagej", "TYX")
    with pytest.raises(InputError, match="series with the axes T=5"):
        read_scan("time.tif")


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_nrrd_and_metaimage_lie_where_the_same_nifti_file_does(suffix):
    values = noise((5, 6, 7), "i2")
    sitk.WriteImage(sitk.ReadImage(scenes.save("a.nii", values, AFFINE)), f"a{suffix}")
    scan = read_scan(f"a{suffix}")
    assert scan.values.tolist() == values.tolist()
    assert np.allclose(scan.affine, AFFINE, atol=1e-4)
    for name in ("b.nrrd", "b.mha"):
        scan.save(name)
        sitk.WriteImage(sitk.ReadImage(name), "b.nii")
        np.testing.assert_array_equal(nibabel.load("b.nii").dataobj, values, strict=True)
        assert np.allclose(nibabel.load("b.nii").affine, AFFINE, atol=1e-4)


def test_a_dicom_series_keeps_its_order_and_its_gantry_tilt(tmp_path):
    values, writer = noise((5, 6, 7), "i2") - 1000, sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    (tmp_path / "ct").mkdir()
    own_locale = locale.setlocale(locale.LC_ALL)
    for at, name in enumerate("cafbged"):
        image = sitk.GetImageFromArray(values[..., at].T)
        image.SetSpacing((0.5, 0.75))
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0037": "1\\0\\0\\0\\1\\0"}
        for key, value in (tags | {"0020|0032": f"10\\{20 + at}\\{3 * at}"}).items():
            image.SetMetaData(key, value)
        writer.SetFileName(f"ct/{name}.dcm")
        writer.Execute(image)
    locale.setlocale(locale.LC_ALL, own_locale)  # ITK's DICOM code resets the locale.
    scan = read_scan("ct")
    assert locale.setlocale(locale.LC_ALL) == own_locale
    assert scan.values.tolist() == values.tolist()
    assert np.allclose(scan.affine[:3], [[-0.5, 0, 0, -10], [0, -0.75, -1, -20], [0, 0, 3, 0]])
    assert read_scan((tmp_path / "ct/b.dcm").rename("IM0001")).size == (5, 6, 1)
    with pytest.raises(InputError, match="missing slices"):
        read_scan("ct")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="0 DICOM series"):
        read_scan("empty")


def test_a_missing_extra_is_named_and_simple_files_need_none(tmp_path, monkeypatch):
    tifffile.imwrite("stack.tif", noise((5, 6, 7)))
    tifffile.imwrite("simple.tif", noise((6, 7)))
    cv2.imwrite("deep.png", noise((6, 7, 3)))
    linear = scenes.translation(tmp_path, 1, 2)
    for name in ("a.nrrd", "a.h5"):
        (tmp_path / name).touch()
    for module in ("tifffile", "imagecodecs", "SimpleITK"):
        monkeypatch.setitem(sys.modules, module, None)
    load_alignment(linear, fixed="simple.tif").apply("simple.tif").save("out.tif")
    for read, name, package in [
        (read_scan, "stack.tif", "tifffile"),
        (read_scan, "deep.png", "tifffile imagecodecs"),
        (read_scan, "a.nrrd", "SimpleITK"),
        (load_alignment, "a.h5", "SimpleITK"),
    ]:
        with pytest.raises(InputError, match=f"pip install {package}"):
            read(name)


@pytest.mark.parametrize(("kind", "suffix"), [("flat", ".tfm"), ("flat", ".h5"), ("volume", ".h5")])
def test_b_splines_and_composites_are_applied_as_itk_does(tmp_path, kind, suffix):
    scans, random = scenes.pair(tmp_path, kind), np.random.RandomState(0)
    fixed = sitk.ReadImage(scans["fixed"])
    ndim = fixed.GetDimension()
    spline = sitk.BSplineTransformInitializer(fixed, [2] * ndim)
    spline.SetParameters(random.uniform(-4, 4, spline.GetNumberOfParameters()))
    linear = np.eye(ndim) + random.uniform(-0.1, 0.1, (ndim, ndim))
    affine = sitk.AffineTransform(linear.ravel(), (2, -1, 3)[:ndim], (9, 4, -6)[:ndim])
    field = sitk.TransformToDisplacementField(affine, sitk.sitkVectorFloat64, [4] * ndim)
    whole = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field), spline])
    sitk.WriteTransform(whole, f"a{suffix}")
    points = random.uniform(-12, 12, (30, ndim))
    points = np.concatenate([points, points + 200])
    ours = load_alignment(f"a{suffix}").to_moving(points)
    assert np.allclose(ours, itk_points(whole, points), atol=0.01)


@pytest.mark.parametrize(("suffix", "transform"), [(".tif", "deformable"), (".jpg", "rigid")])
def test_itk_agrees_on_images_with_a_dpi(suffix, transform):
    pixels = np.moveaxis(np.indices((56, 64)), 0, -1) - 30
    fixed, moving = f"a{suffix}", f"b{suffix}"
    for name, at, dpi in ((fixed, pixels + 3, (300, 300)), (moving, pixels, (72, 150))):
        Image.fromarray((scenes.anatomy(at) / 3).astype("u1")).save(name, dpi=dpi)
    pair = f"fixed={fixed}", f"moving={moving}"
    assert main(["register", *pair, f"transform={transform}", "output_dir=o"]) == 0
    file = "o/forward.mat" if transform == "rigid" else "o/forward.nii.gz"
    theirs = itk_resampled(moving, fixed, itk_transform(file)).T
    saved, exchanged = load_alignment("o"), load_alignment(file, fixed=fixed, moving=moving)
    for alignment in (saved, exchanged):
        assert_alike(alignment.apply(moving, fill=0).values, theirs, 1)
    assert np.allclose(saved.to_moving([[30, 30]]), exchanged.to_moving([[30, 30]]), atol=1e-3)
    assert np.allclose(saved.to_moving([[30, 30]]), 33, atol=1)


@pytest.mark.parametrize("change", [(1, 2, 0.3), (0, 0, 2.0)], ids=["shear", "voxel size"])
def test_an_sform_that_itk_would_not_use_needs_the_form_argument(change):
    image, sform = nibabel.Nifti1Image(noise((9, 9, 9)), None), np.eye(4)
    sform[change[:2]] = change[2]
    image.set_qform(np.eye(4), 1)
    image.set_sform(sform, 1)
    nibabel.save(image, "a.nii")
    with pytest.raises(InputError, match="form=sform"):
        read_scan("a.nii")
    assert np.allclose(read_scan("a.nii", form="sform").affine, sform)


@pytest.mark.parametrize(("name", "tool"), [("Mapping", "SPM"), ("NREG_TRANS", "NiftyReg")])
def test_fields_of_other_tools_are_refused_by_name(name, tool):
    scenes.save("y.nii", noise((4, 4, 4, 1, 3), "f4"), AFFINE, intent_code=1007, intent_name=name)
    with pytest.raises(InputError, match=f"transform of {tool}"):
        load_alignment("y.nii")


def test_a_truncated_scan_is_refused_before_its_voxels_are_allocated(tmp_path):
    scenes.save("a.nii", noise((50, 50, 50), "f4"), AFFINE)
    plain = (tmp_path / "a.nii").read_bytes()
    claimed = plain[:42] + np.full(3, 400, "<i2").tobytes() + plain[48:]
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(claimed))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="truncated"):
            read_scan("a.nii.gz")
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()
