"""Properties of every registered transform, and comparisons with independent implementations."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import interpolate, linalg, spatial

from stn import geometry
from tests.geometry.helpers import (
    SIZES,
    every_transform,
    pixel_centers,
    random_mapping,
    random_parameters,
    random_points,
)

close = torch.testing.assert_close


@every_transform
def test_zero_parameters_give_the_identity(name, ndim):
    mapping = random_mapping(name, ndim, strength=0.0)
    points = random_points(ndim, 3, 20)
    close(mapping.motion().to_input(points), points)


@every_transform
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("resizes", [False, True])
def test_grid_and_image_agree_with_mapped_points(name, ndim, align_corners, resizes):
    mapping, size = random_mapping(name, ndim), (5, 7, 6)[:ndim] if resizes else SIZES[ndim]
    grid = mapping.to_input(pixel_centers(size, align_corners))
    close(mapping.grid(size, align_corners), grid)
    image = torch.rand(3, 2, *SIZES[ndim], dtype=torch.float64)
    expected = F.grid_sample(image, grid, align_corners=align_corners)
    close(mapping.sample(image, size, align_corners=align_corners), expected)


@every_transform
def test_inverse_undoes_the_mapping(name, ndim):
    mapping, points = random_mapping(name, ndim), random_points(ndim, 3, 20)
    moved = mapping.to_input(points)
    assert (moved - points).abs().max() > 0.01
    close(mapping.to_output(moved), points)
    close(mapping.inverse().inverse().to_input(points), moved)


@every_transform
def test_inverse_is_precise_in_float32_and_in_inference_mode(name, ndim):
    transform = geometry.create(name, ndim)
    with torch.inference_mode():
        mapping = transform(random_parameters(transform, strength=1.5).float())
        points = random_points(ndim, 3, 20).float()
        close(mapping.to_output(mapping.to_input(points)), points, atol=1e-4, rtol=0)


@every_transform
@pytest.mark.parametrize("other", ["affine", "projective", "bspline"])
def test_composition(name, ndim, other):
    first, second = random_mapping(name, ndim), random_mapping(other, ndim, seed=5)
    points, size = random_points(ndim, 3, 8, limit=0.5), (4, 5, 3)[:ndim]
    for a, b in ((first, second), (second, first)):
        close((a @ b).to_input(points), a.to_input(b.to_input(points)))
        close((a @ b).grid(size), a.to_input(b.to_input(pixel_centers(size))))
    close((first @ second).to_output((first @ second).to_input(points)), points)


@every_transform
def test_points_follow_the_image(name, ndim):
    size = (48, 64) if ndim == 2 else (24, 28, 32)
    mapping = random_mapping(name, ndim, count=1)
    point = torch.tensor([[[0.35, -0.2, 0.1][:ndim]]], dtype=torch.float64)
    centers = pixel_centers(size)
    blob = (-(centers - point[0, 0]).square().sum(-1) / 0.01).exp()[:, None]
    brightest = centers.reshape(-1, ndim)[mapping.sample(blob).argmax()]
    predicted = mapping.to_output(point)[0, 0]
    assert (
        geometry.to_pixels(brightest, size) - geometry.to_pixels(predicted, size)
    ).abs().max() < 1


@every_transform
def test_gradients_of_points_grids_and_inverses(name, ndim):
    transform = geometry.create(name, ndim)
    parameters = random_parameters(transform, count=1).requires_grad_()
    points = random_points(ndim, 1, 3)

    def results(values):
        mapping = transform(values)
        return mapping.to_input(points), mapping.grid(3), mapping.to_output(points)

    direction = random_parameters(transform, count=1, seed=3)
    ahead, behind = (results(parameters.detach() + h * direction) for h in (1e-6, -1e-6))
    for result, high, low in zip(results(parameters), ahead, behind, strict=True):
        weights = torch.rand_like(result)
        (gradient,) = torch.autograd.grad(result, parameters, weights, retain_graph=True)
        numerical = ((high - low) * weights).sum() / 2e-6
        close((gradient * direction).sum(), numerical, atol=1e-6, rtol=1e-4)


@every_transform
def test_nan_parameters_propagate_and_empty_batches_work(name, ndim):
    transform = geometry.create(name, ndim)
    assert transform(random_parameters(transform) * math.nan).grid(3).isnan().all()
    empty = transform(random_parameters(transform, count=0))
    assert empty.grid(3).shape == (0, *[3] * ndim, ndim)
    assert random_mapping(name, ndim).to_output(torch.zeros(3, 0, ndim)).shape == (3, 0, ndim)


@pytest.mark.parametrize("name", ["rigid", "similarity"])
@pytest.mark.parametrize("ndim", [2, 3])
def test_rotations_keep_shapes_on_non_square_images(name, ndim):
    mapping, points = random_mapping(name, ndim, strength=15), random_points(ndim, 3, 6)
    before = geometry.to_pixels(points, SIZES[ndim])
    after = geometry.to_pixels(mapping.to_input(points), SIZES[ndim])
    for a, b in zip(after, before, strict=True):
        ratios = F.pdist(a) / F.pdist(b)
        close(ratios, torch.full_like(ratios, 1.0 if name == "rigid" else ratios[0]))


def test_rotation_vectors_match_scipy():
    parameters = random_parameters(geometry.Rigid(3), strength=30)
    expected = spatial.transform.Rotation.from_rotvec(parameters[:, 3:].numpy()).as_matrix()
    close(geometry.Rigid(3)(parameters).theta[:, :, :3], torch.from_numpy(expected))


@pytest.mark.parametrize(("ndim", "kernel"), [(2, "thin_plate_spline"), (3, "linear")])
@pytest.mark.parametrize("layout", ["grid", "edges"])
def test_thin_plate_spline_matches_scipy(ndim, kernel, layout):
    transform = geometry.ThinPlateSpline(ndim, layout=layout, control=5)
    parameters, points = (
        random_parameters(transform, count=1),
        random_points(ndim, 1, 30, limit=1.2),
    )
    centers = transform.control_points.double()
    oracle = interpolate.RBFInterpolator(
        centers.numpy(), (centers + parameters.view(-1, ndim)).numpy(), kernel=kernel, degree=1
    )
    close(transform(parameters).to_input(points)[0], torch.from_numpy(oracle(points[0].numpy())))


def test_text_layout_has_twenty_points_on_two_edges():
    points = geometry.ThinPlateSpline(layout="edges").control_points
    assert points[:, 1].tolist() == [-1.0] * 10 + [1.0] * 10
    close(points[:10, 0], torch.linspace(-1, 1, 10))


@pytest.mark.parametrize("control", [(4, 7), (5, 4, 6)])
def test_bspline_matches_scipy(control):
    ndim = len(control)
    transform = geometry.BSpline(ndim, control=control)
    parameters, points = random_parameters(transform, count=1), random_points(ndim, 1, 30, limit=1)
    knots = tuple(-1 + 2 * (np.arange(count + 4) - 3) / (count - 3) for count in control)
    oracle = interpolate.NdBSpline(knots, parameters[0].movedim(0, -1).numpy(), 3)
    shifts = torch.from_numpy(oracle(points[0].flip(-1).numpy()))
    close(transform(parameters).to_input(points)[0], points[0] + shifts)


@pytest.mark.parametrize("size", [(40, 56), (16, 20, 24)])
def test_flow_of_a_linear_field_is_the_matrix_exponential(size):
    ndim = len(size)
    velocity_matrix = torch.tensor([[0.1, -0.4, 0.1], [0.3, -0.1, 0.0], [0.0, 0.2, 0.1]]).double()
    velocity_matrix = velocity_matrix[:ndim, :ndim]
    velocity = (pixel_centers(size) @ velocity_matrix.T).movedim(-1, 1)
    points = random_points(ndim, 1, 30, limit=0.3)
    moved = geometry.Diffeomorphic(ndim, steps=10)(velocity).to_input(points)
    close(
        moved, points @ torch.from_numpy(linalg.expm(velocity_matrix.numpy())).T, atol=1e-4, rtol=0
    )


def test_a_flow_does_not_fold_where_the_same_displacement_does():
    field = random_parameters(geometry.Diffeomorphic(), strength=5)
    assert geometry.Deformation(geometry.Displacement()(field)).folded().max() > 0
    assert geometry.Deformation(geometry.Diffeomorphic()(field)).folded().max() == 0


def test_polar_converts_rotation_to_a_shift_of_rows():
    image = torch.rand(1, 1, 20, 20)
    mapping = geometry.Polar()(torch.zeros(1, 1, 5, 5))
    rotated = mapping.sample(image.rot90(1, (2, 3)), (16, 8))
    close(rotated, mapping.sample(image, (16, 8)).roll(-4, 2), atol=1e-4, rtol=0)


def test_polar_is_centered_on_the_peak_and_round_in_pixels():
    heat = torch.zeros(1, 1, 20, 40)
    heat[0, 0, 5, 30] = 50
    mapping = geometry.Polar(max_radius=0.5)(heat, aspect=(40, 20))
    rim = torch.stack([torch.ones(9), torch.linspace(-1, 1, 9)], dim=1)
    pixels = geometry.to_pixels(mapping.to_input(rim[None])[0], (20, 40))
    close((pixels - torch.tensor([30.0, 5.0])).norm(dim=1), torch.full((9,), 10.0))


def test_constants_first_made_in_inference_mode_can_be_trained_through():
    transform = geometry.ThinPlateSpline()
    parameters = torch.zeros(1, 32, requires_grad=True)
    with torch.inference_mode():
        transform(parameters).grid(7)
    transform(parameters).grid(7).sum().backward()
    close(parameters.grad.sum(), torch.tensor(2.0 * 49))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: geometry.create("afine"), "Did you mean 'affine'"),
        (lambda: geometry.create("tps", contrl=3), "Did you mean 'control'"),
        (lambda: geometry.create("affine", 4), "ndim must be 1 .*, 2 .* or 3"),
        (lambda: geometry.create("polar", 3), "needs ndim=2"),
        (lambda: geometry.create("polar", min_radius=2), "below max_radius"),
        (lambda: geometry.create("tps", control=1), "control must be an integer of at least 2"),
        (lambda: geometry.create("tps", layout="edges", control=(2, 3)), "one integer"),
        (lambda: geometry.create("bspline", control=(4, 4, 4)), r"or 2 of them, got \(4, 4, 4\)"),
        (lambda: geometry.Affine()(torch.zeros(2, 5)), r"shape \(N, 6\), got \(2, 5\)"),
        (lambda: geometry.Displacement()(torch.zeros(2, 8)), r"shape \(N, 2, H, W\)"),
        (lambda: geometry.Rigid()(torch.zeros(2, 3), (1, 0)), "aspect must be 2 positive"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
