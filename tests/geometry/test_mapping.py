import pytest
import torch

from stn import geometry
from stn.geometry import MatrixMapping
from tests.geometry.helpers import random_mapping, random_points

close = torch.testing.assert_close


def shift(x):
    return MatrixMapping(torch.tensor([[[1.0, 0, x], [0, 1, 0]]]))


def test_composition_is_in_the_order_that_the_image_is_warped():
    rotation = MatrixMapping(torch.tensor([[[0.0, -1, 0], [1, 0, 0]]]))
    image = torch.rand(2, 1, 8, 8)
    close((shift(0.5) @ rotation).sample(image), rotation.sample(shift(0.5).sample(image)))


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("sides", [(6,), (4,), (6, 6), (6, 4), (4, 6), (6, 6, 4)])
def test_fields_warp_with_no_grid_as_they_do_with_one(ndim, sides):
    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()

    generator = torch.Generator().manual_seed(0)
    fields = [draw(2 - i % 2, ndim, *[side] * ndim) for i, side in enumerate(sides)]
    image, mapping = draw(2, 3, *[6] * ndim), geometry.FieldMapping(fields[0] / 4)
    for field in fields[1:]:
        mapping = mapping @ geometry.FieldMapping(field / 4)
    plain = torch.nn.functional.grid_sample(image, mapping.grid(6), align_corners=False)
    close(actual := mapping.sample(image), plain)
    grads = [
        torch.autograd.grad(x.square().sum(), fields, retain_graph=True) for x in (actual, plain)
    ]
    torch.testing.assert_close(*grads)


def test_composition_keeps_the_border_that_sampling_twice_loses():
    image = torch.rand(1, 1, 8, 8) + 1
    assert shift(-0.5).sample(shift(0.5).sample(image)).min() == 0
    close((shift(0.5) @ shift(-0.5)).sample(image), image)


def test_matrices_compose_to_a_matrix_that_is_affine_if_both_are():
    affine, projective = random_mapping("affine", 2), random_mapping("projective", 2)
    assert (affine @ affine).theta.shape == (3, 2, 3)
    assert (affine @ projective).theta.shape == (projective @ affine).theta.shape == (3, 3, 3)


@pytest.mark.parametrize("name", ["affine", "tps", "displacement"])
def test_a_batch_of_one_is_broadcast(name):
    one, points = random_mapping(name, 2, count=1), random_points(2, 3, 4, 5)
    close(one.to_input(points), torch.cat([one.to_input(p[None]) for p in points]))
    close(one.to_output(one.to_input(points)), points)
    assert (one @ random_mapping("bspline", 2)).grid(4).shape == (3, 4, 4, 2)


def test_boxes_in_both_directions():
    zoom = MatrixMapping(torch.tensor([[[0.5, 0, 0.25], [0, -0.25, 0]]]))
    whole, window = torch.tensor([[-1.0, -1, 1, 1]]), torch.tensor([[-0.25, -0.25, 0.75, 0.25]])
    close(zoom.boxes_to_input(whole), window)
    close(zoom.boxes_to_output(window), whole)


@pytest.mark.parametrize("ndim", [2, 3])
def test_boxes_enclose_curved_edges(ndim):
    mapping = random_mapping("bspline", ndim, strength=3)
    box = mapping.boxes_to_input(torch.tensor([[[-0.7] * ndim + [0.7] * ndim]]))
    points = mapping.to_input(random_points(ndim, 1, 5000))
    close(box[:, 0], torch.cat([points.amin(1), points.amax(1)], dim=1), atol=0.05, rtol=0)
    assert (points > box[..., :ndim] - 2e-3).all()
    assert (points < box[..., ndim:] + 2e-3).all()


def test_iteration_inverts_a_rotation_of_nearly_180_degrees():
    rotation = geometry.Rigid()(torch.tensor([[0.1, 0.2, 3.0]]))
    points = random_points(2, 1, 20).float()
    close(geometry.IterativeInverse(rotation).to_input(points), rotation.to_output(points))


def test_a_point_on_the_horizon_goes_far_outside():
    mapping = MatrixMapping(torch.tensor([[[1.0, 0, 0], [0, 1, 0], [1, 0, 1]]]))
    point = mapping.to_input(torch.tensor([[-1.0, 0.5]]))
    assert point.isfinite().all()
    assert point.abs().min() > 1e6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MatrixMapping(torch.zeros(2, 3)), r"theta must have shape \(N, 2, 3\)"),
        (lambda: MatrixMapping(torch.zeros(1, 2, 3)).inverse(), r"theta\[0\] is singular"),
        (lambda: geometry.FieldMapping(torch.zeros(1, 3, 4, 4)), "displacement must have shape"),
        (lambda: shift(0).to_input(torch.zeros(1, 4, 3)), r"points must have shape .*, 2\)"),
        (lambda: random_mapping("tps", 2).to_input(torch.zeros(2, 2)), r"\(3 or 1, "),
        (lambda: shift(0).boxes_to_output(torch.zeros(1, 3)), "boxes must have shape"),
        (lambda: shift(0).sample(torch.zeros(1, 4, 4)), "input must have 4 dimensions"),
        (lambda: shift(0) @ random_mapping("affine", 3), "2D mapping with a 3D"),
        (lambda: random_mapping("tps", 2) @ random_mapping("tps", 2, count=2), "equal batch sizes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
