"""The layers and models work with common patterns of third-party training code."""

import io
import sys
import threading

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, prune
from torch.utils.checkpoint import checkpoint

import stn
import stn.functional as SF
from stn.nn import ConvLocalizer, SpatialTransformer, UNetLocalizer, penalty, record
from stn.training import compose, predict
from stn.training.watch import save_warps
from tests.nn.helpers import randomize_heads

close = torch.testing.assert_close
every_transform = pytest.mark.parametrize("name", stn.geometry.names())


def layer_of(name, **options):
    torch.manual_seed(0)
    is_dense = stn.geometry.create(name).shape is None
    localizer = UNetLocalizer(1, [4]) if is_dense else ConvLocalizer(1, [4], 4, size=8)
    return SpatialTransformer(localizer, name, **options).eval()


def model_of(name):
    options = {"backbone": "shufflenet_v2_x0_5"} if name == "st_backbone" else {}
    return stn.models.create(name, 2, 20, **options)


@pytest.mark.slow
@every_transform
def test_monai_tensors(name):
    MetaTensor = pytest.importorskip("monai.data").MetaTensor
    layer, images = randomize_heads(layer_of(name)), torch.rand(2, 1, 9, 12)
    output = layer(MetaTensor(images, meta={"patient": 7}))
    assert output.meta["patient"] == 7
    close(output.as_tensor(), layer(images))
    grads = [torch.autograd.grad(x.sum(), layer.head.parameters()) for x in (output, layer(images))]
    close(*grads, check_device=False)
    theta = MetaTensor(torch.rand(2, 2, 3))
    close(SF.affine_grid(theta, images.shape), F.affine_grid(theta, images.shape, False))


@pytest.mark.parametrize("name", stn.models.names())
def test_weights_are_contiguous_and_models_run_on_the_meta_device(name):
    model = model_of(name)
    assert safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert len(parameters_to_vector(model.parameters())) > 1000
    for layer in [m for m in model.modules() if isinstance(m, nn.Conv2d)][:2]:
        assert (prune.l1_unstructured(layer, "weight", 3).weight == 0).sum() >= 3
    with torch.device("meta"):
        sketch = model_of(name)
        output = sketch(torch.empty(2, 2, *sketch.image_size))
    assert output.shape == model(torch.rand(2, 2, *model.image_size)).shape


@pytest.mark.parametrize("name", stn.models.names())
def test_lbfgs_lowers_a_loss(name):
    torch.manual_seed(0)
    model = model_of(name).eval()
    images = torch.rand(2, 2, *model.image_size)
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=1, max_eval=25, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = (model(images) - 1).square().mean()
        loss.backward()
        return loss.detach()

    assert optimizer.step(closure) > closure()


@every_transform
def test_built_on_the_meta_device_then_loaded(name):
    trained, images = randomize_heads(layer_of(name)), torch.rand(2, 1, 9, 12)
    with torch.device("meta"):
        layer = layer_of(name)
        assert layer(images.to("meta")).is_meta
    layer.to_empty(device="cpu").load_state_dict(trained.state_dict())
    close(layer(images), trained(images))


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_dtensors_and_fsdp(mesh):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    images = torch.rand(4, 1, 20, 20)
    spread = distribute_tensor(images, mesh, [Shard(0)])
    assert SF.max_pool2d(spread, 2).placements == (Shard(0),)
    close(SF.flip(spread, [0, 2]).full_tensor(), images.flip(0, 2))
    for name in ("affine", "similarity", "tps"):
        localizer = stn.nn.MLPLocalizer(1, [4], size=4)
        layer = randomize_heads(SpatialTransformer(localizer, name))
        expected = layer(images)
        (grad,) = torch.autograd.grad(expected.sum(), layer.head.linear.weight)
        output = distribute_module(layer, mesh)(spread)
        output.sum().backward()
        close(output.full_tensor(), expected, atol=1e-4, rtol=0)
        close(layer.head.linear.weight.grad.full_tensor(), grad, atol=1e-2, rtol=1e-3)
    model = stn.models.create("st_cnn", 1, 20)
    expected = model(images)
    close(fully_shard(model, mesh=mesh)(images), expected)


@every_transform
@pytest.mark.parametrize("lazy", [False, True])
def test_initializing_every_linear_layer_keeps_the_initial_transform(name, lazy):
    layer, images = layer_of(name), torch.rand(2, 1, 9, 12)
    layer = SpatialTransformer(nn.Sequential(layer.localizer), name).eval() if lazy else layer
    before = layer(images)
    for module in layer.modules():
        if isinstance(module, nn.Linear) or "Linear" in type(module).__name__:
            nn.init.kaiming_normal_(module.weight)
    close(layer(images), before)


@pytest.mark.parametrize("name", ["tps", "bspline"])
def test_hessians_twice(name):
    transform = stn.geometry.create(name, control=5)
    parameters = 0.1 * torch.randn(1, *transform.shape, dtype=torch.float64)

    def energy(parameters):
        return transform(parameters).grid((3, 7)).pow(3).sum()

    found = [torch.func.hessian(energy)(parameters) for _ in range(2)]
    close(found, [torch.autograd.functional.hessian(energy, parameters)] * 2)


def test_penalties_under_checkpoints():
    layer = randomize_heads(layer_of("affine", penalties={"scale": 1}))
    images, grads = torch.rand(2, 1, 9, 12, requires_grad=True), []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        with record(layer) as steps:
            call(images)
        grads += torch.autograd.grad(penalty(steps), layer.head.linear.weight)
    close(*grads)
    with record(layer) as steps:
        checkpoint(layer, images, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        penalty(steps)
    with record(layer) as steps, torch.no_grad():
        layer(images)
    assert penalty(steps) > 0


def test_recording_leaves_out_other_threads():
    layer, theirs = layer_of("affine"), []

    def other():
        with record(layer) as steps:
            layer(torch.rand(3, 1, 8, 8))
        theirs.extend(steps)

    with record(layer) as ours:
        (thread := threading.Thread(target=other)).start()
        thread.join()
        layer(torch.rand(2, 1, 8, 8))
    assert [[len(step.input) for step in steps] for steps in (ours, theirs)] == [[2], [3]]


def test_misuse_raises_the_expected_error_types(tmp_path):
    with pytest.raises(IndexError, match="dims must lie"):
        SF.flip(torch.rand(2), [1])
    with pytest.raises(ValueError, match=r"holds no stn\.nn\.SpatialTransformer"):
        save_warps(stn.models.create("cnn"), torch.rand(2, 1, 28, 28), tmp_path / "a.png")


def test_printed_rows_end_once_where_text_streams_translate(tmp_path, monkeypatch):
    from PIL import Image

    Image.new("L", (28, 28)).save(tmp_path / "a.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), newline="\r\n"))
    predict(compose(["checkpoint=polar_mnist_r", f"input={tmp_path}"], command="predict"))
    sys.stdout.flush()
    assert sys.stdout.buffer.getvalue().startswith(b"path,label,confidence\r\n")
