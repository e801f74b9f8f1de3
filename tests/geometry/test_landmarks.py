"""Thin-plate splines on the user's own points, compared with SciPy's radial basis functions."""

import pytest
import torch
from scipy.interpolate import RBFInterpolator

from stn import geometry
from stn.geometry import ThinPlateSpline
from tests.geometry.helpers import pixel_centers, random_points

close = torch.testing.assert_close
KERNELS = {1: "cubic", 2: "thin_plate_spline", 3: "linear"}
TRIANGLE = [[0, 0], [1, 0], [0, 1]]


def scipy_spline(centers, targets, points, smoothing=0.0):
    kernel = KERNELS[centers.shape[1]]
    spline = RBFInterpolator(centers, targets, kernel=kernel, degree=1, smoothing=smoothing)
    return torch.from_numpy(spline(points.flatten(0, -2))).view(points.shape)


def noisy(points):
    return points + 0.05 * torch.randn(points.shape, generator=torch.manual_seed(0))


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_own_control_points(ndim):
    # The second set would reveal cached constants that are keyed by the number of points.
    for control in random_points(ndim, 2, 7):
        targets, pixels = noisy(control), pixel_centers((4, 5, 6))[0, ..., :ndim]
        pixels = pixels[(0,) * (3 - ndim)]
        mapping = ThinPlateSpline(control=control)((targets - control).view(1, -1))
        expected = scipy_spline(control, targets, pixels)[None]
        close(mapping.grid(pixels.shape[:-1]), expected)
        close(mapping.to_input(pixels[None]), expected)


def test_control_points_can_be_lists_or_arrays_and_are_copied():
    points = random_points(2, 5).float()
    expected = points.clone()
    forms = points, points.tolist(), list(points), points.flip(1).numpy()[:, ::-1]
    splines = [geometry.create("tps", control=form) for form in forms]
    points += 1
    for spline in splines:
        close(spline.control_points, expected)


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_fit_matches_scipy_for_each_sample(ndim, smoothing):
    centers, points = random_points(ndim, 2, 9), random_points(ndim, 20, limit=1)
    targets, scale = noisy(centers), torch.tensor([1, 0.5, 0.25][:ndim])
    mapping = ThinPlateSpline.fit(centers, targets, smoothing=smoothing, aspect=(80, 40, 20)[:ndim])
    for sample, found in enumerate(mapping.to_input(points[None])):
        expected = scipy_spline(centers[sample] * scale, targets[sample], points * scale, smoothing)
        close(found, expected)


@pytest.mark.parametrize(("ndim", "count"), [(1, 30), (2, 300)])
def test_close_points_are_matched_in_float32(ndim, count):
    centers = random_points(ndim, count).float()
    targets = noisy(centers)
    own = ThinPlateSpline(control=centers)((targets - centers).view(1, -1))
    for mapping in (own, ThinPlateSpline.fit(centers, targets)):
        close(mapping.to_input(centers[None])[0], targets, atol=2e-5, rtol=0)


def test_fit_broadcasts_and_is_differentiable():
    centers, points = random_points(2, 5).requires_grad_(), random_points(2, 1, 8, limit=1)
    targets = noisy(centers.detach().expand(2, 5, 2)).requires_grad_()
    close(ThinPlateSpline.fit(targets, centers).to_input(targets), centers.expand(2, 5, 2))
    assert torch.autograd.gradcheck(
        lambda *pairs: ThinPlateSpline.fit(*pairs).to_input(points), (centers, targets)
    )


def test_smoothing_averages_repeated_landmarks():
    mapping = ThinPlateSpline.fit([*TRIANGLE, [0, 0]], [*TRIANGLE, [0.2, 0]], smoothing=1e-3)
    close(mapping.to_input(torch.zeros(1, 2)), torch.tensor([[0.1, 0]]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (TRIANGLE[:2], "3 points that are not on one line, got only 2"),
        ([[0.1, 0.3], [0.2, 0.6], [0.3, 0.9]], "not on one line"),
        ([*TRIANGLE, [1, 0]], "points 1 and 3 are both at"),
        ([*TRIANGLE, [float("nan"), 0]], r"\[3\] is not"),
        ([[0, 0], [1]], "must be points of shape"),
        (torch.zeros(2, 9), r"got shape \(2, 9\)"),
    ],
)
def test_points_that_define_no_spline_are_an_error(points, message):
    with pytest.raises(ValueError, match=message):
        ThinPlateSpline(control=points)
    with pytest.raises(ValueError, match=message):
        ThinPlateSpline.fit(points, points)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ThinPlateSpline(3, control=TRIANGLE), r"shape \(P, 3\)"),
        (lambda: ThinPlateSpline(control=TRIANGLE, layout="edges"), "can't be combined"),
        (lambda: ThinPlateSpline.fit(TRIANGLE, TRIANGLE[:2]), "the same shape"),
        (lambda: ThinPlateSpline.fit(TRIANGLE, TRIANGLE, smoothing=-1), "smoothing must be"),
        (lambda: ThinPlateSpline.fit(TRIANGLE, TRIANGLE, aspect=(1,)), "aspect must be 2"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
