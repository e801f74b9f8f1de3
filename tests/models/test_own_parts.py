"""A model's transform or localizer can be the user's own class, named in a config."""

import math
import sys

import numpy as np
import pytest
import torch

import stn
from stn import models
from stn.cli import main
from stn.training import compose, evaluate
from tests import runs
from tests.models import own_parts
from tests.models.own_parts import Pixelwise, Zoom
from tests.models.test_zoo import build

ZOOM, PIXELWISE, LAZY = (f"{own_parts.__name__}.{name}" for name in ("Zoom", "Pixelwise", "lazy"))
OWN = [
    *(f"model.transform={ZOOM}", "model.transform_options.gain=2"),
    *(f"model.localizer={LAZY}", "model.localizer_options.width=5"),
]


def models_with(option):
    return [name for name in models.names() if option in models.options(name)]


@pytest.mark.parametrize("name", models_with("transform"))
def test_every_model_applies_the_users_transform_with_its_options(name):
    model, images = build(name, transform=ZOOM, transform_options={"gain": 3.0})
    for layer in model.modules():
        if isinstance(layer, stn.nn.SpatialTransformer):
            layer.head.linear.bias.data.fill_(0.1)
    with stn.nn.record(model) as steps:
        model(images)
    points = torch.rand(3, 4, images.dim() - 2)
    torch.testing.assert_close(steps[-1].update.to_input(points), points * math.exp(0.3))


@pytest.mark.parametrize("name", models_with("localizer_options"))
def test_every_model_trains_the_users_localizer(name):
    model, images = build(name, localizer=PIXELWISE, localizer_options={"width": 5})
    (localizer,) = (module for module in model.modules() if isinstance(module, Pixelwise))
    assert localizer[0].weight.shape[:2] == (5, 2) and localizer.training
    for parameter in stn.nn.localizer_parameters(model):
        parameter.data.normal_(0, 0.1)
    model(images).square().sum().backward()
    assert localizer[0].weight.grad.any()


def test_only_models_without_a_single_localizer_lack_its_options():
    lacking = set(models.names()) - set(models_with("localizer_options"))
    assert lacking == {"fcn", "cnn", "pyramid"}


def test_a_dense_transform_keeps_the_users_localizer_and_refine_takes_a_class():
    model, images = build("st_cnn", transform="displacement", localizer=Pixelwise, refine=Zoom)
    with stn.nn.record(model) as steps:
        model(images)
    assert isinstance(steps[0].layer.localizer, Pixelwise)
    assert isinstance(steps[1].layer.transform, Zoom)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "Zoom"}, "Unknown transform 'Zoom'.*dotted name"),
        ({"localizer": "cnov"}, "Did you mean 'conv'.*dotted name"),
        ({"transform": "no_such_module.Zoom"}, "PYTHONPATH"),
        ({"transform": PIXELWISE}, "must give a stn.geometry.Transform"),
        ({"transform": ZOOM, "transform_options": {"gian": 1}}, "Did you mean 'gain'"),
        ({"transform": ZOOM, "transform_options": {"ndim": 3}}, "comes from the input"),
        ({"transform": ZOOM, "transform_options": 3}, "must be a dict"),
        ({"transform": own_parts.flat_zoom, "size": (8, 8, 8)}, "has ndim=2"),
        ({"localizer": LAZY}, "'width'; set it in localizer_options"),
        ({"localizer": "torch.nn.Linear"}, "set it in localizer_options"),
        ({"localizer": "torch.nn.Flatten", "localizer_options": {"start_dim": 0}}, "must return"),
        ({"localizer_options": {"width": 3}}, "only for your own localizer"),
    ],
)
def test_a_wrong_part_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        build("st_cnn", **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_parts")
    return folder, runs.run(folder, *OWN)


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(trained, tmp_path, monkeypatch):
    runs.interrupt(tmp_path / "run", 7, *OWN)
    assert compose([f"resume={tmp_path / 'run'}"])["model"]["transform"] == ZOOM
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_user"))
    with pytest.raises(stn.InputError, match=rf"allow=\[{ZOOM},{LAZY}\]"):
        runs.resume(tmp_path / "run")
    runs.resume(tmp_path / "run", f"allow=[{ZOOM},{LAZY}]")
    assert runs.same_weights(trained[0], tmp_path / "run")


@pytest.mark.slow
def test_the_commands_need_allow_and_reproduce_the_run(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, summary = trained
    with pytest.raises(stn.InputError, match=r"model\.localizer") as error:
        stn.load(folder, allow=Zoom)
    allow = str(error.value).rpartition("pass ")[2]
    model = stn.load(folder, allow=[Zoom, LAZY])
    assert model.transformer.transform.gain == 2
    images = torch.rand(3, *model.input_shape)
    np.save("images.npy", images.numpy())
    for command in (["eval"], ["predict", "input=images.npy"], ["export", "output=a.pt2"]):
        assert main([*command, f"checkpoint={folder}"]) == 1 and allow in capsys.readouterr().err
    assert main(["predict", f"checkpoint={folder}", "input=images.npy", "output=a.csv", allow]) == 0
    labels = [int(row["label"]) for row in runs.rows("a.csv")]
    assert labels == model(images).argmax(1).tolist()
    report = evaluate(compose([f"checkpoint={folder}", allow], command="eval"))
    assert report["test_loss"] == pytest.approx(summary["test_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("output", ["model.pt2", "model.onnx"])
def test_export(trained, tmp_path, output):
    if output.endswith("onnx"):
        pytest.importorskip("onnxruntime")
    # The command compares the exported model with the original.
    arguments = [f"checkpoint={trained[0]}", f"output={tmp_path / output}"]
    assert main(["export", *arguments, f"allow=[{ZOOM},{LAZY}]"]) == 0


def test_fine_tuning_needs_allow_even_if_the_path_holds_the_name(trained, tmp_path):
    (tmp_path / ZOOM).symlink_to(trained[0])
    with pytest.raises(stn.InputError, match=rf"allow=\[{ZOOM},{LAZY}\]"):
        compose([f"init={tmp_path / ZOOM}"])
    model = compose([f"init={trained[0]}", f"allow=[{ZOOM},{LAZY}]"])["model"]
    assert (model["transform"], model["localizer_options"]) == (ZOOM, {"width": 5})


@pytest.mark.parametrize("key", ["transform", "refine", "localizer"])
def test_a_checkpoint_imports_no_part_that_is_not_allowed(trained, tmp_path, monkeypatch, key):
    (tmp_path / "stranger.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = runs.read(trained[0])
    checkpoint["model"]["options"][key] = "stranger.Part"
    torch.save(checkpoint, tmp_path / "edited.ckpt")
    with pytest.raises(stn.InputError, match=f"model.{key} is 'stranger.Part'"):
        stn.load(tmp_path / "edited.ckpt", allow=[ZOOM, LAZY])
    assert "stranger" not in sys.modules


def test_a_part_that_the_users_model_passes_on_needs_allow_too(tmp_path):
    name = f"{own_parts.__name__}.wrapped_model"
    runs.run(tmp_path, f"model={name}", OWN[0], "trainer.max_steps=1", base=runs.SHORT)
    checkpoint = runs.read(tmp_path)
    checkpoint["model"]["options"]["transform"] = "earlier_module.Zoom"
    torch.save(checkpoint, tmp_path / "moved.ckpt")
    with pytest.raises(stn.InputError, match=r"model\.transform"):
        stn.load(tmp_path / "moved.ckpt", allow=name)
    model = stn.load(tmp_path / "moved.ckpt", allow=[name, Zoom])
    assert isinstance(model.transformer.transform, Zoom)


def test_a_sweep_reports_a_wrong_name_before_its_first_job(tmp_path, capsys):
    sweep = ["train", "-m", *runs.TINY, f"model.transform=affine,{ZOOM}m"]
    assert main([*sweep, f"output_dir={tmp_path / 'sweep'}"]) == 1
    assert f"did you mean '{ZOOM}'" in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()
