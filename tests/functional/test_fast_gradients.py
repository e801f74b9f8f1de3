"""The fast paths of the CPU sampler's gradients, at the sizes where each begins and ends."""

import itertools
import math

import pytest
import torch

import stn
import stn.functional as SF
from tests.support import oracle
from tests.support.backends import using_backend
from tests.support.draw import assert_near

PADDINGS = ("zeros", "border", "reflection")


@pytest.fixture(autouse=True)
def only_cpu_kernels(device):
    if stn.backend(device) in ("cuda", "reference"):
        pytest.skip("these paths are in the CPU kernels")


def matrices(draw, batch, ndim, rows=None):
    """Draw matrices whose outputs lie partly inside the image and partly outside."""
    noise = 0.3 * draw.normal(batch, ndim + 1, ndim + 1)
    noise[:, ndim] *= 0.1
    return (torch.eye(ndim + 1) + noise)[:, : rows or ndim].float()


def assert_exact_gradients(draw, image, theta, size, padding="zeros", index=None):
    inputs = [image.detach().requires_grad_(), theta.to(image.dtype).requires_grad_()]
    ours = SF.warp(*inputs, size=size, padding_mode=padding, index=index)
    wide = [each.detach().double().requires_grad_() for each in inputs]
    pixels = oracle.to_pixels(oracle.matrix_grid(wide[1], size, False), image.shape[2:], False)
    images = wide[0] if index is None else wide[0][index]
    exact = oracle.sample(images, pixels, "bilinear", [padding] * len(size), False)
    grad = (draw.normal(*exact.shape) * oracle.clear_of_kinks(pixels)).to(image.dtype)
    found = torch.autograd.grad(ours, inputs, draw.laid_out(grad, "cpu"))
    for a, b in zip(found, torch.autograd.grad(exact, wide, grad.double()), strict=True):
        assert_near(a, b, noise=3e-4)


def gradients(image, source, grad, function=SF.warp, **options):
    inputs = [image.detach().requires_grad_(), source.detach().requires_grad_()]
    return torch.autograd.grad(function(*inputs, **options), inputs, grad)


def assert_like_the_reference(*args, **options):
    found = gradients(*args, **options)
    with using_backend("reference"):
        expected = gradients(*args, **options)
    for a, b in zip(found, expected, strict=True):
        assert torch.equal(a.isfinite(), b.isfinite())
        assert_near(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0).double(), noise=1e-4)


@pytest.mark.parametrize(
    ("channels", "image_size", "size"),
    [
        (1, (2, 2), (3, 3)),
        (1, (9, 2), (1, 7)),
        (2, (2, 13), (530, 1)),
        (3, (31, 37), (33, 47)),
        (1, (24, 20), (77, 64)),
        (4, (19, 23), (2, 600)),
        (4, (19, 23), (2, 601)),
        (1, (14, 50), (2, 2400)),
        (2, (4, 1024), (5, 33)),
        (3, (20, 30), (9, 203)),
        (2, (6, 7, 9), (9, 5, 16)),
    ],
)
def test_gradients_of_images(cases, channels, image_size, size):
    for draw, dtype in zip(cases(2), itertools.cycle((torch.float32, torch.float64))):
        margin = draw.choice([0, 3])  # A crop has rows that are further apart.
        image = draw.normal(2, channels, *image_size[:-1], image_size[-1] + margin).to(dtype)
        assert_exact_gradients(draw, image[..., margin:], matrices(draw, 2, len(size)), size)


@pytest.mark.parametrize(
    ("channels", "image_size", "size"),
    [
        (1, (16, 16), (12, 16)),
        (3, (17, 31), (200, 3)),
        (1, (16, 17), (1, 300)),
        (1, (101, 128), (101, 128)),  # two blocks of different heights
        (3, (16, 144), (30, 70)),  # two blocks of different widths
        (3, (43, 133), (51, 99)),
    ],
)
def test_gradients_of_images_in_blocks(cases, channels, image_size, size):
    for draw, channels_last in zip(cases(2), itertools.cycle((False, True))):
        image = draw.normal(3, channels, *image_size).float()
        if channels_last:
            image = image.contiguous(memory_format=torch.channels_last)
        assert_exact_gradients(draw, image, matrices(draw, draw.choice([1, 3]), 2), size)


def test_points_just_outside_an_image_do_not_reach_other_blocks(cases):
    draw = next(cases(1))
    image = torch.zeros(3, 1, 16, 144, requires_grad=True)
    grad = draw.normal(*image.shape).float()
    one_pixel = torch.tensor([[[1, 0, 2 / 144], [0, 1, 2 / 16]]])
    (found,) = torch.autograd.grad(SF.warp(image, one_pixel), image, grad)
    assert_near(found, torch.nn.functional.pad(grad.double(), (1, -1, 1, -1)), noise=1e-4)


def test_the_gradient_of_an_image_in_blocks_for_extreme_matrices(cases):
    theta = torch.tensor(
        [
            [[1, 0, 0], [0, 1, 0]],
            [[0, -1, 0], [1, 0, 0]],
            [[-1, 0, 0.25], [0, -1, -0.5]],
            [[0, 0, 0], [0, 0, 0]],
            [[0, 1, 0], [0, 0.5, 0]],
            [[1, 1, 0], [1, 1, 0]],
            [[1, 1, 0], [1, 1 + 1e-7, 0]],
            [[1e-40, 1, 0], [1, 1e-40, 0]],
            [[40, 0, 0], [0, 0.02, 1]],
            [[1, 0, 0], [0, 1e30, 0]],  # Only the middle row is inside the image.
            [[1e30, 0, 0], [0, 1, 0]],
            [[1, 0, 1e30], [0, 1, -1e30]],
        ]
    )
    draw = next(cases(1))
    image = draw.normal(len(theta), 3, 65, 129).float().requires_grad_()
    grad = draw.normal(*image.shape).float()
    (found,) = torch.autograd.grad(SF.warp(image, theta), image, grad)
    with using_backend("reference"):
        (expected,) = torch.autograd.grad(SF.warp(image, theta), image, grad)
    for a, b in zip(found, expected, strict=True):
        assert_near(a, b.double(), noise=1e-4)


@pytest.mark.parametrize(
    ("channels", "image_size", "size"),
    [
        (4, (2, 2), (2, 2)),
        (8, (2, 4), (1, 4)),
        (12, (3, 3), (1, 5)),
        (16, (4, 4), (3, 1)),
        (16, (4, 4), (2, 2)),
        (17, (2, 8), (2, 2)),
        (31, (3, 6), (1, 17)),
        (47, (7, 7), (7, 7)),
        (33, (11, 13), (23, 25)),
        (19, (3, 4, 5), (4, 3, 7)),
    ],
)
def test_gradients_of_feature_maps(cases, channels, image_size, size):
    ndim = len(size)
    for draw, padding in zip(cases(3), itertools.cycle(PADDINGS)):
        batch = draw.choice([1, 3])
        image = draw.normal(batch, channels, *image_size).float()
        theta = matrices(draw, batch, ndim, draw.choice([ndim, ndim + 1]))
        assert_exact_gradients(draw, image, theta, size, padding)


@pytest.mark.parametrize("channels", [3, 21])
def test_gradients_of_shared_images_and_matrices(cases, channels):
    for draw in cases(1):
        image, size = draw.normal(3, channels, 6, 7).float(), (5, 9)
        index = torch.tensor([2, 0, 2, 2])  # No region reads image 1.
        assert_exact_gradients(draw, image, matrices(draw, 4, 2), size, index=index)
        assert_exact_gradients(draw, image[:1], matrices(draw, 3, 2), size)
        assert_exact_gradients(draw, image, matrices(draw, 1, 2), size)


@pytest.mark.parametrize("channels", [1, 3, 21])
def test_gradients_at_whole_pixels_and_for_a_constant_output_gradient(cases, channels):
    for draw, shift in zip(cases(5), itertools.cycle((0, 1, -1, -2, 16))):
        image = draw.normal(2, channels, 16, 16).float()
        theta = torch.tensor([[[1, 0, shift / 8], [0, 1, 0]], [[1, 0, 0], [0, -1, shift / 8]]])
        assert_like_the_reference(image, theta, torch.tensor(0.5).expand(image.shape))


def test_gradients_of_feature_maps_with_a_grid(cases):
    for draw, padding in zip(cases(3), itertools.cycle(PADDINGS)):
        image, grid = draw.normal(2, 18, 9, 7).float(), draw.normal(2, 21, 27, 2).float()
        grad, fill = draw.normal(2, 18, 21, 27).float(), draw.choice([0, 0, 2])
        assert_like_the_reference(
            image, grid, grad, SF.grid_sample, padding_mode=padding, fill=fill
        )


@pytest.mark.parametrize("channels", [2, 3, 17])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_gradients_ignore_only_the_non_finite_values_of_weight_zero(cases, channels, value):
    places = [
        ("image", (0, 1, 3, 8)),  # read with a weight above 0
        ("image", (0, -1, 3, 0)),  # never read
        ("grad", (0, 1, 3, 4)),
        ("grad", (0, -1, 3, 21)),  # just outside the image
        ("grad", (1, 0, 3, 5)),  # far outside the image
        ("theta", (0, 0, 2)),
        ("theta", (1, 1, 1)),
    ]
    for draw, (name, place) in zip(cases(len(places)), itertools.cycle(places)):
        image, grad = (draw.normal(2, channels, 17, 22).float() for _ in range(2))
        theta = torch.tensor([[[1, 0, 0.4], [0, 1, 0.1]], [[1, 0, 5], [0, 1, 0]]])
        {"image": image, "grad": grad, "theta": theta}[name][place] = value
        assert_like_the_reference(image, theta, grad)


@pytest.mark.parametrize("shape", [(1, 3, 130, 150), (1, 53, 28, 28), (5, 16, 21, 23)])
def test_gradients_are_repeatable_on_several_threads(cases, threads, shape):
    draw = next(cases(1))
    image, grad = draw.normal(*shape).float(), draw.normal(*shape).float()
    theta = matrices(draw, shape[0], 2)
    expected = gradients(image, theta, grad)
    threads(3)
    first, second = (gradients(image, theta, grad) for _ in range(2))
    for a, b, c in zip(first, second, expected, strict=True):
        assert torch.equal(a, b)
        assert_near(a, c.double())
