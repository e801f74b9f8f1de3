"""Checks the code that NVRTC generates for inputs of a realistic size. No GPU is needed."""

import re

import pytest
import torch

import stn.functional as SF
from stn.backends._base import Unavailable
from tests.cuda.machine_code import (
    ARCHITECTURES,
    INPUTS,
    compiled,
    instructions,
    lost_negations,
    variants,
    variants_of,
)
from tests.cuda.workloads import CALLS
from tests.support.draw import FLOATS
from tests.support.paths import REPOSITORY

pytestmark = pytest.mark.cuda_host
_compiler = pytest.importorskip("stn.backends._cuda._compiler", reason="needs torch's CUDA wheel")

# The oldest architecture, and the two for which ptxas has miscompiled a three-way maximum. Tests of
# the other architectures are marked as slow.
MAIN = (75, 90, 100)
KERNELS = sorted(path.stem for path in REPOSITORY.glob("kernels/cuda/*.cu"))


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[] if quick else pytest.mark.slow)


def first_of_each_kernel(found):
    return list({variant.kernel: variant for variant in reversed(found)}.values())


def assert_in_registers(variant, architecture):
    image, log = compiled(variant, f"sm_{architecture}")
    assert image.startswith(b"\x7fELF") and variant.symbol.encode() in image
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert usage and set(usage) == {"0"}, f"{variant}\n{log}"


@pytest.mark.parametrize("architecture", [slow_unless(a in MAIN, a) for a in ARCHITECTURES])
def test_every_kernel_compiles_without_spills(architecture):
    chosen = first_of_each_kernel(variants(architecture, "photos"))
    assert sorted(variant.kernel for variant in chosen) == KERNELS
    for variant in chosen:
        assert_in_registers(variant, architecture)


@pytest.mark.parametrize(
    ("architecture", "input"),
    [slow_unless((a, input) == (90, "photos"), a, input) for a in MAIN for input in INPUTS],
)
def test_float32_paths_do_not_spill(architecture, input):
    # Tricubic interpolation reads 64 voxels per point. It is not a hot path, so it may spill.
    names = tuple(name for name in CALLS if (name, input) != ("warp_bicubic", "volumes"))
    for variant in variants(architecture, input, names=names):
        assert_in_registers(variant, architecture)
        assert not lost_negations(compiled(variant, f"sm_{architecture}").image), variant


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize(
    ("architecture", "everything"),
    [(90, False), *(pytest.param(a, True, marks=pytest.mark.slow) for a in MAIN)],
)
def test_other_dtypes_compile(architecture, everything, dtype):
    chosen = first_of_each_kernel(variants(architecture, "channels_last", dtype))
    for variant in chosen:
        if everything or variant.kernel in ("sample", "from_fixed_point", "max_pool"):
            assert compiled(variant, f"sm_{architecture}").image.startswith(b"\x7fELF")


def test_the_ptx_takes_pythons_parameters_and_uses_wide_global_accesses():
    found = variants(90, "channels_last")
    for variant in first_of_each_kernel(found):
        ptx = compiled(variant, "compute_90").image.decode()
        assert ptx.endswith("\0"), "the driver reads up to a null"
        declared = re.findall(r"\.param (?:.*)\.[bu](\d+) .*?stn_\w+_param_\d+(?:\[(\d+)\])?", ptx)
        assert [int(bits) // 8 * int(count or 1) for bits, count in declared] == found[variant]
        assert not re.search(r"\b(div|rem)\.[su]64", ptx), variant
        if dict(variant.options).get("kVector") == 4 and variant.kernel != "from_fixed_point":
            assert "ld.global.nc.v4" in ptx, variant


@pytest.mark.parametrize(
    ("name", "loads", "stores"),
    [("flip", 128, 128), ("pad_even", 64, 64), ("max_pool", 64, 64), ("avg_pool_global", 128, 128)],
)
def test_rows_of_planes_move_as_vectors(name, loads, stores):
    """For pooling, `loads` is the access width for the input, and `stores` for its gradient."""
    found = variants(90, "features", names=(name,))
    used = {
        instruction
        for variant in found
        if variant.kernel == "remap" or "pool" in variant.kernel
        for instruction, _ in instructions(compiled(variant, "sm_90").image)
    }
    assert {f"LDG.E.{loads}.CONSTANT", f"STG.E.{stores}"} <= used


@pytest.mark.parametrize("architecture", [slow_unless(a == 100, a) for a in ARCHITECTURES])
def test_no_negation_is_lost_in_any_kernel(architecture):
    for variant in first_of_each_kernel(variants(architecture, "photos")):
        assert not lost_negations(compiled(variant, f"sm_{architecture}").image), variant


@pytest.mark.parametrize(
    ("architecture", "mode"),
    [
        slow_unless(mode == "reflect" and a in (90, 100), a, mode)
        for a in ARCHITECTURES
        for mode in ("constant", "reflect", "replicate", "symmetric", "circular")
    ],
)
def test_no_negation_is_lost_in_a_pad_or_its_gradient(architecture, mode):
    def work():
        pads = ((1, -2, -1, 3), (-2, 0), (2, 2, 0, 0, -1, 1))
        for pad in pads if architecture in (90, 100) else pads[:1]:
            SF.pad(torch.empty(2, 4, 6, 8, requires_grad=True), pad, mode).sum().backward()

    for variant in variants_of(work, architecture):
        assert not lost_negations(compiled(variant, f"sm_{architecture}").image), variant


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_one_too_old_a_reason():
    assert _compiler.target_for(86) == "sm_86"
    assert re.fullmatch(r"compute_\d+", _compiler.target_for(990))
    with pytest.raises(Unavailable, match=r"is sm_61.* need sm_7[05] or newer"):
        _compiler.target_for(61)
