"""The sampler's `index`, with which many grids or matrices read the same images."""

import pytest
import torch
import torchvision

import stn.functional as SF
from stn.functional._ops.regions import regions_image_grad_op, sample_regions_op
from stn.geometry import MatrixMapping
from tests.functional.test_sampling import (
    draw_grid,
    draw_problem,
    draw_theta,
    expected,
    source_dtype,
)
from tests.support import oracle
from tests.support.draw import assert_near, assert_same_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Since version 1.3.0")


@pytest.mark.sharded
def test_values_and_gradients_match_those_of_copied_images(device, cases):
    for draw in cases(40):
        image, _, size, options = draw_problem(draw)
        count, corners = draw.choice([1, 2, 5, 9]), options["align_corners"]
        index = torch.tensor([draw.randrange(len(image)) for _ in range(count)])
        if is_matrix := draw.flag():
            source = draw_theta(draw, count, len(size)).to(source_dtype(draw, image))
        else:
            source = draw_grid(draw, count, size, image, "normalized")
        inputs = [draw.laid_out(t, device).requires_grad_() for t in (image, source)]
        given = draw.laid_out(index.to(draw.choice([torch.int32, torch.int64])), device)
        if is_matrix:
            ours = SF.warp(*inputs, size, index=given, **options)
        else:
            ours = SF.grid_sample(*inputs, index=given, **options)

        exact_inputs = [t.double().requires_grad_() for t in (image, source)]
        grid = oracle.matrix_grid(exact_inputs[1], size, corners) if is_matrix else exact_inputs[1]
        pixels = oracle.to_pixels(grid, image.shape[2:], corners)
        exact, mask = (
            expected(exact_inputs[0][index], pixels, options),
            oracle.clear_of_kinks(pixels),
        )
        assert_near(ours * mask.to(device), exact * mask, noise=2e-4)
        assert_same_gradients(draw, ours, inputs, exact, exact_inputs, mask=mask, noise=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("count", [1, 2, 3])
def test_boxes_match_roi_align_with_one_sample_per_bin(device, threads, layout, count):
    threads(count)
    torch.manual_seed(0)
    maps, index = torch.randn(4, 40, 20, 26), torch.randint(3, (90,))  # no box reads the last map
    centers, halves = 0.8 * torch.rand(90, 2) - 0.4, 0.05 + 0.45 * torch.rand(90, 2)
    boxes = (torch.cat([centers - halves, centers + halves], 1) + 1) * torch.tensor([13, 10] * 2)
    theta = torch.cat([halves.diag_embed(), centers[..., None]], 2)

    exact_maps = maps.double().requires_grad_()
    rois = torch.cat([index[:, None], boxes], 1).double()
    exact = torchvision.ops.roi_align(exact_maps, rois, 7, sampling_ratio=1, aligned=True)
    maps = maps.to(device, memory_format=layout).requires_grad_()
    ours = MatrixMapping(theta.to(device)).sample(maps, 7, index=index)
    assert_near(ours, exact)
    grads = [
        torch.autograd.grad(y, x, y.detach())[0] for x, y in ((maps, ours), (exact_maps, exact))
    ]
    assert_near(*grads)


@pytest.mark.parametrize("options", [{"antialias": True}, {"mode": "nearest"}], ids=str)
def test_bytes_and_antialiasing_equal_sampling_copied_images(device, options):
    torch.manual_seed(0)
    images = torch.randint(256, (3, 3, 30, 34), dtype=torch.uint8).to(device)
    theta, index = torch.rand(5, 2, 3).to(device), torch.tensor([2, 0, 2, 2, 1], device=device)
    ours = SF.warp(images, theta, 6, index=index, **options)
    assert torch.equal(ours, SF.warp(images[index], theta, 6, **options))


@pytest.mark.parametrize("entry", [-1, 2, 2**40])
def test_an_entry_that_names_no_image_is_an_error_even_after_valid_calls(device, entry):
    images, theta = torch.rand(2, 1, 4, 4, device=device), torch.rand(3, 2, 3, device=device)
    for _ in range(3):  # the native call path must not replay these calls without the check
        SF.warp(images, theta, index=torch.tensor([0, 1, 0], device=device))
    with pytest.raises(IndexError, match=f"number of images, 2, got {entry}"):
        SF.warp(images, theta, index=torch.tensor([0, entry, 0], device=device))


def test_a_compiled_function_checks_the_index_too():
    function = torch.compile(lambda x, t, i: SF.warp(x, t, index=i), backend="aot_eager")
    images, theta = torch.rand(2, 1, 4, 4), torch.rand(2, 2, 3)
    function(images, theta, torch.tensor([1, 0]))
    with pytest.raises(IndexError, match="got 5"):
        function(images, theta, torch.tensor([1, 5]))


def test_the_kernels_stay_inside_the_images_without_the_check(gpu):
    images, theta = torch.ones(2, 3, 4, 4, device=gpu), torch.eye(2, 3, device=gpu).repeat(2, 1, 1)
    index, options = torch.tensor([-7, 2**40], device=gpu), ("matrix", [4, 4], "bilinear", "zeros")
    assert sample_regions_op(images, theta, index, *options, False, 0.0).eq(1).all()
    grad = regions_image_grad_op(images, theta, index, 2, [4, 4], False, *options, False, 0.0)
    assert grad.eq(1).all()


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (torch.zeros(3), "index must"),
        (torch.zeros(2, dtype=torch.int64), r"one entry for each matrix, which is shape \(3,\)"),
        (torch.zeros(3, 1, dtype=torch.int64), "one entry for each matrix"),
        ([0, 0, 0], "index must"),
    ],
)
def test_an_index_of_the_wrong_form_is_refused(index, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SF.warp(torch.rand(2, 1, 4, 4), torch.rand(3, 2, 3), index=index)


def test_no_regions_give_an_empty_output_and_a_zero_gradient(device):
    images = torch.rand(2, 3, 4, 4, device=device, requires_grad=True)
    theta, index = torch.rand(0, 2, 3, device=device), torch.zeros(0, dtype=torch.int64)
    output = SF.warp(images, theta, 5, index=index)
    assert output.shape == (0, 3, 5, 5)
    assert torch.equal(torch.autograd.grad(output.sum(), images)[0], torch.zeros_like(images))


@pytest.mark.parametrize("mapped", range(3), ids=["images", "theta", "index"])
def test_vmap_over_no_calls_gives_empty_outputs_and_gradients(mapped):
    def loss(images, theta, index):
        output = SF.warp(images, theta, 5, index=index)
        return output.sum(), output

    args = [torch.rand(2, 1, 4, 4), torch.rand(3, 2, 3), torch.tensor([1, 0, 1])]
    args[mapped] = args[mapped][None][:0]
    dims = tuple(0 if i == mapped else None for i in range(3))
    grads, output = torch.vmap(torch.func.grad(loss, (0, 1), has_aux=True), dims)(*args)
    assert output.shape == (0, 3, 1, 5, 5)
    assert [grad.shape for grad in grads] == [(0, 2, 1, 4, 4), (0, 3, 2, 3)]


def test_an_exported_graph_moves_a_cpu_index_to_the_device_of_the_images():
    class Regions(torch.nn.Module):
        def forward(self, images, theta, index):
            return SF.warp(images, theta, 5, index=index)

    images, theta = torch.rand(2, 1, 4, 4, device="meta"), torch.rand(3, 2, 3, device="meta")
    args = images, theta, torch.tensor([1, 0, 1])
    assert torch.export.export(Regions(), args).module()(*args).shape == (3, 1, 5, 5)
