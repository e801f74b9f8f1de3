"""Tests the code paths that only the CUDA kernels of the blur and the similarity measures have."""

import math

import pytest
import torch

import stn.functional as SF
from tests.cuda.workloads import filtered, image, same_bits
from tests.functional.test_blur import exact_blur
from tests.support.draw import assert_near


@pytest.mark.parametrize("padding_mode", ["zeros", "reflection", "circular"])
def test_a_blur_with_more_taps_than_the_table_holds(gpu, padding_mode):
    x = image((1, 1, 150, 3))
    ours = SF.gaussian_blur(x.to(gpu), (40, 31.7), padding_mode=padding_mode)
    assert_near(ours, exact_blur(x.double(), (40, 31.7), padding_mode))


def test_a_nan_reaches_only_the_windows_that_hold_it(gpu):
    x, reached = image((1, 1, 13, 14, 15), device=gpu), torch.zeros(1, 1, 13, 14, 15, dtype=bool)
    x[..., 5, 6, 7], reached[..., 3:8, 4:9, 5:10] = math.nan, True
    for result in (SF.gaussian_blur(x, 0.5), SF.lncc(x, x, 5, reduction="none")):
        assert torch.equal(result.isnan().cpu(), reached)


def test_filters_give_the_same_bits_on_every_run(gpu):
    x = image((1, 2, 9, 10, 11), device=gpu)
    assert same_bits(filtered(x), filtered(x))


@pytest.mark.cuda_host
def test_wide_indices_and_a_grid_of_several_rows(emulate):
    x = image((1, 2, 9, 10, 11))
    expected = filtered(x)
    card = emulate(narrow=0, blocks=3, busy=16)
    torch.testing.assert_close(filtered(x), expected)
    assert {dict(variant.types)["I"] for variant in card.launched} == {"i64"}
