"""Exchanging transform files with ITK in both directions, on oblique grids."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from stn import InputError
from stn.registration import RegistrationWarning, load_alignment, read_scan
from tests.registration import scenes
from tests.registration.scenes import GRIDS, assert_alike, itk_points, itk_resampled, itk_transform

POINTS = np.random.RandomState(0).uniform(-12, 12, (30, 3))


def ants_files(folder, fixed, prefix="1Warp"):
    """Write a field and an affine as ANTs does. Return their paths and ITK's composite of them."""
    grid = sitk.ReadImage(fixed)
    ndim, random = grid.GetDimension(), np.random.RandomState(1)
    index = np.moveaxis(np.indices(grid.GetSize()[::-1]), 0, -1)
    field = sitk.GetImageFromArray(2 * np.sin(index / 4 + 1), isVector=True)
    field.CopyInformation(grid)
    linear = np.eye(ndim) + random.uniform(-0.15, 0.15, (ndim, ndim))
    affine = sitk.AffineTransform(linear.ravel(), (2, -1, 3)[:ndim], (9, 4, -6)[:ndim])
    files = [folder / f"{prefix}.nii.gz", folder / "0GenericAffine.mat"]
    sitk.WriteImage(field, files[0])
    sitk.WriteTransform(affine, files[1])
    return files, sitk.CompositeTransform([affine, itk_transform(files[0])])


@pytest.fixture(params=["volume", "flat"])
def case(request, tmp_path):
    scans = scenes.pair(tmp_path, request.param)
    files, whole = ants_files(tmp_path, scans["fixed"])
    return scans, files, whole, POINTS[:, : whole.GetDimension()]


def test_an_itk_field_and_affine_are_applied_as_itk_does(case):
    scans, files, whole, points = case
    alignment = load_alignment(files)
    for name, labels in (("moving", False), ("moving_labels", True)):
        theirs = itk_resampled(scans[name], scans["fixed"], whole, labels)
        assert_alike(alignment.apply(scans[name], labels).values, theirs)
    points = np.concatenate([points, 9 * points])  # Points outside the field's grid don't move.
    assert np.allclose(alignment.to_moving(points), itk_points(whole, points), atol=1e-3)
    inner = points[:30]
    assert np.allclose(alignment.to_fixed(itk_points(whole, inner)), inner, atol=0.02)


def test_an_ants_inverse_list_is_applied_as_itk_does(case, tmp_path):
    scans, _, whole, _ = case
    (field, affine), _ = ants_files(tmp_path, scans["fixed"], "1InverseWarp")
    back = sitk.CompositeTransform([itk_transform(field), whole.GetNthTransform(0).GetInverse()])
    theirs = itk_resampled(scans["fixed"], scans["moving"], back)
    for files in ([affine, field], [f"[{affine},1]", field]):
        assert_alike(
            load_alignment(files, fixed=scans["moving"]).apply(scans["fixed"]).values, theirs
        )
    with pytest.raises(InputError, match="fixed="):
        load_alignment([affine, field]).apply(scans["fixed"])


@pytest.mark.parametrize("first", [0, 1], ids=["deformable", "linear"])
def test_itk_applies_our_files_in_both_directions(case, tmp_path, first):
    scans, files, _, points = case
    forward = load_alignment(files[first:], fixed=scans["fixed"], moving=scans["moving"])
    sides = scans["moving"], scans["fixed"]
    for alignment, (source, target) in ((forward, sides), (forward.inverse(), sides[::-1])):
        alignment.save(tmp_path / "out")
        (written,) = (tmp_path / "out").glob("forward.*")
        theirs = itk_resampled(source, target, itk_transform(written))
        assert_alike(alignment.apply(source).values, theirs)
        assert_alike(load_alignment(tmp_path / "out").apply(source).values, theirs)
    forward.save(tmp_path / "out")
    again = load_alignment(tmp_path / "out")
    assert np.allclose(again.to_moving(points), forward.to_moving(points), atol=1e-3)
    assert np.allclose(again.to_moving(again.to_fixed(9 * points)), 9 * points, atol=0.02)


def test_the_jacobian_and_the_mapping(case, monkeypatch):
    scans, files, whole, _ = case
    monkeypatch.setattr("stn.registration._sampling._SLAB_VOXELS", 500)
    alignment = load_alignment(files, moving=scans["moving"])
    fixed, moving = read_scan(scans["fixed"]), read_scan(scans["moving"])
    points = scenes.world_points(fixed.size, fixed.affine.numpy())
    moved = itk_points(whole, points.reshape(-1, fixed.ndim)).reshape(points.shape)
    jacobians = np.stack(np.gradient(moved, axis=range(fixed.ndim)), axis=-1)
    expected = np.linalg.det(jacobians) / np.linalg.det(fixed.affine)
    assert np.allclose(alignment.jacobian().values, expected, atol=1e-3)
    sampled = alignment.mapping.sample(moving.values[None, None], fixed.size, padding_mode="border")
    applied = alignment.apply(moving, fill=np.nan).values
    assert applied.isnan().any()
    assert torch.allclose(sampled[0, 0][applied.isfinite()], applied[applied.isfinite()], atol=0.01)


def linear_transforms():
    euler = sitk.Euler3DTransform((9, 4, -6), 0.3, -0.2, 0.5, (2, -1, 3))
    other_order = sitk.Euler3DTransform(euler)
    other_order.SetComputeZYX(True)
    versor = sitk.VersorRigid3DTransform((0.6, 0, 0.8), 0.7, (2, -1, 3), (9, 4, -6))
    return [
        *(euler, other_order, versor, sitk.CompositeTransform([euler, versor])),
        sitk.Similarity3DTransform(1.2, (0.6, 0, 0.8), 0.7, (2, -1, 3), (9, 4, -6)),
        sitk.TranslationTransform(3, (1, 2, 3)),
        sitk.Euler2DTransform((9, 4), 0.3, (2, -1)),
        sitk.Similarity2DTransform(1.2, 0.3, (2, -1), (9, 4)),
    ]


@pytest.mark.parametrize("transform", linear_transforms(), ids=lambda t: t.GetName())
def test_linear_transforms_of_every_kind(tmp_path, transform):
    points = POINTS[:, : transform.GetDimension()]
    for name in ["a.tfm", *(["a.mat"] if "Composite" not in transform.GetName() else [])]:
        sitk.WriteTransform(transform, tmp_path / name)
        ours = load_alignment(tmp_path / name).to_moving(points)
        assert np.allclose(ours, itk_points(transform, points), atol=1e-9)


def test_ants_2d_files_apply_between_slices(tmp_path):
    """`antsRegistration -d 2` reads a slice with its origin and spacing, but no direction."""
    scans, flat = scenes.pair(tmp_path, "slice"), {}
    for side in ("fixed", "moving"):
        whole = sitk.ReadImage(scans[side])
        image = sitk.GetImageFromArray(sitk.GetArrayFromImage(whole)[0])
        image.SetSpacing(whole.GetSpacing()[:2])
        image.SetOrigin(whole.GetOrigin()[:2])
        sitk.WriteImage(image, flat.setdefault(side, tmp_path / f"flat_{side}.nii"))
    files, whole = ants_files(tmp_path, flat["fixed"])
    alignment = load_alignment(files, fixed=scans["fixed"], moving=scans["moving"])
    theirs = itk_resampled(flat["moving"], flat["fixed"], whole)
    assert_alike(alignment.apply(scans["moving"]).values[..., 0], theirs)
    with pytest.raises(InputError, match="give both slices"):
        load_alignment(files, moving=scans["moving"])


def test_a_field_of_ras_vectors(case):
    _, (field, _), _, points = case
    image = nibabel.load(field)
    image.header.set_intent(1006)
    nibabel.save(image, field.with_name("ras.nii.gz"))
    if points.shape[1] == 3:
        expected = itk_points(itk_transform(field.with_name("ras.nii.gz")), points)
        ours = load_alignment(field.with_name("ras.nii.gz")).to_moving(points)
        assert np.allclose(ours, expected, atol=1e-3)
    image.header.set_intent(0)
    nibabel.save(image, field.with_name("plain.nii.gz"))
    with pytest.raises(InputError, match="not a displacement field"):
        load_alignment(field.with_name("plain.nii.gz"))


def test_types_and_labels_survive(tmp_path):
    size, affine = GRIDS["volume"][1]
    scans = scenes.pair(tmp_path, "volume")
    files, whole = ants_files(tmp_path, scans["fixed"])
    alignment, stored = load_alignment(files), np.random.RandomState(0).randint(1, 4000, size)
    ct = scenes.save(
        tmp_path / "ct.nii", stored.astype("i2"), affine, scl_slope=0.5, scl_inter=-1024
    )
    alignment.apply(ct, fill=-5e4).save(tmp_path / "out.nii")
    out = nibabel.load(tmp_path / "out.nii")
    assert (out.get_data_dtype(), out.dataobj.slope, out.dataobj.inter) == ("i2", 0.5, -1024)
    lowest = -32768 * 0.5 - 1024
    theirs = sitk.Resample(sitk.ReadImage(ct), sitk.ReadImage(scans["fixed"]), whole, 2, lowest)
    assert_alike(out.get_fdata(), sitk.GetArrayFromImage(theirs).T, 0.3)
    # These values are too large for float32, and only the header marks them as labels.
    large = scenes.save(tmp_path / "a.nii", (stored + 2**31).astype("u4"), affine, intent_code=1002)
    alignment.apply(large).save(tmp_path / "out.nii")
    out = nibabel.load(tmp_path / "out.nii")
    assert out.get_data_dtype() == "u4"
    assert_alike(out.get_fdata(), itk_resampled(large, scans["fixed"], whole, labels=True), 0)


def test_points_with_no_match_are_reported(tmp_path):
    shifts = np.zeros((20, 20, 1, 1, 2), "f4")
    shifts[..., 0] = -8  # In ITK, the field is discontinuous at the edge of its grid.
    path = scenes.save(tmp_path / "torn.nii.gz", shifts, np.eye(4), intent_code=1007)
    with pytest.warns(RegistrationWarning, match="1 of 2 points have no exact match"):
        found = load_alignment(path).to_fixed([[2.0, 5.0], [12.0, 5.0], [np.nan, 1.0]])
    assert np.allclose(found[1:], [[4, 5], [np.nan] * 2], atol=1e-3, equal_nan=True)


def test_bad_transform_files(case, tmp_path):
    scans, (_, affine), _, _ = case
    (tmp_path / "bad.h5").write_text("no")
    sitk.WriteTransform(sitk.Euler2DTransform(), tmp_path / "2.mat")
    sitk.WriteTransform(sitk.Euler3DTransform(), tmp_path / "3.mat")
    (tmp_path / "cut.mat").write_bytes(affine.read_bytes()[:-5])
    (tmp_path / "fsl.mat").write_text("1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n")
    for names, message in [
        (["bad.h5"], "bad.h5 failed; the file may be damaged"),
        (["cut.mat"], "cut.mat can't be read as a linear"),
        (["fsl.mat"], "FSL"),
        (["2.mat", "3.mat"], "not all 2D"),
        (["none.mat"], "no such file"),
        ([scans["fixed"]], "a field in ITK's convention"),
        (["."], "holds no alignment.json"),
    ]:
        with pytest.raises(InputError, match=message):
            load_alignment([tmp_path / name for name in names])
