"""Streams, graphs, threads and devices. These tests need a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stn.functional as SF
from stn.backends import FallbackWarning, _select
from stn.backends._cuda._verdicts import PASSED, Verdicts
from tests.cuda.workloads import (
    CALLS,
    GPU_SHAPES,
    assert_like_torch,
    deterministic,
    image,
    mild_affine,
    same_bits,
    with_gradients,
)
from tests.support.backends import GPUS

if not GPUS:
    pytest.skip("there is no GPU", allow_module_level=True)
pytestmark = pytest.mark.parametrize("gpu", GPUS, indirect=True)
SHAPE = GPU_SHAPES[0]


@pytest.mark.parametrize("name", CALLS)
def test_a_side_stream(gpu, name):
    wanted = image(SHAPE, device=gpu)
    x, theta, side = torch.zeros_like(wanted), mild_affine(wanted), torch.cuda.Stream()
    with_gradients(name, x, theta)  # compiles the kernels
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read zeros meanwhile
        results = with_gradients(name, x.copy_(wanted), theta)
    torch.cuda.synchronize()
    assert_like_torch(name, wanted, results)


@pytest.mark.parametrize("fixed_order", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_graph_replays_on_new_values(gpu, name, fixed_order):
    """The capture would fail if a call synchronized with the GPU."""
    x = image(SHAPE, device=gpu)
    theta, graph = mild_affine(x), torch.cuda.CUDAGraph()
    with deterministic(fixed_order):
        with_gradients(name, x, theta)  # only kernels that are already checked can be captured
        with torch.cuda.graph(graph):
            results = with_gradients(name, x, theta)
    for seed in (1, 2):
        x.copy_(image(SHAPE, seed=seed))
        graph.replay()
        assert_like_torch(name, x, results)


def test_a_first_use_inside_a_capture_is_right(gpu, monkeypatch, tmp_path):
    x = image(SHAPE, device=gpu)
    theta, graph = mild_affine(x), torch.cuda.CUDAGraph()
    monkeypatch.setenv("STN_CUDA_CACHE", str(tmp_path))
    card = _select.choose("cuda").native.gpu_of(x.device)
    monkeypatch.setattr(card, "verdicts", Verdicts("a new card", ""))
    with pytest.warns(FallbackWarning, match="during a graph capture"), torch.cuda.graph(graph):
        results = with_gradients("warp", x, theta)
    graph.replay()
    assert_like_torch("warp", x, results)
    assert_like_torch("warp", x, with_gradients("warp", x, theta))
    assert {verdict.outcome for verdict in card.verdicts.listed()} == {PASSED}


@pytest.mark.parametrize("rows", [2, 3])
def test_a_graph_captures_antialiasing(gpu, rows):
    x, theta = image(SHAPE, device=gpu), 0.9 * torch.eye(3, device=gpu)[None, :rows]
    expected, graph = SF.warp(2 * x, theta, 20, antialias=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = SF.warp(x, theta, 20, antialias=True)
    x.mul_(2)
    graph.replay()
    assert torch.equal(output, expected)


def test_threads_that_have_no_context_yet(gpu):
    x = image(SHAPE, device=gpu)
    with deterministic(), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda name: with_gradients(name, x), [*CALLS] * 2))
    for name, first, second in zip(CALLS, results, results[len(CALLS) :], strict=False):
        assert same_bits(first, second)
        assert_like_torch(name, x, first)


@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_each_gpu_whichever_is_current(gpu, index):
    x = image(SHAPE, device=torch.device("cuda", index))
    current = (index + 1) % torch.cuda.device_count()
    with torch.cuda.device(current):
        results = with_gradients("warp", x)
        assert torch.cuda.current_device() == current
    assert {result.device for result in results} == {x.device}
    assert_like_torch("warp", x, results)
