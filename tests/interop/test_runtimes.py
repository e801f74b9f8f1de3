"""Layers in exported and traced graphs, run at other sizes than they were captured at."""

import io

import pytest
import torch

import stn
from stn.nn import ConvLocalizer, HeatmapLocalizer, SpatialTransformer, UNetLocalizer
from tests.nn.helpers import randomize_heads

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = [*stn.geometry.names(), "heatmap"]
SHAPES = [(3, 2, 12, 20), (1, 2, 12, 47), (2, 2, 35, 9), (2, 2, 8, 8)]


def quick(*names):
    """One transform of each kind is enough for the quick suite."""
    marked = [pytest.param(name, marks=[pytest.mark.slow] * (name not in names)) for name in NAMES]
    return pytest.mark.parametrize("name", marked)


def layer_of(name, size=None):
    torch.manual_seed(0)
    if name == "heatmap":
        localizer = HeatmapLocalizer(2, [4], size=8)
        return randomize_heads(SpatialTransformer(localizer, "similarity", size), 0.1).eval()
    is_dense = stn.geometry.create(name).shape is None
    localizer = UNetLocalizer(2, [4]) if is_dense else ConvLocalizer(2, [4], 4, size=8)
    return randomize_heads(SpatialTransformer(localizer, name, size), 0.05).eval()


def smooth(shape):
    return torch.nn.functional.interpolate(torch.rand(*shape[:2], 4, 4), shape[2:], mode="bilinear")


def assert_agrees(run, layer, shapes=SHAPES):
    for images in map(smooth, shapes):
        torch.testing.assert_close(run(images), layer(images), atol=2e-4, rtol=1e-4)


def runner(content):
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: torch.from_numpy(session.run(None, {name: images.numpy()})[0])


def traced_to_onnx(model, example, **options):
    file = io.BytesIO()
    torch.onnx.export(model, (example,), file, dynamo=False, opset_version=18, **options)
    return runner(file.getvalue())


@quick("similarity", "displacement")
def test_onnx_at_any_size(name):
    layer, axes = layer_of(name), {0: "batch", 2: "height", 3: "width"}
    example = (smooth(SHAPES[0]),)
    program = torch.onnx.export(layer, example, dynamic_shapes=(axes,), verbose=False)
    assert_agrees(runner(program.model_proto.SerializeToString()), layer)


@pytest.mark.parametrize("name", NAMES)
def test_tracing_at_any_size(name):
    layer = layer_of(name)
    assert_agrees(torch.jit.trace(layer, smooth(SHAPES[0])), layer)


@pytest.mark.parametrize("name", NAMES)
def test_the_tracing_exporter_at_any_size(name):
    layer, axes = layer_of(name), {"x": {0: "batch", 2: "height", 3: "width"}}
    run = traced_to_onnx(layer, smooth(SHAPES[0]), input_names=["x"], dynamic_axes=axes)
    assert_agrees(run, layer)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "st_cnn"))
        for name in stn.models.names()
    ],
)
def test_the_tracing_exporter_on_the_zoo(name):
    shape = (2, 2, 9, 10, 12) if name == "st_3d" else (2, 2, 24, 94)
    model, images = randomize_heads(stn.models.create(name, 2, shape[2:])).eval(), torch.rand(shape)
    file = io.BytesIO()
    torch.onnx.export(model, (images,), file, dynamo=False, opset_version=20)
    torch.testing.assert_close(runner(file.getvalue())(images), model(images), atol=1e-3, rtol=1e-3)


def test_antialiasing_refuses_a_dynamic_size():
    layer = SpatialTransformer(ConvLocalizer(2, [4]), size=4, antialias=True).eval()
    with pytest.raises(ValueError, match="fixed size to be exported with antialias"):
        torch.export.export(
            layer, (smooth(SHAPES[0]),), dynamic_shapes=({3: torch.export.Dim.AUTO},)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_core_ml_converts(name):
    coremltools = pytest.importorskip("coremltools")
    program = torch.export.export(layer_of(name, 8), (smooth(SHAPES[0]),)).run_decompositions({})
    converted = coremltools.convert(program, convert_to="milinternal")
    assert converted.find_ops(op_type="resample")
    assert converted.functions["main"].outputs[0].shape == (3, 2, 8, 8)


def test_an_accelerated_model_is_scripted_as_before():
    nn = torch.nn
    layers = [nn.ZeroPad2d(1), nn.CircularPad2d(1), nn.ReflectionPad2d(1), nn.MaxPool2d(2)]
    model = nn.Sequential(
        *layers, nn.AvgPool2d(2), nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(2)
    )
    images = torch.rand(2, 1, 12, 14, requires_grad=True)
    expected = model(images)
    torch.testing.assert_close(torch.jit.script(stn.accelerate(model))(images), expected)
    assert "Stn" in model(images).grad_fn.name()
