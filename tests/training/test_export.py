import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import stn
import stn.models
from stn import InputError
from stn._checkpoints.format import write_checkpoint
from stn._checkpoints.models import build_model, describe_model
from stn.training import compose, export
from stn.training._commands import export as _export

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

SHAPES = {"st_3d": [1, 12, 12, 12], "registration": [2, 16, 16], "st_backbone": [3, 32, 32]}
SHAPES["pyramid"] = SHAPES["registration"]


def perturb(model):
    """Perturb the localizers, because a wrong export could look right at the identity transform."""
    with torch.no_grad():
        for parameter in stn.nn.localizer_parameters(model):
            parameter += 0.03 * torch.randn_like(parameter)
    return model.eval()


def checkpoint_of(folder, name, shape=None, **options):
    torch.manual_seed(0)
    shape = shape or SHAPES.get(name, [1, 28, 28])
    description = describe_model(
        {"name": name, **options}, shape, 4 if name == "st_keypoints" else 3
    )
    model = build_model(description).eval()
    model(torch.rand(2, *shape))
    content = {"model": description, "task": model.task, "task_state": {}, "input_shape": shape}
    content["task_state"] = (
        {"alphabet": ["a", "b"], "direction": "ltr"} if model.task == "text" else {}
    )
    if model.task == "keypoints":
        model.set_mean_shape(torch.tensor([[-0.5, -0.4], [0.5, 0.6]]))
        content["task_state"] = {"columns": list("abcd"), "mean_shape": [], "spread": 1.0}
        content["task_state"] |= {"frame": None, "units": "pixels", "missing": []}
    content |= {"class_names": ["a", "b", "c"], "preprocessing": {}, "data": {}, "config": {}}
    write_checkpoint(folder / "model.ckpt", content | {"state_dict": perturb(model).state_dict()})
    return stn.load(folder / "model.ckpt"), torch.rand(3, *shape)


def exported(folder, name, *overrides):
    arguments = [f"checkpoint={folder / 'model.ckpt'}", f"output={folder / name}", *overrides]
    return export(compose(arguments, command="export"))


def assert_onnx_matches(path, model, images):
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert "AffineGrid" not in {node.op_type for node in graph.node}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (given,) = session.get_inputs()
    assert isinstance(given.shape[0], str) and given.shape[1:] == list(images.shape[1:])
    (actual,) = session.run(None, {given.name: images.numpy()})
    torch.testing.assert_close(torch.tensor(actual), model(images), atol=2e-4, rtol=1e-4)
    return session


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("st_cnn", [3, 75, 61]),  # sides that its adaptive pools don't divide
        ("st_3d", None),
        *(
            pytest.param(name, None, marks=pytest.mark.slow)
            for name in stn.models.names()
            if name != "st_3d"
        ),
    ],
    ids=str,
)
def test_every_zoo_model_matches_onnxruntime(tmp_path, name, shape):
    model, images = checkpoint_of(tmp_path, name, shape)
    session = assert_onnx_matches(exported(tmp_path, "model.onnx"), model, images)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ["a", "b", "c"]
    assert {path.name for path in tmp_path.iterdir()} == {
        "model.ckpt",
        "model.onnx",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"transform": name} for name in stn.geometry.names()]
    + [{"mode": "bicubic", "padding_mode": "border"}, {"antialias": True, "glimpse_size": 12}],
    ids=str,
)
def test_every_transform_matches_onnxruntime(tmp_path, options):
    model, images = checkpoint_of(tmp_path, "st_cnn", **options)
    assert_onnx_matches(exported(tmp_path, "model.onnx"), model, images)


@pytest.mark.slow
@pytest.mark.parametrize("name", stn.models.names())
def test_every_zoo_model_exports_as_a_program(tmp_path, name):
    model, images = checkpoint_of(tmp_path, name)
    program = torch.export.load(exported(tmp_path, "model.pt2")).module()
    torch.testing.assert_close(program(images), model(images), atol=2e-4, rtol=1e-4)


def test_a_program_runs_without_this_package(tmp_path):
    model, images = checkpoint_of(tmp_path, "tutorial")
    exported(tmp_path, "model.pt2")
    torch.save(images, tmp_path / "in.pt")
    code = (
        "import sys, torch; sys.modules['stn'] = None;"
        "torch.save(torch.export.load('model.pt2').module()(torch.load('in.pt')), 'out.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), model(images), atol=1e-4, rtol=1e-4)


def test_torch_exports_a_users_network_that_holds_our_layers(tmp_path):
    torch.manual_seed(0)
    localizer = nn.Sequential(stn.nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))
    network = nn.Sequential(stn.nn.SpatialTransformer(localizer, features=5), stn.nn.AvgPool2d(2))
    images, path = torch.rand(3, 1, 12, 12), tmp_path / "own.onnx"
    batch = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(perturb(network), (images[:2],), path, dynamic_shapes=batch, verbose=False)
    assert_onnx_matches(path, network, images)


def test_a_file_that_fails_its_check_is_not_written(tmp_path, monkeypatch):
    checkpoint_of(tmp_path, "fcn")
    write = _export._write_program

    def faulty(*arguments):
        program = write(*arguments)
        return lambda images: program(images) + 0.1

    monkeypatch.setattr(_export, "_write_program", faulty)
    (tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(InputError, match="differs from the checkpoint"):
        exported(tmp_path, "model.pt2", "overwrite=true")
    assert (tmp_path / "model.pt2").read_text() == "earlier"


def test_the_reported_difference_is_relative_and_says_so(tmp_path, monkeypatch, caplog):
    checkpoint_of(tmp_path, "fcn")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 3))
    nn.init.constant_(model[2].bias, 1000)

    def off_by_a_half(model, program, path, metadata):
        path.touch()
        return lambda images: model(images) + 0.5

    monkeypatch.setattr(_export, "deployed_model", lambda *_: model)
    monkeypatch.setattr(_export, "_write_program", off_by_a_half)
    with caplog.at_level("INFO", "stn"):
        exported(tmp_path, "model.pt2")
    assert "relative difference from the model is 0.0005" in caplog.text


def test_the_output_and_the_packages_are_checked_first(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"ends in \.onnx or \.pt2"):
        exported(tmp_path, "model.pt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="pip install onnxscript"):
        exported(tmp_path, "model.onnx")


def test_the_opset_is_the_one_asked_for_and_the_input_is_described(tmp_path):
    checkpoint_of(tmp_path, "fcn", [3, 4, 5], widths=[4])
    written = onnx.load(exported(tmp_path, "model.onnx"))
    assert [entry.version for entry in written.opset_import if not entry.domain] == [18]
    about = json.loads({entry.key: entry.value for entry in written.metadata_props}["input"])
    assert [about[key] for key in ("channels", "size", "white")] == ["RGB", [4, 5], 255]
    with pytest.raises(InputError, match="opset"):
        exported(tmp_path, "other.onnx", "opset=30")
    with pytest.raises(InputError, match="the model accepts only the size"):
        exported(tmp_path, "other.onnx", "any_size=true")


@pytest.mark.slow
def test_registration_exports_for_any_size(tmp_path):
    model, _ = checkpoint_of(tmp_path, "registration")
    session = onnxruntime.InferenceSession(exported(tmp_path, "model.onnx", "any_size=true"))
    images = torch.rand(3, 2, 90, 41)
    (actual,) = session.run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.tensor(actual), model(images), atol=1e-3, rtol=0)


def test_weights_that_onnx_cannot_hold_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("stn.training._commands.export._ONNX_BYTES", 1000)
    overrides = ["checkpoint=st_cnn_mnist_r", f"output={tmp_path}/a.onnx"]
    with pytest.raises(stn.InputError, match=r"holds at most 2.1 GB; export to .pt2"):
        export(compose(overrides, command="export"))
