"""Tests the edge directions at the sizes where the CUDA kernels' blocks and sums change."""

import numpy as np
import pytest
import torch

from stn.backends._cuda._backend import CudaBackend
from stn.functional._ops.fields import edge_directions_op
from tests.cuda.machine_code import Recorder, compiled
from tests.cuda.workloads import image, same_bits
from tests.support.draw import assert_near

GAIN = [0.4, 1.0, 0.7]  # z, y, x


def exact_directions(values, weights, gain):
    """Project each gradient's outer product onto an orthogonal basis of the traceless matrices."""
    values, weights = (x[0, 0].double().numpy() for x in (values, weights))
    ndim = values.ndim
    slopes = np.gradient(np.pad(values, 1, "edge"), *(0.5 / np.array(gain)))
    gradient = np.stack([slope[(slice(1, -1),) * ndim] for slope in slopes[::-1]])
    x, y, z = np.eye(3)
    basis = [np.diag([0.5, -0.5, 0]), np.outer(x, y), np.outer(x, z), np.outer(y, z)]
    basis = np.array([*basis, np.diag([-1, -1, 2]) / 12**0.5])[: 3 * ndim - 4, :ndim, :ndim]
    square = (gradient**2).sum(0)
    scale = weights / (square + np.average(square, weights=weights) + 1e-12)
    return torch.tensor(np.einsum("cij,i...,j...->c...", basis, gradient, gradient) * scale)[None]


def arguments(size):
    """Return an image whose contrast grows along x, weights with some zeros, and the gain."""
    values = image((1, 1, *size)) * torch.linspace(1, 9, size[-1])
    weights = image((1, 1, *size), seed=1).clamp(0, 1)
    weights.view(-1)[-1] = 1
    return values, weights, GAIN[-len(size) :]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([(1, 1), (1, 2), (2, 1), (2, 2), (1, 37), (37, 1)], id="thin_2d"),
        pytest.param([(1, 1, 1), (2, 2, 2), (1, 5, 2), (2, 1, 5), (5, 2, 1)], id="thin_3d"),
        pytest.param([(15, 17), (16, 16), (1, 257), (8, 8, 8), (3, 9, 19)], id="block_edges"),
        pytest.param([(257, 257)], id="more_blocks_than_threads"),
    ],
)
def test_every_channel_is_exact(device, sizes):
    for values, weights, gain in map(arguments, sizes):
        ours = edge_directions_op(values.to(device), weights.to(device), gain)
        assert_near(ours, exact_directions(values, weights, gain))


def test_a_flat_image_and_zero_weights_give_zeros(device):
    values = image((1, 1, 3, 4, 5), device=device)
    assert not edge_directions_op(torch.ones_like(values), values.abs(), GAIN).any()
    assert not edge_directions_op(values, torch.zeros_like(values), GAIN).any()


def test_every_run_gives_the_same_bits(gpu):
    values, weights, gain = arguments((9, 14, 15))
    first, second = (edge_directions_op(values.to(gpu), weights.to(gpu), gain) for _ in range(2))
    assert same_bits([first], [second])


@pytest.mark.cuda_host
def test_wide_indices_and_a_grid_with_spare_blocks(emulate):
    card, args = emulate(narrow=0, blocks=3), arguments((8, 14, 15))  # 7 blocks in a grid of 3x3
    assert_near(edge_directions_op(*args), exact_directions(*args))
    assert [dict(variant.types)["I"] for variant in card.launched] == ["i64"] * 3


@pytest.mark.cuda_host
@pytest.mark.parametrize(
    ("size", "index"),
    [((400, 512, 512), "i32"), ((1700, 512, 512), "i64"), ((32768, 32768), "i64")],
)
def test_the_index_type_reaches_the_last_channel(size, index):
    pytest.importorskip("stn.backends._cuda._compiler", reason="needs torch's CUDA wheel")
    x, backend = torch.empty(1, 1, *size, device="meta"), CudaBackend(lambda device: Recorder(90))
    args = (x, x, GAIN[-len(size) :])
    _, launches = edge_directions_op.program(args, edge_directions_op.empty_outputs(args), backend)
    variant = launches.variants[-1]
    assert (variant.kernel, dict(variant.types)["I"]) == ("edge_directions", index)
    assert compiled(variant, "sm_90").image.startswith(b"\x7fELF")
