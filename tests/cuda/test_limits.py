"""Checks that no tensor shape is too large for a kernel launch."""

import math
import random

import pytest
import torch

import stn.functional as SF
from stn.backends._cuda._launch import Divisor
from tests.cuda import workloads
from tests.cuda.workloads import CALLS, assert_like_torch, image, mild_affine, with_gradients
from tests.support import backends

# The other sampling modes are skipped, because they index images and channels in the same way.
MAIN = [name for name in CALLS if not name.startswith("warp_")]


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [
        pytest.param((2**16 + 64, 1, 4, 6), False, id="batch"),
        pytest.param((2**20 + 64, 1, 46, 46), False, id="elements"),
        pytest.param((2**17 + 64, 8, 46, 46), True, id="elements_last"),
    ],
)
def test_the_last_of_very_many_images(gpu, emulate, name, shape, channels_last):
    """The emulator runs only the last blocks of a launch, so most of the memory is untouched."""
    emulated = gpu.type == "cpu"
    if emulated:
        emulate(last_blocks=48)
    form = torch.channels_last if channels_last else torch.contiguous_format
    last = image((1, *shape[1:]), torch.float16, device=gpu)
    x = torch.empty(shape, dtype=torch.float16, device=gpu, memory_format=form)
    x[-1:] = last
    theta = mild_affine(last).repeat(len(x), 1, 1).requires_grad_()
    # Skip a huge image's gradient, because zeroing it may need more memory than the host has.
    skips_image = emulated and name in ("warp", "grid_sample", "regions") and x.numel() > 2**31
    inputs = [theta] if skips_image else [x.requires_grad_(), theta]

    output = CALLS[name](SF, x, theta)
    grads = torch.autograd.grad(output, inputs, output.detach(), allow_unused=True)
    results = [t.detach()[-1:] for t in (output, *grads) if t is not None]
    if skips_image:
        results.insert(1, None)
    assert_like_torch(name, last, results)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", MAIN)
def test_more_channels_than_a_block_has_threads(gpu, name, channels_last):
    x = image((1, 1028, 4, 5), channels_last=channels_last, device=gpu)
    with workloads.deterministic():
        results = with_gradients(name, x)
    assert_like_torch(name, x, results)


@pytest.mark.cuda_host
@pytest.mark.parametrize("name", MAIN)
def test_more_blocks_than_one_dimension_of_the_grid_holds(emulate, name):
    emulate(blocks=2)
    x = image((3, 3, 37, 41))
    with workloads.deterministic():
        results = with_gradients(name, x)
    assert_like_torch(name, x, results)


@pytest.mark.cuda_host
def test_indices_are_narrow_where_they_fit(emulate):
    emulated = emulate(last_blocks=1)
    for side, index in ((32000, "i32"), (46401, "i64")):
        x = torch.empty(1, 1, side, side, dtype=torch.uint8)
        SF.warp(x, torch.eye(2, 3)[None]), SF.max_pool2d(x, 2), SF.flip(x, [3])
        assert [dict(variant.types)["I"] for variant in emulated.launched[-3:]] == [index] * 3


@pytest.mark.cuda_host
def test_dividing_by_multiplying_is_exact_below_two_to_the_31():
    draw = random.Random(0)
    edges = [2**bits + step for bits in range(1, 31) for step in (-1, 0, 1)]
    for value in [*edges, 2**31 - 1, *(math.ceil(2 ** draw.uniform(0, 31)) for _ in range(500))]:
        divisor, top = Divisor(value), (2**31 - 1) // value * value
        for n in (0, value - 1, value, top - 1, top, 2**31 - 1, draw.randrange(2**31)):
            assert ((n * divisor.magic >> 32) + n) % 2**32 >> divisor.shift == n // value


@pytest.mark.cuda_host
@pytest.mark.parametrize("name", CALLS)
def test_the_native_path_replans_for_misaligned_tensors(name):
    x = image((2, 8, 10, 12), channels_last=name.startswith("warp"))
    shifted = torch.empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    with backends.using_backend("emulator-native"):  # this backend rejects misaligned accesses
        for tensor in (x, x, shifted, shifted):
            assert_like_torch(name, x, with_gradients(name, tensor))
        assert all(backends.extension().known())


def test_the_calls_that_the_sanitizer_watches(gpu):
    for name, x, results in workloads.run_all(gpu):
        assert_like_torch(name, x, results)
