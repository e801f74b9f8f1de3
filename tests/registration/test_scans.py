"""Reading and writing, against nibabel, SimpleITK and Pillow."""

import gzip
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image

from stn import InputError
from stn.registration import Scan, read_scan
from tests.registration.scenes import oblique, save

SIZE = (5, 6, 7)
AFFINE = oblique(SIZE, (2, -3, 4), (20, -12, 7), 30.0)
VALUES = np.arange(210).reshape(SIZE)


def itk_affine(path):
    image = sitk.ReadImage(path)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return np.diag([-1, -1, 1, 1]) @ affine


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "uint32", "int64", ">f4", "float64"])
@pytest.mark.parametrize("scaling", [(1, 0), (0.25, -1024)])
def test_a_scan_keeps_its_dtype_scaling_and_affine(tmp_path, dtype, scaling):
    header = nibabel.Nifti1Header(endianness=">" if dtype[0] == ">" else "<")
    image = nibabel.Nifti1Image(VALUES.astype(dtype), AFFINE, header, dtype=dtype)
    image.header.set_slope_inter(*scaling)
    nibabel.save(image, tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    assert scan.values.tolist() == (VALUES * scaling[0] + scaling[1]).tolist()
    scan.save(tmp_path / "B.NII.GZ")
    again = nibabel.load(tmp_path / "B.NII.GZ")
    assert again.get_data_dtype().name == np.dtype(dtype).name
    assert (again.dataobj.slope, again.dataobj.inter) == scaling
    assert (again.dataobj.get_unscaled() == VALUES).all()
    assert np.allclose(again.affine, AFFINE, atol=1e-5)
    assert torch.equal(read_scan(tmp_path / "B.NII.GZ").values, scan.values)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"xyzt_units": 3},
        {"xyzt_units": 1},
        {"sform_code": 0},
        {"qform_code": 0},
        {"qform_code": 0, "sform_code": 0},
    ],
    ids=str,
)
def test_a_scan_lies_where_itk_puts_it_and_is_saved_there(tmp_path, fields):
    image = nibabel.load(save(tmp_path / "a.nii", VALUES.astype("f4"), AFFINE))
    for name, value in fields.items():
        image.header[name] = value
    nibabel.save(nibabel.Nifti1Image(VALUES.astype("f4"), None, image.header), tmp_path / "b.nii")
    scan = read_scan(tmp_path / "b.nii")
    scan.save(tmp_path / "c.nii")
    for name in ("b.nii", "c.nii"):
        assert np.allclose(scan.affine, itk_affine(tmp_path / name), rtol=1e-4)
    before, after = (nibabel.load(tmp_path / name).affine for name in ("b.nii", "c.nii"))
    assert np.allclose(before, after, atol=1e-4)


def test_a_conflicting_qform_and_sform_need_the_form_argument(tmp_path):
    other = oblique(SIZE, (2, -3, 4), (25, 0, 0))
    for code in (1, 2):
        image = nibabel.Nifti1Image(VALUES.astype("f4"), None)
        image.set_qform(other, 1)
        image.set_sform(AFFINE, code)
        nibabel.save(image, tmp_path / f"{code}.nii")
    assert np.allclose(read_scan(tmp_path / "1.nii").affine, itk_affine(tmp_path / "1.nii"), 1e-4)
    with pytest.raises(InputError, match=r"2\.nii: the header's qform and sform .* form=sform"):
        read_scan(tmp_path / "2.nii")
    for form, affine in (("sform", AFFINE), ("qform", other)):
        read_scan(tmp_path / "2.nii", form=form).save(tmp_path / "resolved.nii")
        assert np.allclose(itk_affine(tmp_path / "resolved.nii"), affine, atol=1e-4)
        assert np.allclose(read_scan(tmp_path / "resolved.nii").affine, affine, atol=1e-4)


def test_other_shapes_and_formats(tmp_path):
    values = VALUES.astype("f4")
    assert read_scan(save(tmp_path / "a.nii", values[..., None], AFFINE)).size == SIZE
    tilted = read_scan(save(tmp_path / "b.nii", values[..., 0], AFFINE))
    assert tilted.size == (5, 6, 1)
    assert np.allclose(tilted.affine, AFFINE, atol=1e-5)
    nibabel.save(nibabel.MGHImage(values, AFFINE), tmp_path / "c.mgz")
    nibabel.save(nibabel.Nifti2Image(values, AFFINE), tmp_path / "d.nii.gz")
    for name in ("c.mgz", "d.nii.gz"):
        scan = read_scan(tmp_path / name)
        assert scan.values.tolist() == VALUES.tolist()
        assert np.allclose(scan.affine, AFFINE, atol=1e-4)


def test_bad_files_are_named_with_their_fault(tmp_path):
    noise = np.random.RandomState(0).rand(20, 20, 20).astype("f4")
    save(tmp_path / "good.nii", noise, AFFINE)
    plain = (tmp_path / "good.nii").read_bytes()
    compressed = bytearray(gzip.compress(plain, 0))
    flipped = compressed.copy()
    flipped[5000] ^= 1
    huge = plain[:42] + np.full(3, 30000, "<i2").tobytes() + plain[48:]
    nowhere = plain[:280] + bytes(48) + plain[328:]
    for name, content, message in [
        ("empty.nii", b"", "damaged"),
        ("short.nii", plain[:-9], "damaged"),
        ("short.nii.gz", compressed[:-999], "damaged"),
        ("flipped.nii.gz", flipped, "damaged.*CRC"),
        ("huge.nii.gz", gzip.compress(huge), "too short for the 30000x30000x30000"),
        ("nowhere.nii", nowhere, "matrix in its header"),
        ("a.nrrd", b"NRRD", "damaged"),
        ("a.mnc", b"CDF", "convert"),
        ("a.npy", b"no", "cannot be read as an array"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            read_scan(tmp_path / name)
    with pytest.raises(InputError, match="series of 20x20x4x5"):
        read_scan(save(tmp_path / "series.nii", noise.reshape(20, 20, 4, 5), AFFINE))
    with pytest.raises(InputError, match="complex64"):
        read_scan(save(tmp_path / "complex.nii", noise.astype("c8"), AFFINE))
    with pytest.raises(InputError, match="no such file"):
        read_scan(tmp_path / "missing.nii")


def test_too_little_memory_and_missing_nibabel_are_reported(tmp_path, monkeypatch):
    path = save(tmp_path / "a.nii", VALUES.astype("f4"), AFFINE)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 100}))
    with pytest.raises(InputError, match="5x6x7 needs at least"):
        read_scan(path)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(InputError, match=r"scans extra: pip install nibabel"):
        read_scan(path)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("a.png", (5, 6), "u1"),
        ("a.png", (5, 6, 3), "u1"),
        ("a.png", (5, 6), "u2"),
        ("a.tif", (5, 6), "f4"),
        ("a.tif", (5, 6), "i4"),
    ],
)
def test_images_survive_a_round_trip(tmp_path, name, shape, dtype):
    pixels = (np.random.RandomState(0).rand(*shape) * 200 ** int(dtype[1])).astype(dtype)
    Image.fromarray(pixels).save(tmp_path / name)
    scan = read_scan(tmp_path / name)
    assert scan.values.tolist() == pixels.tolist()
    assert (scan.affine @ torch.tensor([4.0, 1, 1]).double()).tolist() == [1, 4, 1]
    scan.save(tmp_path / f"b{name}")
    again = np.array(Image.open(tmp_path / f"b{name}"))
    assert again.dtype == pixels.dtype
    assert (again == pixels).all()


def test_a_format_that_would_lose_something_is_refused(tmp_path):
    labels = Image.fromarray(VALUES[..., 0].astype("u1"))
    labels.putpalette([7] * 768)
    labels.save(tmp_path / "a.png")
    scan = read_scan(tmp_path / "a.png", labels=True)
    scan.save(tmp_path / "b.png")
    with Image.open(tmp_path / "b.png") as again:
        assert again.mode == "P"
        assert (np.array(again) == VALUES[..., 0]).all()
    changed = read_scan(save(tmp_path / "a.nii", VALUES.astype("u1"), AFFINE))
    changed.values = changed.values.long() + 100
    for refused, name in [
        (scan, "c.jpg"),
        (Scan(torch.rand(5, 6)), "c.png"),
        (Scan(VALUES, AFFINE), "c.npy"),
        (changed, "c.nii"),
    ]:
        with pytest.raises(InputError, match=name):
            refused.save(tmp_path / name)
    assert not list(tmp_path.glob("c.*"))


def test_tensors_and_arrays():
    assert Scan(torch.zeros(1, 3, 5, 6)).values.shape == (5, 6, 3)
    assert Scan(torch.zeros(1, 1, 3, 5, 6)).values.shape == (3, 5, 6)
    assert Scan(VALUES[::-1]).values.tolist() == VALUES[::-1].tolist()
    for shape in [(5,), (3, 5, 6), (5, 6, 3), (2, 1, 5, 6), (0, 5), (0, 1, 5, 6)]:
        with pytest.raises(InputError, match="values"):
            Scan(torch.zeros(shape))
    with pytest.raises(InputError, match="invertible"):
        Scan(VALUES, np.diag([1, 0, 1, 1]))
