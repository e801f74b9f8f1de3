"""The C++ extension replays calls correctly, and leaves calls it cannot replay to Python."""

import copy
import gc
import itertools
import multiprocessing
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import stn.functional as SF
from stn.backends import _calls, _select
from tests.functional import test_padding, test_pooling, test_sampling
from tests.functional.test_transforms import CALLS, Recorder, make, values_and_gradients
from tests.support.backends import extension

pytestmark = pytest.mark.both_paths


@pytest.fixture
def native():
    with _calls.using(extension()):
        yield extension()


def python_functions_run_by(work):
    """Return the names of the stn functions that `work` runs, except the `replayed` wrapper."""
    names = []

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("stn.") and not module.endswith(".replay"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_runs_no_python_and_gives_the_same_bits(native, name):
    function, inputs = make(name, "cpu")
    with _calls.using(None):
        expected = values_and_gradients(function, inputs)
    for _ in ("watched", "replayed"):
        assert all(map(torch.equal, values_and_gradients(function, inputs), expected))
    # These calls still run Python: max_pool_indices adds a batch dimension, similarity builds a
    # transform, and the others also call torch.
    composed = name in ("warp_antialias", "max_pool_indices", "similarity")
    composed |= name in ("lncc", "mutual_information", "warp_regions")
    assert bool(python_functions_run_by(lambda: values_and_gradients(function, inputs))) == composed


@pytest.mark.parametrize(
    ("test", "options"),
    [
        (test_sampling.test_grid_sample, {}),
        (test_sampling.test_either_gradient_of_grid_sample_alone, {}),
        (test_sampling.test_warp, {}),
        (test_sampling.test_affine_grid, {}),
        (test_pooling.test_max_pool, {"adaptive": False}),
        (test_pooling.test_avg_pool, {"adaptive": True}),
        (test_padding.test_pad, {}),
        (test_padding.test_flip, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_random_cases_a_second_time(device, cases, test, options):
    test(device, lambda _: itertools.chain(cases(20), cases(20)), **options)


def test_values_that_look_alike_are_told_apart(device):
    x = torch.zeros(1, device=device)
    for _ in range(2):
        assert [SF.pad(x, (1, 0), value=v)[0].signbit() for v in (0.0, -0.0, 0)] == [0, 1, 0]
        assert SF.pad(x, (1, 0), value=2)[0] == SF.pad(x, pad=(1, 0), value=2)[0] == 2
        assert [len(SF.pad(x, (1, n))) for n in (1, np.int64(2), np.int64(3))] == [3, 4, 5]
        for bad in (1.0, True):
            with pytest.raises(TypeError, match="pad must hold integers"):
                SF.pad(x, (1, bad))
        with pytest.raises(ValueError, match="amounts below"):
            SF.pad(x, (1, 2**64 + 1))


def test_a_tensor_given_as_an_option_is_read_every_time(device):
    x = torch.zeros(1, device=device)
    for n in (1, 2, 3):
        assert SF.pad(x, (1, 0), value=torch.tensor(float(n))).tolist() == [n, 0]
        assert SF.pad(x, torch.tensor([n, 0])).shape == (n + 1,)
        both = torch.tensor([n, 0], device=device)
        assert SF.pad(both, both).tolist() == [0] * n + [n, 0]


def test_a_list_changed_after_the_call_changes_no_gradient(device):
    for _ in range(3):
        x, dims = torch.zeros(2, 2, device=device, requires_grad=True), [0]
        output = SF.flip(x, dims)
        dims[0] = 1
        output.backward(torch.tensor([[1.0, 2], [3, 4]], device=device))
        assert x.grad.tolist() == [[3, 4], [1, 2]]


def test_passing_one_tensor_twice_does_not_corrupt_the_replay(device):
    a, b, c = torch.rand(3, 1, 2, 2, 2, dtype=torch.float64, device=device) - 0.5
    for image, grid, grad in ((a, a, a), (a, a, c), (a, b, a), (a, b, c), (b, c, a)):
        results = []
        for f in (SF, F):
            x = image.requires_grad_()
            output = f.grid_sample(x, grid.requires_grad_(), align_corners=False)
            results.append([output, *torch.autograd.grad(output, (x, grid), grad)])
        torch.testing.assert_close(*results)


def warp_inputs(device):
    return [tensor.requires_grad_() for tensor in make("warp", device)[1]]


@pytest.fixture
def warmed(device):
    """An image and a matrix, for which the warp and its gradients are already cached."""
    for _ in range(2):
        SF.warp(*warp_inputs(device)).sum().backward()
    return warp_inputs(device)


def test_the_node_has_a_name_and_checks_versions(warmed):
    image = warmed[0].clone()
    output = SF.warp(image, warmed[1])
    assert output.grad_fn.name() == "StnSampleBackward"
    image.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_backward_frees_what_was_kept(warmed):
    image = warmed[0].clone()
    kept, loss = weakref.ref(image.untyped_storage()), SF.warp(image, warmed[1]).sum()
    del image
    first = torch.autograd.grad(loss, warmed[1], retain_graph=True)
    assert kept() is not None and torch.equal(first[0], torch.autograd.grad(loss, warmed[1])[0])
    assert kept() is None
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_saved_tensor_hooks_may_change_the_layout_and_call_operators(warmed):
    expected, packed = torch.autograd.grad(SF.warp(*warmed).sum(), warmed), []

    def pack(tensor):
        packed.append(tensor.shape)
        return SF.flip(tensor.detach().mT.contiguous(), [0])

    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: SF.flip(t, [0]).mT):
            loss = SF.warp(*warmed).sum()
        torch.testing.assert_close(torch.autograd.grad(loss, warmed), expected)
    assert packed == [tensor.shape for tensor in warmed] * 2


def test_a_hook_that_returns_the_wrong_tensor_is_refused(warmed):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t[..., :1]):
        loss = SF.warp(*warmed).sum()
    with pytest.raises(ValueError, match="theta must have shape"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(warmed, reentrant):
    def block(image, theta):
        return SF.max_pool2d(SF.warp(image, theta), 2)

    expected = torch.autograd.grad(block(*warmed).sum(), warmed)
    checkpoint(block, *warmed, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(tuple(tensor.grad for tensor in warmed), expected)


def test_anomaly_mode_shows_the_forward_call(warmed):
    theta = warmed[1] * torch.nan
    with (
        pytest.warns(UserWarning) as caught,
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match="'StnSampleBackward' returned nan"),
    ):
        SF.warp(warmed[0], theta).sum().backward()
    assert any("SF.warp(warmed[0], theta)" in str(warning.message) for warning in caught)


def test_modes_subclasses_and_tangents_are_seen_after_plain_calls(warmed):
    class Tagged(torch.Tensor):
        pass

    image, theta = warmed
    expected = SF.warp(image, theta)
    with Recorder() as recorder:
        SF.warp(image, theta).sum().backward()
    assert [op.name() for op, _ in recorder.calls][:2] == ["stn::sample", "stn::sample_image_grad"]
    tagged = SF.warp(image.as_subclass(Tagged), theta)
    assert type(tagged) is Tagged and torch.equal(tagged, expected)
    with forward_ad.dual_level():
        dual = SF.warp(forward_ad.make_dual(image, image.detach()), theta)
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected)
    with torch.no_grad():
        assert not SF.warp(image, theta).requires_grad
    with torch.inference_mode():
        assert SF.warp(image, theta).is_inference()


def test_an_inference_tensor_is_not_saved_for_backward(warmed):
    with torch.inference_mode():
        image = warmed[0].clone()
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        SF.warp(image, warmed[1])


def test_compiled_autograd(warmed):
    def loss():
        return SF.max_pool2d(SF.pad(SF.warp(*warmed), (1, 1), "reflect"), 2).square().sum()

    expected = torch.autograd.grad(loss(), warmed)
    torch.compiler.reset()
    for _ in range(2):
        result = loss()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            torch.testing.assert_close(torch.autograd.grad(result, warmed), expected)


def test_each_function_has_its_own_budget_of_compilations():
    torch.compiler.reset()
    for name in (name for name in SF.__all__ if "pool" in name):
        x = torch.rand(1, 1, *[4] * int(name[-2]))
        compiled = torch.compile(getattr(SF, name), backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x, 2), getattr(F, name)(x, 2))
    assert pickle.loads(pickle.dumps(SF.warp)) is copy.deepcopy(SF.warp) is SF.warp


def test_only_the_gradients_that_are_asked_for_are_computed(native):
    image, theta = warp_inputs("cpu")
    loss = SF.warp(image, theta).sum()
    with Recorder() as recorder:
        torch.autograd.grad(loss, theta)
    assert [op.name() for op, _ in recorder.calls] == ["stn::sample_source_grad"]


def test_a_graph_outlives_its_plans(warmed):
    expected = torch.autograd.grad(SF.warp(*warmed).sum(), warmed)
    loss = SF.warp(*warmed).sum()
    _select.forget_plans()
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(loss, warmed), expected)


def test_a_long_chain_is_freed_without_recursion(native):
    x = torch.ones(2, requires_grad=True)
    y = x
    for _ in range(100_000):
        y = SF.flip(y, [0])
    assert y.tolist() == [1, 1]
    alive = weakref.ref(x)
    del x, y
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool])
def test_a_mask_follows_a_theta_that_is_being_trained(device, dtype):
    mask = torch.eye(3, device=device).to(dtype)[None, None]
    theta = torch.tensor([[[-1.0, 0, 0], [0, 1, 0]]], device=device, requires_grad=True)
    for _ in range(2):
        grid = SF.affine_grid(theta, mask.shape)
        for moved in (SF.warp(mask, theta, mode="nearest"), SF.grid_sample(mask, grid, "nearest")):
            assert torch.equal(moved, mask.flip(3)) and not moved.requires_grad


def test_memory_is_bounded_when_shapes_vary_without_end(native):
    def rules():
        gc.collect()
        names = (
            getattr(thing, "__qualname__", "")
            for thing in gc.get_objects()
            if type(thing) is type(rules)
        )
        return sum(name.startswith("Operator.record.") for name in names)

    native.forget()
    most, held = 0, rules()  # the graphs of other tests may still hold rules
    for n in range(1, 4500):
        x = torch.empty(n, requires_grad=True)
        torch.autograd.grad(SF.flip(x, [0]), x, x.clone(), create_graph=True)
        most = max(most, *native.known())
    assert most == 4096 and not _select.plans
    assert 0 < rules() - held <= 4096
    native.forget()
    assert rules() <= held  # so no plan keeps itself alive


def test_threads_share_the_plans_while_they_are_dropped(device):
    def work(seed):
        for n in range(2, 40):
            x = torch.full((1, 1, n, 2), float(seed), device=device, requires_grad=True)
            output = SF.avg_pool2d(SF.pad(x, (0, 0, 0, n), "circular"), 2)
            output.sum().backward()
            assert (output == seed).all() and (x.grad == 0.5).all()
            if n % 16 == seed:
                _select.forget_plans()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker(native):
    def work():
        sys.exit(SF.flip(torch.arange(3), [0]).tolist() != [2, 1, 0])

    SF.flip(torch.arange(3), [0])
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), child.join()
    assert child.exitcode == 0
