"""The fitting behind `align`, on scenes that are computed exactly for every pose."""

import itertools

import numpy as np
import pytest
import torch

from stn import InputError
from stn.registration import Scan
from stn.registration._sets.fit import find_template, fit_frames

SIDE = 64
POINTS = np.array(list(itertools.product((16.0, 32.0, 48.0), repeat=2)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def project(matrix, points):
    mapped = points @ matrix[:, :-1].T + matrix[:, -1]
    return mapped[..., :-1] / mapped[..., -1:]


def scene(points, seed=0):
    """Return the brightness, from 0.1 to about 1, of blobs that reach beyond the field of view."""
    random, ndim = np.random.default_rng(seed), points.shape[-1]
    centers = random.uniform(-48, 112, (500, 2)) if ndim == 2 else random.uniform(0, 64, (90, 3))
    widths = random.uniform(1.5, 3.5, len(centers)) * (ndim - 1)
    heights, flat = random.uniform(0.3, 1, len(centers)), points.reshape(-1, ndim)
    near = (np.abs(centers - centers.clip(flat.min(0), flat.max(0))).max(1) < 4 * widths) | (
        ndim == 3
    )
    centers, widths, heights = centers[near], widths[near], heights[near]
    squares = (flat**2).sum(1)[:, None] - 2 * flat @ centers.T + (centers**2).sum(1)
    blobs = torch.from_numpy(squares / (-2 * widths**2)).float().clamp(min=-30).exp().numpy()
    return 0.1 + 0.4 * (blobs @ heights.astype(np.float32)).reshape(points.shape[:-1])


def pose(x=0.0, y=0.0, degrees=0.0, ndim=2):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(ndim + 1)
    matrix[:2, :2] = [[cosine, -sine], [sine, cosine]]
    matrix[:2, -1] = np.add((x, y), (np.eye(2) - matrix[:2, :2]) @ [31.5, 31.5])
    return matrix


def jitter(count, seed=0, degrees=3):
    return [
        pose(*x) for x in np.random.default_rng(seed).uniform(-1, 1, (count, 3)) * (3, 3, degrees)
    ]


def pixels(height=SIDE, width=SIDE):
    return np.moveaxis(np.indices((height, width))[::-1], 0, -1).astype(float)


def images(poses, seed=0):
    return [scene(project(np.linalg.inv(matrix), pixels()), seed) for matrix in poses]


def scans(arrays):
    return [x if isinstance(x, Scan) else Scan(np.asarray(x, np.float32)) for x in arrays]


def aligned(arrays, transform="rigid", reference="mean", is_series=True, **options):
    options |= {"transform": transform, "reference": reference, "is_series": is_series}
    template, track = find_template(scans(arrays), **options)
    return template, list(fit_frames(scans(arrays), template, track=track, **options))


def spread(fits, poses, points=POINTS):
    """Return how far apart the good frames put one point of the scene, for the worst frame."""
    found = np.array(
        [x.alignment.to_fixed(project(poses[x.index], points)) for x in fits if x.status == "ok"]
    )
    return np.linalg.norm(found - np.median(found, 0), axis=-1).mean(1).max()


def check(arrays, poses, tolerance=0.05, points=POINTS, **options):
    template, fits = aligned(arrays, **options)
    assert [(fit.index, fit.status) for fit in fits] == [(i, "ok") for i in range(len(arrays))]
    assert spread(fits, poses, points) < tolerance
    return template, fits


@pytest.mark.parametrize(
    "transform", ["translation", "rigid", "similarity", "affine", "projective"]
)
def test_every_matrix_is_recovered_and_the_mean_pose_is_the_identity(transform):
    poses, random = (
        jitter(6, degrees=0 if transform == "translation" else 3),
        np.random.default_rng(1),
    )
    for matrix in poses:
        if transform not in ("translation", "rigid"):
            matrix[:2, :2] *= random.uniform(0.96, 1.04)
        if transform in ("affine", "projective"):
            matrix[:2, :2] += random.uniform(-0.02, 0.02, (2, 2))
        if transform == "projective":
            matrix[2, :2] = random.uniform(-5e-4, 5e-4, 2)
    _, fits = check(images(poses), poses, 0.08, transform=transform)
    mean = np.mean([fit.alignment.to_moving(POINTS) for fit in fits], 0)
    assert np.abs(mean - POINTS).max() < 0.15
    linear = fits[0].alignment.matrix[:2, :2].numpy()
    if transform in ("translation", "rigid"):
        assert np.allclose(linear @ linear.T, np.eye(2))
    assert np.allclose(linear, np.eye(2)) == (transform == "translation")


def test_volumes_with_thick_slices():
    affine, poses = np.diag([2.0, 2.0, 4.0, 1.0]), [pose(i, -i, 2 * i, 3) for i in range(-1, 3)]
    for i, matrix in enumerate(poses):
        matrix[2, 3] = 0.9 * i
    world = project(affine, np.moveaxis(np.indices((32, 32, 16)), 0, -1))
    volumes = [Scan(scene(project(np.linalg.inv(matrix), world)), affine) for matrix in poses]
    check(volumes, poses, 0.15, np.column_stack([POINTS, POINTS[::-1, 0]]))


def test_slices_that_are_placed_in_3d():
    poses = [pose(i, -i, i, 3) for i in range(3)]
    flat = images([matrix[[0, 1, 3]][:, [0, 1, 3]] for matrix in poses])
    slices = [Scan(image.T[..., None].copy(), np.eye(4)) for image in flat]
    template, _ = check(slices, poses, 0.05, np.column_stack([POINTS, np.zeros(9)]))
    assert template.size == (SIDE, SIDE, 1)


@pytest.mark.parametrize("reference", ["mean", "first", slow("previous")])
def test_bad_frames_are_flagged_and_mislead_nothing(reference):
    poses, random = jitter(11), np.random.default_rng(0)
    frames = images(poses)
    frames[0], frames[1] = images(poses[:1], seed=5)[0], random.normal(size=(SIDE, SIDE))
    frames[5], frames[6] = np.zeros((SIDE, SIDE)), np.full((SIDE, SIDE), np.nan)
    frames[8][:20] = np.nan  # The rest of this frame is still usable.
    template, fits = aligned(frames, reference=reference)
    bad = {fit.index: fit.status for fit in fits if fit.alignment is None and fit.reason}
    assert bad == {0: "failed", 1: "corrupt", 5: "blank", 6: "corrupt"}
    assert spread(fits, poses) < 0.08
    to_scene = np.linalg.inv(poses[2]) @ fits[2].alignment.matrix.numpy()
    assert (
        np.abs(template.values.numpy() - scene(project(to_scene, pixels())))[6:-6, 6:-6].max()
        < 0.06
    )


def test_a_set_without_a_usable_frame_is_refused():
    with pytest.raises(InputError, match="every frame is blank or corrupt"):
        aligned([np.zeros((SIDE, SIDE)), np.full((SIDE, SIDE), np.nan)])


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
def test_a_single_frame_is_its_own_template(transform):
    (image,) = images([pose()])
    template, (fit,) = aligned([image], transform)
    assert np.allclose(template.values, image, atol=1e-3)
    assert np.allclose(fit.alignment.to_moving(POINTS), POINTS, atol=0.02)


def test_a_jump_is_found_by_the_search():
    poses = [pose(), pose(1, 0, 1), pose(1, 1, 2), pose(14, -9, 70), pose(15, -9, 71), pose(0, 1)]
    check(images(poses), poses, 0.08)


def test_a_long_drift_with_bleaching_gives_an_even_centered_mean():
    poses = [pose(x, x / 3) for x in np.linspace(-22, 22, 40) + 0.01 * np.arange(40) ** 1.5]
    gains = np.linspace(1, 0.2, 40)
    template, fits = check([g * x + 3 for g, x in zip(gains, images(poses), strict=True)], poses)
    mean = np.mean([fit.alignment.to_moving(POINTS) for fit in fits], 0)
    assert np.abs(mean - POINTS).max() < 0.05
    expected = gains.mean() * images([np.mean(poses, 0)])[0] + 3
    assert np.abs(template.values.numpy() - expected).max() < 0.05


def test_previous_follows_a_drift_out_of_the_first_field_of_view():
    poses = [pose(x) for x in np.linspace(-40, 40, 17)]
    check(images(poses), poses, 0.3, transform="translation", reference="previous")


def spots(centers, heights, matrix, seed):
    """Return a frame with shot noise, whose spots have moved by `matrix`."""
    along_x, along_y = np.exp(-((np.arange(SIDE) - project(matrix, centers).T[..., None]) ** 2) / 8)
    return np.random.default_rng(seed).poisson(3 + 60 * (along_y.T * heights) @ along_x)


SPOTS = np.random.default_rng(0).uniform(-100, 164, (1200, 2))


@pytest.mark.parametrize("reference", [slow("mean"), "first"])
def test_a_drift_out_of_the_template_loses_no_frame(reference):
    poses = [pose(x, x / 5) for x in np.linspace(-65, 65, 27)]
    frames = [spots(SPOTS, 1, matrix, i) for i, matrix in enumerate(poses)]
    check(frames, poses, 0.6, transform="translation", reference=reference)


@pytest.mark.slow
def test_a_jump_after_a_drift_out_of_the_template_is_found():
    poses = [pose(6 * i + 18 * (i > 13)) for i in range(16)]
    frames = [spots(SPOTS, 1, matrix, i) for i, matrix in enumerate(poses)]
    check(frames, poses, 0.6, transform="translation", reference="first")


@pytest.mark.slow
def test_a_sample_whose_cells_are_all_replaced_is_followed():
    poses, peaks = jitter(24, degrees=1), np.random.default_rng(1).uniform(-10, 34, len(SPOTS))
    heights = [3 * np.exp(-(((i - peaks) / 6) ** 2)) for i in range(24)]
    check([spots(SPOTS, heights[i], matrix, i) for i, matrix in enumerate(poses)], poses, 1.5)


@pytest.mark.slow
def test_another_scene_is_not_accepted_for_a_chance_match():
    poses = jitter(12, degrees=1)
    # Mirroring keeps the distances between the spots, so some of them match after a rotation.
    frames = [spots(SPOTS[:, ::-1] if i > 8 else SPOTS, 1, m, i) for i, m in enumerate(poses)]
    assert [fit.status for fit in aligned(frames)[1]] == ["ok"] * 9 + ["failed"] * 3


def test_a_periodic_texture_does_not_slip_by_a_period():
    lattice = np.array(list(itertools.product(range(-40, 110, 10), repeat=2)), float)
    poses = [pose(0.9 * i - 11, 0.3 * i) for i in range(24)]
    check([spots(lattice, 1, matrix, i) for i, matrix in enumerate(poses)], poses, 0.15)


def test_single_photons_are_not_taken_for_hot_pixels():
    centers, random = SPOTS[:14] / 3 + 50, np.random.default_rng(0)
    cells = sum(np.exp(-((pixels(128, 128) - center) ** 2).sum(-1) / 50) for center in centers)
    poses = [pose(i % 4 * 3, i % 3 * 3) for i in range(8)]
    frames = [random.poisson(0.3 * np.roll(cells, m[1::-1, 2].astype(int), (0, 1))) for m in poses]
    template, _ = check(frames, poses, 2, transform="translation")
    assert template.values.mean() == pytest.approx(np.mean(frames), rel=0.25)


def _hot_pixels(i, image):
    places = np.random.default_rng(0).integers(0, SIDE, (2, 40))
    image[tuple(places)] += np.linspace(0.1, 20, 40)
    return image


NUISANCES = {
    "hot pixels": _hot_pixels,
    "padding": lambda i, image: np.pad(image[9:-4, 12:] + 1, ((9, 4), (12, 0))),
    "aperture": lambda i, image: (image + 1) * (np.hypot(*(pixels() - 31.5).T) < 28),
    "vignetting": lambda i, image: (image + 0.5) * np.exp(-((pixels() - 25) ** 2).sum(-1) / 3000),
    "alternating contrast": lambda i, image: image ** (1 + i % 2),
    "one inverted frame": lambda i, image: -image if i == 3 else image,
    "a passing particle": lambda i, x: x + 2 * np.exp(-((pixels() - 8 * i) ** 2).sum(-1) / 18),
    "tiny values": lambda i, image: 1e-25 * image,
}


@pytest.mark.parametrize("name", NUISANCES)
def test_what_does_not_move_with_the_subject_is_ignored(name):
    poses = jitter(7)
    check([NUISANCES[name](*each) for each in enumerate(images(poses))], poses, 0.15)


def test_a_flat_shape_is_aligned_by_its_outline():
    poses = [pose(0.2 * i, -0.15 * i) for i in range(5)]
    radii = [np.hypot(*(project(np.linalg.inv(m), pixels()) - 31.5).T).T for m in poses]
    check([(20 - radius).clip(0, 1) for radius in radii], poses, transform="translation")


def test_a_texture_of_white_noise_is_not_taken_for_a_corrupt_frame():
    texture, shifts = np.random.default_rng(0).random((SIDE + 20, SIDE + 20)), (0, 1, 2, 17, 16)
    frames = [texture[10 : 10 + SIDE, shift : shift + SIDE] for shift in shifts]
    check(frames, [pose(-shift) for shift in shifts], transform="translation")


def test_shot_noise():
    poses, random = jitter(20), np.random.default_rng(0)
    check([random.poisson(8 * image) for image in images(poses)], poses, 0.6)


@pytest.mark.parametrize("metric", ["auto", "mi"])
def test_a_mask_selects_what_to_follow(metric):
    poses, is_left = jitter(4), pixels()[..., 0] < 36
    frames = [np.where(is_left, image, 2 * scene(pixels(), 3)) for image in images(poses)]
    mask = Scan(pixels()[..., 0] < 28)
    check(frames, poses, 0.2, POINTS[:3], mask=mask, metric=metric)


def test_files_of_different_grids_give_one_result_in_any_order():
    poses = [pose(), pose(40, 3, 20), pose(-5, 60, -35), pose(2, 1, 8), pose(9, 9)]
    grids = [(64, 64, 1.0), (50, 60, 1.2), (90, 80, 0.7), (64, 56, 1.0), (60, 60, 1.0)]
    files = []
    for matrix, (*size, spacing) in zip(poses, grids, strict=True):
        affine = np.diag([spacing, spacing, 1.0])
        affine[:2, 2] = project(matrix, np.full(2, 31.5)) - spacing * np.array(size) / 2
        world = project(affine, pixels(*size)[..., ::-1])
        files.append(Scan(100 * spacing * scene(project(np.linalg.inv(matrix), world)), affine))
    template, fits = check(files, poses, 0.08, is_series=False)
    other, reversed_fits = aligned(files[::-1], is_series=False)
    assert torch.allclose(template.affine, other.affine)
    for fit, same in zip(fits, reversed_fits[::-1], strict=True):
        assert (
            fit.alignment.to_moving(POINTS) - same.alignment.to_moving(POINTS)
        ).abs().max() < 0.03


def test_half_pixel_shifts_survive_in_a_few_noisy_frames():
    poses, random = [pose(0.5 * i, 0.5 * (i // 2)) for i in range(4)], np.random.default_rng(0)
    frames = [image + random.normal(0, 0.15, image.shape) for image in images(poses)]
    check(frames, poses, 0.2, transform="translation")


def waves(count):
    """Return images with smooth deformations, and where each one shows the scene's `POINTS`."""
    frames, places = [], []
    for amplitudes in np.random.default_rng(0).uniform(-1, 3, (count, 2)):
        frames.append(scene(pixels() + amplitudes * np.sin(pixels()[..., ::-1] / 8)))
        place = POINTS
        for _ in range(20):
            place = POINTS - amplitudes * np.sin(place[:, ::-1] / 8)
        places.append(place)
    return frames, places


@pytest.mark.parametrize(
    ("count", "reference"), [(2, "mean"), slow(5, "mean"), slow(3, "previous")]
)
def test_a_deformable_template_has_the_mean_shape(count, reference):
    frames, places = waves(count)
    _, fits = aligned(frames, "deformable", reference, is_series=False)
    found = np.array([x.alignment.to_fixed(p) for x, p in zip(fits, places, strict=True)])
    expected = np.mean(places, 0) if reference == "mean" else places[0]
    assert np.linalg.norm(found - expected, axis=-1).mean() < 0.25


@pytest.mark.parametrize(
    ("transform", "reference"),
    [("rigid", "mean"), ("rigid", "previous"), slow("deformable", "previous")],
)
def test_resuming_gives_the_same_alignments(transform, reference):
    frames = images(jitter(5)) if transform == "rigid" else waves(5)[0]
    frames[2] = np.zeros((SIDE, SIDE))
    template, fits = aligned(frames, transform, reference)
    options = {"transform": transform, "reference": reference, "is_series": True, "first": 3}
    resumed = fit_frames(
        scans(frames), template, previous=fits[1].alignment, previous_index=1, **options
    )
    for fit, same in zip(fits[3:], resumed, strict=True):
        assert (
            fit.alignment.to_moving(POINTS) - same.alignment.to_moving(POINTS)
        ).abs().max() < 0.02
