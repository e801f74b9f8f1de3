import contextlib
import weakref

import pytest
import torch

from stn import geometry
from stn.geometry import _numerics
from stn.nn import HeatmapLocalizer, SpatialTransformer, record
from tests.geometry.helpers import every_transform, random_mapping, random_parameters, random_points
from tests.support.tf32 import Tf32


def test_the_cache_keeps_what_is_in_use_within_its_budget(monkeypatch):
    monkeypatch.setattr(_numerics, "_cache", {})
    monkeypatch.setattr(_numerics, "_CACHE_BYTES", 10_000)
    like = torch.zeros(1)
    in_use = _numerics.constant(torch.ones, 3, like=like)
    for size in range(500, 600):
        assert _numerics.constant(torch.ones, size, like=like).sum() == size
        assert _numerics.constant(torch.ones, 3, like=like) is in_use
    assert sum(value.nbytes for value in _numerics._cache.values()) <= 10_000 + 4 * 600


def test_a_constant_that_a_graph_reads_is_never_dropped(monkeypatch):
    for name in ("_cache", "_read_by_graphs"):
        monkeypatch.setattr(_numerics, name, {})
    like = torch.zeros(1)
    _numerics.constant(torch.ones, 3, like=like)
    with monkeypatch.context() as capture:
        capture.setattr(_numerics, "is_being_captured", lambda _: True)
        read = weakref.ref(_numerics.constant(torch.ones, 3, like=like))
    other = weakref.ref(_numerics.constant(torch.ones, 4, like=like))
    for size in range(5, 400):
        _numerics.constant(torch.ones, size, like=like)
    assert other() is None and _numerics.constant(torch.ones, 3, like=like) is read()


def assert_accurate_under_tf32(function, *inputs):
    """Compare the outputs, and the gradient of the first input, with float64 results.

    The tolerance is a hundredth of a pixel on an image that is 1024 pixels wide.
    """
    results = []
    for dtype, mode in ((torch.float32, Tf32()), (torch.float64, contextlib.nullcontext())):
        given = [tensor.to(dtype).requires_grad_() for tensor in inputs]
        with mode:
            outputs = function(*given)
            assert all(output.dtype == dtype for output in outputs)
            (grad,) = torch.autograd.grad(outputs[0].square().mean(), given[0])
        results.append([tensor.detach().double() for tensor in (*outputs, grad)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=2e-6)


def test_the_check_detects_simulated_tf32_rounding():
    with pytest.raises(AssertionError, match="not close"):
        assert_accurate_under_tf32(lambda x: [x @ x.mT], random_points(3, 4))


@every_transform
def test_coordinates_are_accurate_under_tf32(name, ndim):
    transform, other = geometry.create(name, ndim), geometry.Projective(ndim)

    def coordinates(parameters, more, points):
        mapping = transform(parameters)
        moved = mapping.to_input(points)
        return mapping.grid(5), moved, mapping.to_output(moved), (mapping @ other(more)).grid(3)

    inputs = random_parameters(transform), random_parameters(other), random_points(ndim, 3, 7)
    assert_accurate_under_tf32(coordinates, *inputs)


def test_pixel_matrices_are_accurate_under_tf32():
    def round_trip(theta):
        matrix = geometry.to_pixel_matrix(theta, 1000, 700)
        return geometry.from_pixel_matrix(matrix, 1000, 700), matrix / 1000

    assert_accurate_under_tf32(round_trip, random_mapping("affine", 2).theta)


@pytest.mark.parametrize("glimpses", [1, 2])
def test_a_heat_map_places_its_window_accurately_under_tf32(glimpses):
    localizer = HeatmapLocalizer(1, [1], size=15)
    # Remove the network, because TF32 is allowed to round a network's features.
    localizer.layers = torch.nn.Identity()
    layer = SpatialTransformer(localizer, "affine", 4, glimpses=glimpses, start=0.3)
    torch.nn.init.constant_(layer.finder.score.weight, 0.5)
    image = torch.zeros(1, 1, 15, 15)
    image[..., 2, 11] = 1
    thetas = []
    for mode in (Tf32(), contextlib.nullcontext()):
        with mode, record(layer) as steps:
            layer(image)
        thetas.append([step.mapping.theta for step in steps])
    torch.testing.assert_close(*thetas, atol=2e-5, rtol=0)


def test_a_compiled_product_is_one_graph_and_accurate_under_tf32():
    seen = []

    def recording_backend(graph, inputs):
        seen.append(graph.code)
        return graph

    compiled = torch.compile(_numerics.precise_matmul, fullgraph=True, backend=recording_backend)
    torch.set_float32_matmul_precision("high")
    try:
        assert compiled(torch.eye(2), torch.eye(2)).dtype == torch.float32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "double" in seen[0]
