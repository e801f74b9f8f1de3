"""Every operator under autograd, torch.func, autocast, the compiler and export."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import stn
import stn.functional as SF
from stn.functional._ops import fields
from stn.geometry import Similarity

pytestmark = pytest.mark.both_paths
IMAGE, VOLUME = (2, 2, 4, 5), (1, 2, 3, 2, 4)

# name: (function, the shapes of its tensors)
CALLS = {
    "grid_sample": (SF.grid_sample, [IMAGE, (2, 2, 3, 2)]),
    "grid_sample_shared_image": (
        lambda x, g: SF.grid_sample(x, g, "bicubic", "reflection", True),
        [(1, 2, 4, 5), (2, 1, 3, 2)],
    ),
    "grid_sample_offsets": (
        lambda x, g: SF.grid_sample(
            x, g, padding_mode=("circular", "zeros", "border"), fill=2, coords="offset"
        ),
        [VOLUME, (1, 1, 2, 2, 3)],
    ),
    "warp": (lambda x, t: SF.warp(x, t, (3, 2), fill=0.5), [IMAGE, (2, 2, 3)]),
    "warp_shared_projective": (
        lambda x, t: SF.warp(x, t + torch.eye(3, dtype=t.dtype, device=t.device) * 2, 2),
        [IMAGE, (1, 3, 3)],
    ),
    "warp_regions": (
        lambda x, t: SF.warp(x, t, 2, index=torch.tensor([1, 0, 1], device=x.device)),
        [IMAGE, (3, 2, 3)],
    ),
    "warp_antialias": (lambda x, t: SF.warp(x, t, 2, antialias=True), [IMAGE, (2, 2, 3)]),
    "grid_sample_antialias": (
        lambda x, g: SF.grid_sample(x, g, antialias=True),
        [IMAGE, (2, 2, 3, 2)],
    ),
    "similarity": (lambda p: Similarity(2)(p, (1.0, 0.5)).theta, [(2, 4)]),
    "affine_grid": (lambda t: SF.affine_grid(t, (t.shape[0], 1, 2, 3)), [(2, 2, 3)]),
    "pad": (lambda x: SF.pad(x, (1, -1, 0, 2), value=0.5), [IMAGE]),
    "pad_reflect": (lambda x: SF.pad(x, (1, 2, 0, 1), "reflect"), [IMAGE]),
    "pad_circular": (lambda x: SF.pad(x, (-1, 2), "circular"), [(3, 4)]),
    "flip": (lambda x: SF.flip(x, (0, -1)), [IMAGE]),
    "max_pool": (lambda x: SF.max_pool2d(x, 3, 2, 1), [IMAGE]),
    "max_pool_indices": (lambda x: SF.max_pool1d(x, 2, return_indices=True)[0], [(2, 6)]),
    "avg_pool": (lambda x: SF.avg_pool2d(x, 2, ceil_mode=True), [IMAGE]),
    "adaptive_max_pool": (lambda x: SF.adaptive_max_pool3d(x, 2), [VOLUME]),
    "adaptive_avg_pool": (lambda x: SF.adaptive_avg_pool1d(x, 3), [(2, 2, 5)]),
    "gaussian_blur": (lambda x: SF.gaussian_blur(x, (0.3, 0.5)), [IMAGE]),
    "lncc": (lambda x: SF.lncc(x, x.sin().flip(0), 3, eps=0.01, reduction="none"), [(2, 1, 2, 4)]),
    "mutual_information": (
        lambda x: SF.mutual_information(x, x.cos(), 5, reduction="none"),
        [(1, 1, 2, 4)],
    ),
}
every_call = pytest.mark.parametrize("name", CALLS)


def make(name, device, dtype=torch.float64, seed=0, lead=()):
    function, shapes = CALLS[name]
    generator = torch.Generator().manual_seed(seed)
    return function, [
        0.6 * torch.randn(*lead, *shape, generator=generator, dtype=dtype).to(device)
        for shape in shapes
    ]


@every_call
def test_first_and_second_derivatives_against_finite_differences(device, name):
    function, inputs = make(name, device)
    inputs = [t.requires_grad_() for t in inputs]
    order = {"nondet_tol": 1e-12 if stn.backend(device) == "cuda" else 0}  # atomics vary in order
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, **order)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True, **order)


@every_call
def test_a_subclass_stays_one_and_its_result_can_be_changed_in_place(device, name):
    class Tagged(torch.Tensor):
        pass

    function, inputs = make(name, device)
    inputs = [t.requires_grad_() for t in inputs]
    expected = torch.autograd.grad(function(*inputs).relu().sum(), inputs)
    found = function(*(t.as_subclass(Tagged) for t in inputs)).relu_()
    torch.testing.assert_close(torch.autograd.grad(found.sum(), inputs), expected)
    assert type(found) is Tagged


@every_call
def test_nested_transforms_agree_with_finite_differences(device, name):
    function, inputs = make(name, device)
    _, directions = make(name, device, seed=1)

    def loss(step):
        moved = [
            x + (step[i] + step[-1] ** 2) * d
            for i, (x, d) in enumerate(zip(inputs, directions, strict=True))
        ]
        return function(*moved).sin().sum()

    zero, h = torch.zeros(3, dtype=torch.float64, device=device), 1e-6
    steps = h * torch.eye(3, dtype=torch.float64, device=device)
    slope = torch.stack([(loss(s) - loss(-s)) / (2 * h) for s in steps])
    curvature = torch.stack([(grad(loss)(s) - grad(loss)(-s)) / (2 * h) for s in steps])
    for outer in (jacrev, jacfwd):
        torch.testing.assert_close(outer(loss)(zero), slope, rtol=1e-5, atol=1e-6)
        for inner in (jacrev, jacfwd):
            torch.testing.assert_close(outer(inner(loss))(zero), curvature, rtol=1e-5, atol=1e-6)


@every_call
def test_vmap_is_a_loop(device, name):
    function, stacks = make(name, device, lead=(3,))
    numbers = tuple(range(len(stacks)))
    gradient = grad(lambda *tensors: function(*tensors).square().sum(), numbers)
    for mapped in {numbers, numbers[:1], numbers[-1:]}:
        dims = tuple(1 if i in mapped else None for i in numbers)
        inputs = [t.movedim(0, 1) if i in mapped else t[0] for i, t in enumerate(stacks)]
        items = [[t[k if i in mapped else 0] for i, t in enumerate(stacks)] for k in range(3)]
        torch.testing.assert_close(
            vmap(function, dims)(*inputs), torch.stack([function(*i) for i in items])
        )
        looped = [torch.stack(grads) for grads in zip(*[gradient(*i) for i in items], strict=True)]
        torch.testing.assert_close(list(vmap(gradient, dims)(*inputs)), looped)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "stn":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def recorded(name, device="cpu", dtype=torch.float32):
    """The registered operators that a call and its backward pass use, with their arguments."""
    function, inputs = make(name, device, dtype)
    with Recorder() as recorder:
        function(*inputs)
        function(*[t.clone().requires_grad_() for t in inputs]).sum().backward()
    return recorder.calls


def run_field_steps(device):
    """The operators that only registration calls."""
    image, field = torch.rand(1, 1, 3, 4, device=device), torch.rand(1, 2, 3, 4, device=device)
    blur = ([0.5, 0.5], [1.0, 1.0], [1, 1])
    fields.displace_op(image, field, torch.eye(2, 3, device=device), False)
    fields.force_op(image, image, image, image, *blur, 1.0)
    fields.advect_op(field, field, image.sum(), *blur)
    fields.least_jacobian_op(field)
    fields.edge_directions_op(image, image, blur[0])


@pytest.mark.default_backend
def test_opcheck_on_every_registered_operator(device):
    calls = {op: args for name in CALLS for op, args in recorded(name, device)}
    with Recorder() as recorder:
        run_field_steps(device)
    calls |= dict(recorder.calls)
    names = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("stn::")}
    assert {op.name() for op in calls} == names
    for op, args in calls.items():
        fresh = [
            a.detach().clone().requires_grad_(a.is_floating_point()) if torch.is_tensor(a) else a
            for a in args
        ]
        torch.library.opcheck(op, fresh)


def test_registered_operators_have_forward_derivatives(device):
    x, t = torch.rand(2, 1, 1, 4, device=device)
    assert torch.equal(jvp(lambda x: torch.ops.stn.flip(x, [2]), (x,), (t,))[1], t.flip(2))
    with forward_ad.dual_level():
        dual = torch.ops.stn.flip(forward_ad.make_dual(x, t), [2])
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, t.flip(2))


def test_unwanted_gradients_are_skipped(device):
    for wanted, kernel in enumerate(["stn::sample_image_grad", "stn::sample_source_grad"]):
        function, inputs = make("warp", device)
        inputs[wanted].requires_grad_()
        output = function(*inputs)
        with Recorder() as recorder:
            output.sum().backward()
        assert [op.name() for op, _ in recorder.calls] == [kernel]


def values_and_gradients(function, inputs):
    inputs = [t.detach().requires_grad_() for t in inputs]
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.sin().sum(), inputs)]


@every_call
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_with_dynamic_shapes(device, name, backend):
    torch.compiler.reset()
    function, inputs = make(name, device, torch.float32)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    wider = [
        torch.cat([inputs[0], 0.5 * inputs[0]], 0 if name in ("affine_grid", "similarity") else -1),
        *inputs[1:],
    ]
    for tensors in (inputs, wider):
        torch.testing.assert_close(
            values_and_gradients(compiled, tensors), values_and_gradients(function, tensors)
        )


def test_compiled_graph_keeps_our_kernel_and_serves_every_size(device):
    torch.compiler.reset()
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    def function(x, theta):
        return SF.max_pool2d(SF.pad(SF.warp(x, theta), (1, 1, 1, 1), "reflect"), 2)

    compiled = torch.compile(function, backend=keep, fullgraph=True, dynamic=True)
    for n in (4, 5, 9):
        inputs = [torch.rand(n + 3, *shape, device=device) for shape in ((3, n + 4, n + 7), (2, 3))]
        assert torch.equal(compiled(*inputs), function(*inputs))
    assert len(graphs) == 1 and "stn.sample" in graphs[0].code


def test_torch_func_inside_compile(device):
    torch.compiler.reset()
    function, (x, theta) = make("warp", device)

    def derivatives(theta):
        return grad(lambda t: function(x, t).sum())(theta), jvp(
            lambda t: function(x, t), (theta,), (theta * 2,)
        )[1]

    compiled = torch.compile(derivatives, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(theta), derivatives(theta))


@every_call
def test_export_and_trace_use_standard_operators(device, name):
    function, inputs = make(name, device, torch.float32)

    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    program = torch.export.export(Model(), tuple(inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(Model(), tuple(inputs), check_trace=False)
    assert "ops.stn" not in program.graph_module.code and "stn::" not in str(traced.graph)
    _, others = make(name, device, torch.float32, seed=1)
    for model in (program.module(), traced):
        torch.testing.assert_close(model(*others), function(*others))


def test_autocast_gives_torchs_dtypes(device):
    image, volume, grid = (
        torch.rand(IMAGE, device=device).bfloat16(),
        torch.rand(VOLUME, device=device).bfloat16(),
        torch.rand(2, 2, 2, 2, device=device),
    )
    calls = [
        lambda f: f.grid_sample(image, grid.bfloat16(), align_corners=False),
        lambda f: f.grid_sample(image.float(), grid.bfloat16(), align_corners=False),
        lambda f: f.pad(image, (1, 1, 1, 1), "reflect"),
        lambda f: f.pad(image, (1, 1)),
        lambda f: f.max_pool2d(image, 2),
        lambda f: f.avg_pool3d(volume, 2),
    ]
    # On a GPU, torch samples a pair of half tensors in half precision, which is less accurate.
    tolerance = {"atol": 0.05, "rtol": 0} if device.type == "cuda" else {}
    for call in calls[:1] + calls[2:]:
        call(SF)  # a call that was cached outside autocast must not be replayed inside it
    with torch.autocast(device.type, torch.bfloat16):
        for call in calls * 2:
            torch.testing.assert_close(call(SF), call(F), **tolerance)


@every_call
def test_meta_tensors_and_inference_mode(device, name):
    function, inputs = make(name, device)
    expected = function(*inputs)
    assert function(*[t.to("meta") for t in inputs]).shape == expected.shape
    with torch.inference_mode():
        assert torch.equal(function(*[t.clone() for t in inputs]), expected)


@every_call
def test_output_may_be_changed_in_place(device, name):
    function, inputs = make(name, device)
    doubled = values_and_gradients(lambda *t: function(*t).mul_(2), inputs)
    torch.testing.assert_close(doubled, values_and_gradients(lambda *t: 2 * function(*t), inputs))
