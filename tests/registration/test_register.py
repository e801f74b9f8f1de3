"""`register`, on scans whose true mapping is known."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from stn import InputError
from stn.registration import RegistrationWarning, Scan, load_alignment, read_scan, register
from tests.registration import scenes
from tests.registration.scenes import GRIDS, assert_alike, itk_resampled, itk_transform

POINTS = np.random.RandomState(0).uniform(-10, 10, (40, 3))
ROTATION = scenes.oblique((1, 1), (1, 1), (15,), np.array([3.0, -2.0]))


def rotate(points):
    return points @ ROTATION[:2, :2].T + ROTATION[:2, 2]


def in_world(points, kind, height):
    if kind != "slice":
        return points
    return np.column_stack([points, np.full(len(points), height)]) @ scenes.PLANE.T


def mean_error(ours, truth):
    return np.linalg.norm(np.asarray(ours) - truth, axis=-1).mean()


@pytest.mark.parametrize("kind", GRIDS)
def test_register_recovers_a_deformation_and_itk_agrees(tmp_path, kind):
    scans, stages = scenes.pair(tmp_path, kind), []
    alignment = register(scans["fixed"], scans["moving"], progress=lambda *at: stages.append(at))
    assert alignment.report.failure is None
    assert alignment.report.after > alignment.report.before
    assert [done for _, done in stages] == sorted(done for _, done in stages) != []
    flat = POINTS[:, : 3 if kind == "volume" else 2]
    points, truth = in_world(flat, kind, 0), in_world(scenes.deform(flat), kind, 7)
    assert mean_error(alignment.to_moving(points), truth) < 0.4 * mean_error(
        flat, scenes.deform(flat)
    )
    assert mean_error(alignment.to_fixed(alignment.to_moving(points)), points) < 0.01
    assert alignment.jacobian().values.min() > 0.2

    alignment.save(tmp_path / "out")
    theirs, loaded = (
        itk_transform(tmp_path / "out/forward.nii.gz"),
        load_alignment(tmp_path / "out"),
    )
    assert loaded.report == alignment.report
    for name, labels in (("moving", False), ("moving_labels", True)):
        expected = itk_resampled(scans[name], scans["fixed"], theirs, labels)
        assert_alike(alignment.apply(scans[name], labels).values, expected)
        assert_alike(loaded.apply(scans[name], labels).values, expected)
    for either in (alignment, loaded):
        back = either.inverse().apply(scans["fixed_labels"], labels=True).values
        assert (back == read_scan(scans["moving_labels"]).values).float().mean() > 0.9


def test_slices_in_other_planes_and_orders(tmp_path):
    scans = scenes.pair(tmp_path, "slice", rotate)
    moving = read_scan(scans["moving"])
    tilt = scenes.oblique((1, 1, 1), (1, 1, 1), (0, 0, 40), 5.0)
    swapped = Scan(moving.values.permute(1, 2, 0), tilt @ moving.affine.numpy()[:, [1, 2, 0, 3]])
    alignment = register(scans["fixed"], swapped, "rigid")
    truth = in_world(rotate(POINTS[:, :2]), "slice", 7) @ tilt[:3, :3].T + tilt[:3, 3]
    assert mean_error(alignment.to_moving(in_world(POINTS[:, :2], "slice", 0)), truth) < 0.1
    assert np.allclose(alignment.jacobian().values, 1, atol=1e-4)


def test_color_images_and_tensors(tmp_path):
    middle = np.array([30.0, 25.0])
    pixels = np.moveaxis(np.indices((50, 60)), 0, -1)[..., ::-1] - middle
    fixed, moving = (
        (scenes.anatomy(at)[..., None] * (0.1, 0.2, 0.3)).astype("u1")
        for at in (rotate(pixels), pixels)
    )
    Image.fromarray(fixed).save(tmp_path / "a.png")
    Image.fromarray(moving[:-2]).save(tmp_path / "b.png")
    points = POINTS[:, :2]
    for pair in [
        (tmp_path / "a.png", tmp_path / "b.png"),
        (fixed[..., 2], torch.from_numpy(moving[:-2]).permute(2, 0, 1)[None]),
    ]:
        alignment = register(*pair, "rigid")
        assert mean_error(alignment.to_moving(points + middle), rotate(points) + middle) < 0.15
        warped = alignment.apply(pair[1]).values
        assert (warped.dtype, warped.shape) == (torch.uint8, (50, 60, 3))
        assert np.abs(warped.numpy().astype(int) - fixed)[10:-10, 10:-10].mean() < 2
    with pytest.raises(InputError, match="the input is 50x60, but the moving scan is 48x60"):
        alignment.apply(tmp_path / "a.png")
    for name in ("out", "again"):  # ITK reads an image's pixels as millimeters
        alignment.save(tmp_path / name)
        alignment = register(*pair, start=tmp_path / name) if name == "out" else alignment
        (written,) = (tmp_path / name).glob("forward.*")
        theirs = itk_resampled(tmp_path / "b.png", tmp_path / "a.png", itk_transform(written)).T
        assert_alike(load_alignment(tmp_path / name).apply(tmp_path / "b.png").values, theirs, 1)


@pytest.mark.parametrize("kind", ["flat", "slice"])
def test_start_is_passed_to_the_optimizer(tmp_path, kind, monkeypatch):
    from stn.registration._solve import solve

    scans = scenes.pair(tmp_path, kind)
    first = register(scans["fixed"], scans["moving"])

    def unchanged(*images, start, start_field=None, **options):
        solution = solve(*images, **options | {"transform": "rigid"})
        return dataclasses.replace(solution, matrix=start, field=start_field)

    monkeypatch.setattr("stn.registration._register.solve", unchanged)
    points = in_world(POINTS[:, :2], kind, 0)
    again = register(scans["fixed"], scans["moving"], start=first)
    assert mean_error(again.to_moving(points), first.to_moving(points).numpy()) < 1e-3
    linear = register(scans["fixed"], scans["moving"], "affine", start=first.matrix.tolist())
    assert torch.allclose(linear.matrix, first.matrix)
    with pytest.raises(InputError, match="start contains a displacement field"):
        register(scans["fixed"], scans["moving"], "rigid", start=first)


def test_masks_and_nans_leave_voxels_out(tmp_path):
    scans = scenes.pair(tmp_path, "flat", rotate)
    fixed, points = read_scan(scans["fixed"]), POINTS[:, :2]
    with_holes = fixed.values.clone()
    with_holes[20:30, 5:20], with_holes[0, 0] = torch.nan, torch.inf
    # A mask on another grid, which leaves out a copy of the anatomy that hasn't moved.
    size, affine = GRIDS["flat"][1]
    mask = Scan(scenes.world_points(size, affine)[..., 0] < 0, affine)
    here = scenes.world_points(*GRIDS["flat"][0])
    corrupted = np.where(here[..., 0] > 2, scenes.anatomy(here), fixed.values)
    for values, masks in ((with_holes, {}), (corrupted, {"fixed_mask": mask})):
        alignment = register(Scan(values, fixed.affine), scans["moving"], "rigid", **masks)
        assert mean_error(alignment.to_moving(points), rotate(points)) < 0.15


def test_a_failure_warns_when_registering_and_when_loading(tmp_path):
    noise = torch.rand(2, 48, 48, generator=torch.Generator().manual_seed(0))
    with pytest.warns(RegistrationWarning, match="probably failed"):
        register(*noise, "rigid").save(tmp_path)
    with pytest.warns(RegistrationWarning, match="probably failed"):
        assert load_alignment(tmp_path).report.failure


def test_invalid_inputs_are_rejected(tmp_path):
    volume, flat = torch.rand(8, 9, 10), torch.rand(8, 9)
    placed = Scan(volume, torch.eye(4))
    bare = scenes.save(tmp_path / "a.nii", volume.numpy(), np.eye(4), qform_code=0, sform_code=0)
    huge = Scan(torch.zeros(1).expand(20000, 20000, 20000), torch.eye(4))
    for fixed, moving, options, message in [
        (volume, flat, {}, "3 axes .* 2"),
        (volume, volume[:1], {}, "a slice"),
        (placed, volume[1:], {}, "only pixel coordinates"),
        (placed, bare, {}, "no orientation"),
        (flat[:1], flat[:1], {}, "two axes"),
        (flat * torch.nan, flat, {}, "only NaN"),
        (flat, flat, {"fixed_mask": flat * 0}, "fixed_mask is empty"),
        (flat, flat, {"moving_mask": flat[1:]}, "moving_mask is 7x9"),
        (flat, flat, {"start": torch.eye(4)}, r"start must have shape \(3, 3\)"),
        (huge, placed, {}, "GB of memory"),
        (flat, flat * 0, {}, "moving"),
        (flat, flat, {"metric": "ncc"}, "metric"),
    ]:
        with pytest.raises(InputError, match=message):
            register(fixed, moving, **options)
