"""Tests the check of each kernel variant on its first use, with deliberately broken kernels."""

import contextlib
import math

import pytest
import torch

import stn.functional as SF
from stn.backends import FallbackWarning, _calls, _select
from stn.backends._calls import _first_launch
from stn.backends._cuda._backend import CudaBackend
from stn.backends._cuda._verdicts import FAILED, PASSED, Verdict, Verdicts
from stn.functional import _report
from stn.functional._ops import first_use, stand_ins
from stn.functional._ops.agreement import disagreement
from stn.functional._ops.fields import edge_directions_op
from stn.functional._ops.remap import flip_op
from stn.functional._ops.sample import sample_image_grad_op, sample_op
from tests.cuda import machine_code
from tests.cuda.emulator import NativelyLaunched, build
from tests.cuda.workloads import (
    CALLS,
    assert_like_torch,
    calls_without_torch_equivalent,
    deterministic,
    filtered,
    image,
    with_gradients,
)
from tests.support.backends import extension

pytestmark = [pytest.mark.cuda_host, pytest.mark.filterwarnings("error::stn.FallbackWarning")]

# When this code precedes a kernel, every tenth thread flips a bit in the values that it stores.
FAULT = """
#include "cuda/device.h"
namespace stn {
template <class T>
void wrong_write(T* to, T value) {
  const int byte = sizeof value > 2 ? sizeof value - 2 : 0;
  if (threadIdx.x % 10 == 0) reinterpret_cast<char*>(&value)[byte] ^= 0x10;
  write(to, value);
}
}
#define write wrong_write
"""
X = image((2, 3, 9, 11))


class Card(NativelyLaunched):
    def __init__(self, broken, name):
        super().__init__()
        self.broken, self.capturing, self.verdicts = broken, False, Verdicts(name, "")

    def load(self, variant):
        if self.broken is None or self.broken not in str(variant):
            return super().load(variant)
        return variant, build.build_kernel(
            variant.symbol, FAULT + variant.source(build.as_variable)
        )

    def is_capturing(self):
        return self.capturing

    def launches_of(self, work):
        self.launched.clear()
        work()
        return [variant.kernel for variant in self.launched]


@pytest.fixture(params=["native", "python"])
def process(request, monkeypatch, tmp_path):
    """Return a function that simulates a new process.

    In process(broken), the GPU miscompiles every variant whose description contains `broken`.
    """
    monkeypatch.setenv("STN_CUDA_CACHE", str(tmp_path / "cache"))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_calls.using(extension() if request.param == "native" else None))

        def start(broken=None, name="a test card"):
            card = Card(broken, name)
            stack.enter_context(_select.using(CudaBackend(lambda device: card)))
            return card

        yield start


one_path = pytest.mark.parametrize("process", ["native"], indirect=True)


def flip(x=X):
    assert torch.equal(SF.flip(x, [3]), x.flip(3))


@pytest.mark.parametrize(
    ("broken", "call"),
    [
        ("sample[", "warp"),
        ("sample_source_grad[", "warp"),
        ("fold[", "pad_reflect"),
        ("max_pool[", "max_pool"),
        ("max_pool_grad[", "max_pool"),
    ],
)
def test_a_wrong_variant_is_never_used(process, broken, call):
    x = image((2, 3, 9, 11))
    for run in ("first", "later"):
        card = process(broken if run == "first" else None)
        with pytest.warns(FallbackWarning, match="on a test card.*report.*stn doctor") as caught:
            for _ in range(3):  # planned, watched and replayed
                assert_like_torch(call, x, with_gradients(call, x))
        assert len(caught) == 1 and f"kernel {broken}" in str(caught[0].message)
        used = card.launches_of(lambda: with_gradients(call, 2 * x))
        assert used and broken[:-1] not in used


@one_path
@pytest.mark.parametrize("broken", ["blur[", "kResult=3", "joint_histogram[", "histogram_grad["])
def test_a_wrong_filter_is_never_used(process, broken):
    expected = filtered(X)
    process(broken)
    with pytest.warns(FallbackWarning, match="gives wrong results") as caught:
        torch.testing.assert_close(filtered(X), expected)
    assert len(caught) == 1


@one_path
@pytest.mark.parametrize("broken", ["edge_energy[", "edge_directions["])
def test_wrong_edge_directions_are_never_used(process, broken):
    x = image((1, 1, 7, 9, 11))
    expected = edge_directions_op(x, x.abs(), [1.0] * 3)
    process(broken)
    with pytest.warns(FallbackWarning, match="gives wrong results") as caught:
        torch.testing.assert_close(edge_directions_op(x, x.abs(), [1.0] * 3), expected)
    assert len(caught) == 1


def test_a_pass_is_kept_for_that_card_and_driver(process):
    card = process()
    assert card.launches_of(flip) == ["remap"] * 2
    assert card.launches_of(lambda: flip(X[:1])) == ["remap"]
    assert process().launches_of(flip) == ["remap"]
    assert process(name="another driver").launches_of(flip) == ["remap"] * 2


@one_path
def test_a_cache_that_cannot_be_written_costs_one_check_a_process(process, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    for card in map(process, [None, None]):
        assert card.launches_of(lambda: [flip(), flip(X[:1])]) == ["remap"] * 3


@one_path
def test_a_damaged_pass_is_ignored_and_a_failure_overrides_a_pass(process, tmp_path):
    process().launches_of(flip)
    (entry,) = (tmp_path / "cache").glob("checked/*/*")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert process().launches_of(flip) == ["remap"] * 2
    for outcome in (FAILED, PASSED):
        Verdicts("card", "").keep(Verdict("variant", outcome, ""))
    assert Verdicts("card", "").of("variant").outcome == FAILED


def test_a_capture_takes_only_kernels_that_have_passed(process):
    card = process()
    card.capturing = True
    with pytest.warns(FallbackWarning, match="during a graph capture") as caught:
        assert card.launches_of(lambda: [flip(), flip()]) == []
    card.capturing = False
    assert len(caught) == 1 and card.launches_of(flip) == ["remap"] * 2
    card.capturing = True
    assert card.launches_of(lambda: [flip(), flip(X[:1])]) == ["remap"] * 2
    assert _calls.extension is None or 0 not in _calls.extension.known()


@one_path
def test_insisting_on_the_kernels_makes_a_wrong_one_an_error(process, monkeypatch):
    process("remap")
    monkeypatch.setenv("STN_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match=r"remap.* gives wrong results"):
        flip()


@one_path
def test_the_calls_own_values_and_modes_play_no_part(process):
    card, state = process("avg_pool["), torch.get_rng_state()
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    with hooks, torch.autocast("cpu"), torch.device("meta"):
        assert SF.warp(X * math.nan, torch.eye(2, 3, device="cpu")[None]).isnan().all()
        with pytest.warns(FallbackWarning, match="avg_pool"):
            assert not SF.avg_pool2d(X * 0, 2).any()
    with hooks:
        calls_without_torch_equivalent(X)
    assert torch.equal(torch.get_rng_state(), state)
    assert [v.outcome for v in card.verdicts.listed()].count(PASSED) > 10


@one_path
def test_the_doctor_lists_what_was_checked(process):
    process("fold")
    with pytest.warns(FallbackWarning):
        with_gradients("pad_reflect", X)
    process()
    with pytest.warns(FallbackWarning):
        checks = {check.name: check for check in _report.report()}
    assert checks["cpu variants"].ok
    assert (
        " agree with the reference implementation on a test card (affine_grid 1,"
        in checks["cpu variants"].detail
    )
    (failed,) = (check for check in checks.values() if not check.ok)
    assert failed.name.startswith("cpu fold[") and "values are off" in failed.detail


@one_path
def test_a_wrong_kernel_is_not_blamed_on_the_call_path(process):
    card = process("kBytes=16, kParts=2")
    _first_launch.launch_once(extension(), _select.choose("cpu").native, torch.device("cpu"))
    with pytest.warns(FallbackWarning, match="remap.*can't flip"):
        assert card.launches_of(lambda: SF.flip(torch.arange(1000), [0])) == []


@one_path
@pytest.mark.parametrize("shape", [(70, 3, 40, 44), (3, 8, 20, 21, 22)], ids=str)
def test_right_kernels_pass_on_small_stand_ins(process, monkeypatch, shape):
    card, launched = process(), []
    launch = card.launch

    def only_the_small(function, grid, threads, constants, tensors):
        launched.append(function[0])
        if max(tensor.numel() for tensor in tensors) < math.prod(shape) / 4:
            launch(function, grid, threads, constants, tensors)

    card.limits = card.limits._replace(busy=2**14)
    monkeypatch.setattr(card, "launch", only_the_small)
    monkeypatch.setattr(card, "record", lambda *_: None)
    for name in ("warp", "warp_nearest", "grid_sample", "max_pool", "avg_pool", "pad_reflect"):
        with_gradients(name, image(shape))
    assert {(str(variant), PASSED, "") for variant in launched} == set(card.verdicts.listed())


@pytest.mark.parametrize("input", machine_code.INPUTS)
def test_large_calls_have_stand_ins(monkeypatch, input):
    sizes = {}

    def ask(op, args, outputs, launches):
        for variant in set(launches.variants) - set(sizes):
            stand_in = stand_ins.find(op, args, outputs, launches, variant)
            assert stand_in and variant in stand_in.variants, variant
            sizes[variant] = stand_in.elements

    monkeypatch.setattr(first_use, "check_before_launch", ask)
    found = machine_code.variants.__wrapped__(90, input, names=tuple(CALLS))
    assert set(sizes) == set(found) and sorted(sizes.values())[len(sizes) // 2] <= 2**15


@one_path
def test_the_variants_of_huge_calls_are_checked_too(process):
    card, theta = process(), torch.empty(1, 2, 3)
    huge = torch.empty(1, 1, 47001, 47001, dtype=torch.uint8)  # this memory is never accessed
    many_points = torch.empty(()).expand(1, 1, 3000, 3000)

    def sampling(size):
        return "matrix", size, "bilinear", "zeros", False, 0.0

    for op, args, wide in (
        (flip_op, (huge, [3]), "I=i64"),
        (sample_op, (huge, theta, *sampling([20, 20])), "R=double"),
        (
            sample_image_grad_op,
            (many_points, theta, [9, 9], False, False, *sampling([3000] * 2)),
            "kWords=2",
        ),
    ):
        outputs = op.empty_outputs(args)
        with deterministic(op is sample_image_grad_op):
            _, launches = op.program(args, outputs, _select.choose("cpu").native)
            assert (
                first_use.check_before_launch(op, args, outputs, launches)
                is first_use.Permission.GIVEN
            )
        for variant in map(str, launches.variants):
            assert wide in variant and card.verdicts.of(variant).outcome == PASSED


def test_ties_and_nans_are_allowed_for_and_nothing_else():
    x = torch.tensor([0.5, 1.2, -1.0, 2.7])

    def differs(*values):
        return disagreement([torch.tensor(values)], lambda x: [x.round() + 0 * x.sqrt()], [x])

    assert not differs(0, 1, math.nan, 3) and not differs(1, 1, math.nan, 3)
    assert differs(0, 2, math.nan, 3) == "1 of 4 values are off, by up to 1"
    assert differs(0, 1, -1, 3.0) and differs(0, 1, math.nan, math.nan)
    assert differs(0, 1, math.nan, 3.001)
