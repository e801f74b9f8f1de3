"""Localizers that output a transform's parameters themselves."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stn import geometry
from stn.nn import ConvLocalizer, HeatmapLocalizer, SpatialTransformer, penalty, record
from tests.nn.helpers import assert_compiles, randomize_heads

close = torch.testing.assert_close


@pytest.fixture
def images():
    return torch.rand(3, 1, 6, 8, generator=torch.manual_seed(0))


def locate(output, transform, **options):
    layer = SpatialTransformer(nn.Identity(), transform, head=False, **options)
    assert not layer.state_dict()
    return layer.locate(torch.zeros(len(output), 1, *[4] * layer.ndim), output)


def published(identity_bias=True):
    localizer = nn.Sequential(nn.Flatten(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 6))
    if identity_bias:
        localizer[-1].bias.data = torch.tensor([0.9, 0.1, 0, -0.1, 1.1, 0.2])
    return localizer


def test_values_and_gradients_match_torch(images):
    localizer = published()
    grid = F.affine_grid(localizer(images).view(-1, 2, 3), images.shape, align_corners=False)
    expected = F.grid_sample(images, grid, align_corners=False)
    layer = SpatialTransformer(localizer, head=False)
    results = [
        (output, torch.autograd.grad(output.square().mean(), list(localizer.parameters())))
        for output in (layer(images), expected)
    ]
    close(*results)
    assert_compiles(layer, images, backend="eager")


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_an_affine_output_is_the_matrix(ndim):
    theta = torch.randn(2, ndim, ndim + 1)
    for output in (theta, theta.flatten(1), theta.view(2, -1, *[1] * ndim)):
        close(locate(output, "affine", ndim=ndim).theta, theta)


def test_a_projective_output_is_the_matrix_at_any_scale():
    matrix = torch.tensor([[[1.0, 0.2, 0.1], [0.3, 0.8, 0], [0.1, -0.2, 1]]])
    for output in (matrix, -3 * matrix, 2 * matrix.flatten(1), matrix.flatten(1)[:, :8]):
        close(locate(output, "projective").theta, matrix)


def test_a_spline_output_is_the_control_points_positions():
    spline = geometry.ThinPlateSpline(control=3, layout="edges")
    positions = spline.control_points + 0.1 * torch.randn(2, 6, 2)
    for output in (positions, positions.flatten(1)):
        close(locate(output, spline).to_input(spline.control_points[None]), positions)


def test_other_outputs_are_the_parameters():
    shifts, field = torch.randn(2, 2), torch.randn(2, 2, 5, 5)
    close(locate(shifts, "translation").theta[:, :, 2], shifts)
    close(locate(field, "displacement").displacement, field)
    spline = geometry.BSpline(control=5)
    close(locate(field.flatten(1), spline).grid(4), spline(field).grid(4))


def test_glimpses_and_bounds():
    thetas = torch.randn(3, 2, 2, 3)
    for output in (thetas, thetas.flatten(2), thetas.flatten(1)):
        close(torch.stack([m.theta for m in locate(output, "affine", glimpses=2)], 1), thetas)
    close(locate(torch.full((1, 6), 1e3), "affine", bounds=0.5).theta[0], torch.eye(2, 3) + 0.5)


def test_penalties_measure_the_distance_from_the_identity(images):
    layer = SpatialTransformer(nn.Identity(), head=False, penalties={"identity": 1.0})
    with record(layer) as steps:
        layer(images, torch.tensor([[1, 0, 0.5, 0, 1, 0]]))
    assert penalty(steps).item() == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("localizer", "transform"),
    [
        (published(identity_bias=False), "affine"),
        (nn.ModuleDict({"fc": published(), "relu": nn.ReLU()}), "affine"),
        (nn.Sequential(nn.Linear(4, 9), nn.Unflatten(1, (3, 3))), "projective"),
        (nn.Sequential(nn.Linear(4, 32), nn.Tanh()), "tps"),
        (nn.Conv2d(1, 2, 3), "displacement"),
    ],
)
def test_a_localizer_that_ends_in_parameters_warns(localizer, transform):
    with pytest.warns(UserWarning, match="Pass head=False"):
        SpatialTransformer(localizer, transform)


def test_features_do_not_warn(images):
    with warnings.catch_warnings(action="error"):
        SpatialTransformer(published()[:-1], "tps")
        SpatialTransformer(ConvLocalizer(1, features=6))
        close(SpatialTransformer(published(), head=True)(images), images)


@pytest.mark.filterwarnings("ignore:The localizer ends in")
def test_discarding_predicted_matrices_is_an_error_at_every_call(images):
    layer = SpatialTransformer(published(identity_bias=False))
    layer.localizer.load_state_dict(published().state_dict())
    for call in (layer, layer.locate):
        with pytest.raises(ValueError, match=r"already predicts the Affine.*head=False"):
            call(images)


@pytest.mark.filterwarnings("ignore:The localizer ends in")
def test_six_features_and_trained_heads_still_work(images):
    close(SpatialTransformer(published(identity_bias=False))(images), images)
    trained = randomize_heads(SpatialTransformer(published(), head=True, features=6))
    loaded = SpatialTransformer(published())
    loaded.load_state_dict(trained.state_dict())
    close(loaded(images), trained(images))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: locate(torch.zeros(1, 3, 2), "affine"), r"\(N, 2, 3\) or \(N, 6\), got \(1, 3, 2"),
        (lambda: locate(torch.zeros(1, 2, 16), "tps"), r"\(N, 16, 2\) or \(N, 32\)"),
        (lambda: locate(torch.zeros(1, 2), "displacement"), r"shape \(N, 2, H, W\)"),
        (lambda: locate(torch.zeros(1, 6), "affine", features=6), "leave it out"),
        (lambda: SpatialTransformer(HeatmapLocalizer(1), head=False), "returns features"),
        (lambda: SpatialTransformer(nn.Flatten(2))(torch.zeros(1, 2, 1, 3)), "pass head=False"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
