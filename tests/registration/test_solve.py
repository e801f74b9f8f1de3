"""The optimizer, on scenes that are drawn from a formula, so that every true position is known."""

import numpy as np
import pytest
import torch

from stn import InputError
from stn.registration._solve import InputImage, solve
from stn.registration._solve.deform import remove_folds


def scene(points, seed=0):
    """Sharp-edged patches on a fading ball of radius 40."""
    random, ndim = np.random.default_rng(seed), points.shape[-1]
    waves = random.normal(0, 0.13, (ndim, 12))
    pattern = np.sin(points @ waves + random.uniform(0, 6, 12)).sum(-1)
    radius = np.linalg.norm(points * [1, 1.2, 1.1][:ndim], axis=-1)
    return (0.6 + 0.35 * np.tanh(pattern)) / (1 + np.exp((radius - 40) / 1.5))


def other_contrast(values):
    return 900 * np.abs(np.sin(4 * values)) - 300


def motion(ndim, degrees, scale=1.0, shift=0.0):
    generator = torch.zeros(ndim + 1, ndim + 1, dtype=torch.float64)
    generator[0, 1], generator[0, ndim - 1] = (0.6, 0.8) if ndim == 3 else (1, 1)
    matrix = torch.matrix_exp(np.radians(degrees) * (generator - generator.T)).numpy()
    matrix[:-1] *= scale
    matrix[:-1, -1] = shift
    return matrix


def apply(matrix, points):
    return points @ matrix[:-1, :-1].T + matrix[:-1, -1]


def grid(size, spacing, placement=None):
    """Return an affine, centered and then moved by `placement`, and its voxels' world points."""
    affine = np.diag([*np.broadcast_to(spacing, len(size)), 1.0])
    affine[:-1, -1] = -np.diag(affine)[:-1] * (np.array(size) - 1) / 2
    affine = affine if placement is None else placement @ affine
    return affine, apply(affine, np.moveaxis(np.indices(size), 0, -1))


def image(values, affine, mask=None):
    mask = None if mask is None else torch.tensor(mask)
    return InputImage(torch.tensor(values).float(), torch.tensor(affine), mask)


def mapped_points(solution, points):
    field = 0 if solution.field is None else solution.field.numpy()
    return apply(solution.matrix.numpy(), points + field)


def mean_error(found, true, points):
    return np.linalg.norm(found - true, axis=-1)[np.linalg.norm(points, axis=-1) < 30].mean()


def deform(points):
    return points + 3 * np.sin(np.roll(points, 1, -1) / 14)


def deformed_pair(ndim, contrast=lambda values: values):
    """The fixed grid is oblique, mirrored and unevenly spaced."""
    size, spacing = ((90, 70), (1.1, -1.4)) if ndim == 2 else ((44, 40, 22), (2, -2, 4))
    affine, points = grid(size, spacing, motion(ndim, 20))
    other, others = grid((96 // (ndim - 1),) * ndim, ndim - 1)
    return image(scene(deform(points)), affine), image(contrast(scene(others)), other), points


def min_determinant(solution, affine):
    ndim = len(affine) - 1
    voxels = solution.field.numpy() @ np.linalg.inv(affine[:-1, :-1].numpy()).T
    return np.linalg.det(np.stack(np.gradient(voxels, axis=range(ndim)), -1) + np.eye(ndim)).min()


@pytest.mark.parametrize(
    ("ndim", "transform", "degrees", "scale", "metric"),
    [
        (2, "rigid", 150, 1, "auto"),
        (2, "similarity", -60, 1.5, "mi"),
        (2, "affine", 35, 0.8, "lncc"),
        (2, "rigid", 20, 1, "mse"),
        (3, "rigid", 60, 1, "auto"),
        (3, "affine", -45, 1.1, "auto"),
    ],
)
def test_finds_a_distant_matrix(ndim, transform, degrees, scale, metric):
    true = motion(ndim, degrees, scale, [300, -20, 5][:ndim])
    affine, points = grid((96, 80) if ndim == 2 else (44, 40, 40), 1 if ndim == 2 else 2.1)
    size, spacing = ((90, 100), (-1.1, 1)) if ndim == 2 else ((48, 24, 48), (-2, 4, 2))
    other, others = grid(size, spacing, motion(ndim, 10, scale, true[:-1, -1] + 4))
    values = scene(apply(np.linalg.inv(true), others))
    moving = image(values if metric == "mse" else other_contrast(values), other)
    solution = solve(image(scene(points), affine), moving, transform=transform, metric=metric)
    assert mean_error(mapped_points(solution, points), apply(true, points), points) < (
        0.15 if ndim == 2 else 0.5
    )
    assert solution.field is None and solution.failure is None and solution.after > solution.before
    if transform != "affine":
        stretches = torch.linalg.svdvals(solution.matrix[:-1, :-1]).tolist()
        assert stretches[0] == pytest.approx(1 if transform == "rigid" else stretches[-1], abs=1e-9)


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize(
    ("contrast", "metric"), [(lambda v: 50 + 700 * v, "lncc+mse"), (other_contrast, "lncc+mi")]
)
def test_recovers_a_deformation_with_the_metric_that_suits(ndim, contrast, metric):
    fixed, moving, points = deformed_pair(ndim, contrast)
    fractions = []
    solution = solve(fixed, moving, progress=lambda stage, done: fractions.append(done))
    assert solution.metric == metric and solution.failure is None
    # Before registration, the error is over 3.
    assert mean_error(mapped_points(solution, points), deform(points), points) < 0.7 * (ndim - 1)
    assert min_determinant(solution, fixed.affine) > 0
    assert fractions == sorted(fractions) and fractions[-1] == 1 and len(fractions) > 3


def test_uneven_illumination_is_not_mistaken_for_motion():
    fixed, moving, points = deformed_pair(2, lambda values: values * np.linspace(0.4, 1.6, 96))
    solution = solve(fixed, moving)
    assert mean_error(mapped_points(solution, points), deform(points), points) < 1


def test_finds_a_small_crop_in_either_role():
    (affine, points), (other, others) = grid((96, 96), 1), grid((36, 36), 1)
    whole, crop = image(scene(points), affine), image(scene(others + np.array([14, -9])), other)
    for pair, sign in (((crop, whole), 1), ((whole, crop), -1)):
        solution = solve(*pair, transform="rigid")
        assert solution.matrix[:2, 2].tolist() == pytest.approx([14 * sign, -9 * sign], abs=0.2)
        assert solution.overlap > 0.95


@pytest.mark.parametrize("masked", [0, 1])
def test_a_mask_hides_what_would_mislead(masked):
    affine, points = grid((96, 96), 1)
    left = points[..., 0] < -8
    # The larger part of the scene moves one way, and the part inside the mask another.
    split = scene(points + np.where(left[..., None], [0, 4], [0, -5]))
    pair = [image(scene(points), affine)] * 2
    pair[masked] = image(split, affine, left)
    solution = solve(*pair, transform="rigid")
    assert solution.matrix[:2, 2].tolist() == pytest.approx([0, 4 - 8 * masked], abs=0.2)


def test_a_start_is_only_scored_or_also_refined():
    fixed, moving, points = deformed_pair(2)
    rough = torch.tensor(0.6 * (deform(points) - points)).float()
    scored, refined = (
        solve(fixed, moving, start_field=rough, refine=flag) for flag in (False, True)
    )
    torch.testing.assert_close(scored.field, rough)
    assert refined.after > scored.after > scored.before
    assert mean_error(mapped_points(refined, points), deform(points), points) < 0.7
    upside_down = torch.tensor(motion(2, 180))
    assert solve(fixed, moving, transform="rigid", start=upside_down).matrix[0, 0] < 0


def test_more_smoothness_gives_a_smoother_field_and_none_folds():
    fixed, moving, _ = deformed_pair(
        2, lambda v: v + np.random.default_rng(0).normal(0, 0.1, v.shape)
    )
    least = [min_determinant(solve(fixed, moving, smoothness=s), fixed.affine) for s in (0.1, 1, 4)]
    assert 0 < least[0] < least[1] < least[2]


def test_unfolding_changes_only_what_is_near_a_fold():
    field = torch.full((1, 2, 60, 60), 1.5)
    field[0, 0, 8:12, 8:12] = 7
    repaired = remove_folds(field.clone())
    assert (repaired[0, 0].diff(dim=1) > -1).all()
    assert torch.equal(repaired[..., 40:, 40:], field[..., 40:, 40:])


@pytest.mark.parametrize("transform", ["affine", "deformable"])
def test_unrelated_images_are_reported_as_a_failure(transform):
    affine, points = grid((128, 128), 1)
    noise = np.random.default_rng(0).random((128, 128))
    assert solve(image(scene(points), affine), image(noise, affine), transform=transform).failure


@pytest.mark.parametrize("size", [(2, 2), (3, 50), (2, 9, 8)])
def test_tiny_images_stay_where_they_are(size):
    same = image(np.random.default_rng(0).random(size), np.eye(len(size) + 1))
    solution = solve(same, same)
    assert solution.field.isfinite().all() and solution.matrix.det() > 0
    assert np.abs(mapped_points(solution, points := grid(size, 1)[1]) - points).mean() < 0.5


def test_bad_input_is_named():
    good, _, _ = deformed_pair(2)
    flat = InputImage(torch.ones(8, 8), good.affine)
    for images, options, message in [
        ((good, flat), {}, "moving image has one value"),
        ((InputImage(good.values, good.affine, good.values > 9), good), {}, "mask is empty"),
        ((InputImage(good.values, 0 * good.affine), good), {}, "affine must have an inverse"),
        ((good, InputImage(good.values[:1], good.affine)), {}, "at least 2 voxels"),
        ((good, good), {"metric": "ncc"}, "metric must be one of"),
        ((good, good), {"transform": "syn"}, "transform must be one of"),
        ((good, good), {"smoothness": float("nan")}, "smoothness must"),
        ((good, good), {"start": torch.eye(4)}, "start must be a finite 3x3"),
    ]:
        with pytest.raises(InputError, match=message):
            solve(*images, **options)
