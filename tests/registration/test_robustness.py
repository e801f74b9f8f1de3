"""`register` on pairs that mislead: far apart, padded, noisy, or with nothing to deform."""

import functools

import numpy as np
import pytest
import torch
from scipy import ndimage

from stn import InputError
from stn.registration import RegistrationWarning, Scan, Schedule, register
from tests.registration import scenes

pytestmark = pytest.mark.filterwarnings("error::stn.registration.RegistrationWarning")


@functools.cache
def texture(seed=0, ndim=2):
    """A random scene with detail at several scales, and values from about 0.2 to 0.8."""
    random, size = np.random.default_rng(seed), (400, 400) if ndim == 2 else (72, 72, 72)
    layers = [ndimage.gaussian_filter(random.normal(size=size), sigma) for sigma in (1.5, 3, 7)]
    return 0.5 + 0.06 * sum(layer / layer.std() for layer in layers)


def pixels(*size):
    """Return the positions of the pixels, with x first."""
    return np.moveaxis(np.indices(size, dtype=float), 0, -1)[..., ::-1].copy()


def view(points, seed=0):
    scene = texture(seed, points.shape[-1])
    return ndimage.map_coordinates(scene, np.moveaxis(points, -1, 0), order=1, mode="mirror")


def through(matrix, points):
    mapped = points @ np.transpose(matrix)[:-1] + np.transpose(matrix)[-1]
    return mapped[..., :-1] / mapped[..., -1:]


def pose(degrees=0, scales=(1, 1), center=(200, 200), perspective=(0, 0)):
    """Return a matrix that takes the center of a 128x128 image to `center`."""
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    outer = np.array([[cosine, -sine, center[0]], [sine, cosine, center[1]], [0, 0, 1]])
    inner = np.array([[scales[0], 0, 0], [0, scales[1], 0], [*perspective, 1]])
    return outer @ inner @ np.array([[1, 0, -64], [0, 1, -64], [0, 0, 1]])


def error(alignment, points, targets):
    return np.linalg.norm(alignment.to_moving(points).numpy() - targets, axis=-1).mean()


def wave(points, height=3):
    return points + height * np.sin(np.roll(points, 1, -1) / 13)


def radius(points, center):
    return np.linalg.norm(points - center, axis=-1)


POINTS = pixels(128, 128)


@pytest.mark.parametrize(
    ("transform", "matrix"),
    [
        ("translation", pose(center=(291.3, 190.6))),
        ("rigid", pose(4, center=(110, 215))),
        ("rigid", pose(133, center=(220, 185))),
        ("similarity", pose(-70, (0.45, 0.45), (215, 190))),
        ("affine", pose(15, (1.2, 0.65))),
        ("projective", pose(-25, (0.9, 0.8), perspective=(2e-3, -1e-3))),
        ("deformable", pose(100, (0.8, 0.8), perspective=(-1e-3, 2e-3))),
    ],
)
def test_the_search_needs_no_start(transform, matrix):
    fixed, moving = view(through(matrix, POINTS)), view(through(pose(), POINTS))
    alignment = register(fixed, 1 - moving if transform == "rigid" else moving, transform)
    targets = through(np.linalg.inv(pose()) @ matrix, POINTS)
    shared = (abs(targets - 64) < 60).all(-1)
    assert error(alignment, POINTS[shared], targets[shared]) < 0.1
    assert error(alignment.inverse(), targets[shared], POINTS[shared]) < 0.2
    assert alignment.matrix[2, :2].any() == (transform == "projective")
    assert torch.equal(alignment.matrix[:2, :2], torch.eye(2).double()) == (
        transform == "translation"
    )
    assert abs(alignment.apply(moving).values.numpy() - fixed)[shared].mean() < 0.01


@pytest.mark.parametrize("size", [(96, 96), (36, 40, 44)])
def test_a_scan_against_itself_gives_the_identity(size):
    points = pixels(*size)
    alignment = register(view(points), view(points))
    assert (alignment.to_moving(points) - torch.tensor(points)).abs().max() < 0.02
    assert (alignment.jacobian().values - 1).abs().max() < 1e-3


def test_noise_is_not_mistaken_for_deformation():
    noise = np.random.default_rng(0).normal(0, 0.04, (2, 128, 128))
    alignment = register(view(POINTS + 2.5) + noise[0], view(POINTS) + noise[1])
    assert error(alignment, POINTS, POINTS + 2.5) < 0.1
    assert alignment.jacobian().values.std() < 0.005


def test_a_small_region_that_moves_alone_is_followed():
    targets = POINTS + 4 * np.exp(-((radius(POINTS, 64) / 18) ** 2))[..., None]
    noise = np.random.default_rng(0).normal(0, 0.015, (2, 128, 128))
    alignment = register(view(targets) + noise[0], view(POINTS) + noise[1])
    region = radius(POINTS, 64) < 15
    assert error(alignment, POINTS[region], targets[region]) < 0.7


@pytest.mark.parametrize("order", [1, -1])
def test_a_stripped_organ_does_not_grow_into_the_whole_scan(order):
    distance = radius(POINTS, 64)
    organ = view(POINTS) * (distance < 44)
    whole = organ + 0.9 * (abs(distance - 53) < 4)
    alignment = register(*[organ, whole][::order])
    assert abs(alignment.jacobian().values.numpy()[distance < 44].mean() - 1) < 0.02


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
@pytest.mark.parametrize(("padding", "shift"), [(-3024, 12.5), (-2048, 1.5)])
def test_the_padding_of_a_ct_does_not_steer_the_fit(transform, padding, shift):
    random = np.random.default_rng(0)

    def scan(points):
        body = np.clip(38 - radius(points, 64), 0, 1)
        values = body * (900 + 300 * view(points)) - 1000 + random.normal(0, 8, body.shape)
        return np.where(radius(POINTS, 64) < 62, values, padding)

    alignment = register(scan(POINTS), scan(POINTS - [shift, 0]), transform)
    body = POINTS[radius(POINTS, 64) < 38]
    assert error(alignment, body, np.add(body, [shift, 0])) < 0.3


def test_an_aperture_does_not_steer_the_fit():
    aperture, shift = radius(POINTS, 64) < 60, np.array([14, -31])
    fixed, moving = ((0.7 + 0.3 * view(POINTS + x)) * aperture for x in (100 + shift, 100))
    shared = POINTS[aperture & (radius(POINTS + shift, 64) < 60)]
    assert error(register(fixed, moving), shared, shared + shift) < 0.2


def cells(points):
    centers = np.random.default_rng(1).uniform(25, 103, (12, 2))
    return np.exp(-((radius(points[..., None, :], centers) / 4) ** 2)).sum(-1)


@pytest.mark.parametrize("shift", [(0.6, -0.4), (9.3, 5.1)])
def test_hot_pixels_do_not_steer_the_fit(shift):
    random = np.random.default_rng(0)
    frames = 100 + 40 * np.stack([cells(POINTS), cells(POINTS - shift)])
    frames += random.normal(0, 1, frames.shape)
    frames[:, *random.integers(0, 128, (2, 5))] = 60000
    lit = POINTS[cells(POINTS) > 0.5]
    assert error(register(*frames, "rigid"), lit, lit + shift) < 0.05


def test_frames_with_few_photons_are_aligned():
    random, lit = np.random.default_rng(0), POINTS[cells(POINTS) > 0.5]
    fixed, moving = (random.poisson(0.1 + 5 * cells(POINTS - x)) for x in (0, 3.4))
    assert error(register(fixed, moving, "rigid"), lit, lit + 3.4) < 0.4


def test_silhouettes_are_aligned_by_their_outlines():
    fixed, moving = ((cells(POINTS - x) > 0.05).astype("f4") for x in (0, 6))
    lit = POINTS[fixed > 0]
    assert error(register(fixed, moving), lit, lit + 6) < 0.2


@pytest.mark.parametrize(("transform", "count"), [("translation", 1), ("rigid", 2), ("affine", 4)])
def test_landmarks_choose_between_equal_matches_and_images_refine_them(transform, count):
    repeating = view(POINTS % 32)
    marks = np.array([[10.0, 20], [80, 30], [60, 90], [20, 70]])[:count]
    clicks = marks + 32 + np.random.default_rng(0).uniform(-0.8, 0.8, marks.shape)
    alignment = register(repeating, repeating, transform, fixed_points=marks, moving_points=clicks)
    assert error(alignment, marks, marks + 32) < 0.1


def test_landmarks_steer_a_deformation_where_the_images_are_blank():
    image = np.where(radius(POINTS, 64) < 45, 0.5, view(POINTS))
    marks = np.array([[64.0, 64], [8, 8], [120, 8], [8, 120], [120, 120]])
    clicks = marks.copy()
    clicks[0] += 7
    alignment = register(image, image, fixed_points=marks, moving_points=clicks)
    assert error(alignment, marks[:1], clicks[:1]) < 2
    assert error(alignment, marks[1:], clicks[1:]) < 0.5
    assert alignment.jacobian().values.min() > 0


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
def test_uncertainty_is_highest_where_the_result_is_wrong(transform):
    region = radius(POINTS, (90, 40)) < 22
    other = view(POINTS + 1.5) if transform == "rigid" else view(POINTS, seed=1)
    fixed = view(POINTS if transform == "rigid" else wave(POINTS))
    uncertainty = register(fixed, np.where(region, other, view(POINTS)), transform).uncertainty()
    values = uncertainty.values.numpy()
    assert uncertainty.size == (128, 128)
    assert np.nanmean(values[region]) > max(3 * np.nanmedian(values[~region]), 0.5)


def test_unrelated_round_objects_are_flagged():
    fixed, moving = (view(POINTS, seed) * (radius(POINTS, 64) < 50) for seed in (0, 1))
    with pytest.warns(RegistrationWarning, match="no better than those of unrelated images"):
        register(fixed, moving)


@pytest.mark.parametrize(
    "size", [(200, 210), pytest.param((60, 64, 68), marks=pytest.mark.slow)], ids=["2d", "3d"]
)
def test_results_repeat_for_any_number_of_threads(size):
    points, results, threads = pixels(*size), [], torch.get_num_threads()
    fixed, moving = view(wave(points)), view(points)
    try:
        for count in (1, 1, 3):
            torch.set_num_threads(count)
            results.append(register(fixed, moving).to_moving(points))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results[0], results[1])
    assert (results[0] - results[2]).norm(dim=-1).max() < 0.01


def test_a_schedule_sets_the_work():
    pair, targets = (view(wave(POINTS)), view(POINTS)), wave(POINTS)
    schedules = Schedule(), Schedule(finest_level=2), Schedule(deformable_steps=(0, 0, 0))
    errors = [error(register(*pair, schedule=x), POINTS, targets) for x in schedules]
    assert errors[0] < errors[1] < errors[2]


def test_bad_options_are_named():
    flat, volume, marks = view(POINTS), Scan(torch.rand(8, 9, 10)), [[5.0, 5.0], [9.0, 20.0]]
    for image, options, message in [
        (volume, {"transform": "projective"}, "projective is for 2D"),
        (flat, {"fixed_points": marks}, "must be given together"),
        (flat, {"fixed_points": marks, "moving_points": marks[:1]}, "2 points.* 1"),
        (flat, {"fixed_points": [[1, 2, 3]], "moving_points": marks}, r"shape \(P, 2\)"),
        (flat, {"fixed_points": marks, "moving_points": [[1, 2], [3, np.nan]]}, "finite"),
        (flat, {"fixed_points": marks, "moving_points": [[1, 2], [3, 900]]}, "2 .*outside"),
        (flat, {"schedule": (3, 2, 1)}, "must be a Schedule"),
    ]:
        with pytest.raises(InputError, match=message):
            register(image, image, **options)
    with pytest.raises(InputError, match="linear_steps must be three whole numbers"):
        Schedule(linear_steps=(5, -1, 2))


def test_a_difference_in_sharpness_is_not_mistaken_for_deformation():
    sharp = (view(POINTS) > 0.5) + 2 * view(POINTS, seed=1)
    alignment = register(sharp, ndimage.gaussian_filter(sharp, 2))
    assert error(alignment, POINTS, POINTS) < 0.2


def noise(seed, sigma, size=(128, 128)):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=size), sigma)
    return values / values.std()


def test_unrelated_images_with_a_dominant_direction_are_flagged():
    fixed, moving = (noise(seed, (1, 25)) for seed in (0, 9))
    with pytest.warns(RegistrationWarning, match="no better than those of unrelated images"):
        register(fixed, moving, "affine")


def test_a_very_smooth_deformed_image_is_not_flagged():
    scene, targets = noise(5, 14, (300, 300)), POINTS + 6 * np.sin(np.roll(POINTS, 1, -1) / 18)
    pair = (ndimage.map_coordinates(scene, np.moveaxis(x + 80, -1, 0)) for x in (targets, POINTS))
    assert error(register(*pair), POINTS, targets) < 2.5


def test_a_strong_perspective_is_followed_across_the_whole_image():
    scene, points = noise(12, 1.5, (400, 400)), pixels(200, 200)
    targets = through([[0.62, 0, 0], [0, 1, 0], [2.1e-3, 0, 1]], points - 100) + 100
    fixed, moving = (
        ndimage.map_coordinates(scene, np.moveaxis(x + 100, -1, 0), order=1)
        for x in (targets, points)
    )
    shared = (abs(targets - 100) < 98).all(-1)
    assert error(register(fixed, moving, "projective"), points[shared], targets[shared]) < 0.1


def test_images_that_share_little_detail_get_a_stiff_deformation():
    points = pixels(256, 256)
    targets = wave(points / 3, height=1) * 3
    fixed, moving = (
        view(x) + 0.13 * noise(seed, 1.2, (256, 256)) for seed, x in ((5, targets), (6, points))
    )
    alignment = register(fixed, moving)
    assert error(alignment, points, targets) < 1.5  # The motion is about 3 pixels.
    assert alignment.jacobian().values.std() < 0.15


def test_the_still_part_of_a_scene_stays_still():
    targets = POINTS + 3 * np.exp(-((radius(POINTS, 30) / 14) ** 2))[..., None]
    grain = np.random.default_rng(0).normal(0, 0.02, (2, 128, 128))
    alignment = register(view(targets) + grain[0], view(POINTS) + grain[1])
    moved, still = radius(POINTS, 30) < 12, radius(POINTS, 30) > 60
    assert error(alignment, POINTS[moved], targets[moved]) < 0.7
    assert error(alignment, POINTS[still], POINTS[still]) < 0.15


def test_a_common_background_does_not_hide_a_difference_in_contrast():
    def scan(points, other):
        inside = np.clip(40 - radius(points, 64), 0, 1)
        return inside * (0.5 + view(points) + other * (view(points, seed=1) - 0.5))

    alignment = register(scan(POINTS + 2.5, 0), scan(POINTS, 0.55), "rigid")
    assert alignment.report.metric == "lncc+mi"
    assert error(alignment, POINTS, POINTS + 2.5) < 0.2


@pytest.mark.parametrize("shift", [(3, -2), (2.5, 0.5), (-5, 3)])
@pytest.mark.parametrize("contrast", [1, -1])
def test_a_shift_of_smooth_blobs_is_not_mistaken_for_a_zoom(shift, contrast):
    points = pixels(56, 64) - [31.5, 27.5]
    alignment = register(scenes.anatomy(points), contrast * scenes.anatomy(points - shift))
    probes = np.array([[24.0, 22], [40, 24], [30, 36]])
    assert np.abs(alignment.to_moving(probes).numpy() - probes - shift).max() < 0.15
