"""Short training runs, in plain torch and, if Lightning and Hydra are installed, `stn train`."""

import pytest
import torch
import torch.nn.functional as F

import stn
from stn.backends import call_path
from stn.data import distortions
from stn.functional._report import report
from tests.cuda.workloads import deterministic
from tests.images import clean_folder, opened


def losses(device, steps, **autocast):
    digits, rts = opened(name="mnist_sample"), distortions.create("rts", degrees=15, shift=2)
    generator = torch.manual_seed(0)
    model = stn.models.create("st_fcn", in_channels=1, image_size=28, num_classes=10).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for batch in torch.arange(32 * steps).split(32):
        images, labels = (
            digits.images[batch].to(device) / 255,
            torch.from_numpy(digits.parts[0].samples.values.items)[batch].to(device),
        )
        with torch.autocast(device.type, **autocast):
            inputs, targets = rts(images, labels, generator)
            loss = F.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.slow  # slow on the emulator
@pytest.mark.parametrize("mixed", [False, True])
def test_a_transformer_network_learns(gpu, mixed):
    history = list(losses(gpu, 150, dtype=torch.bfloat16, enabled=mixed))
    assert sum(history[-20:]) / 20 < 1.2  # random guessing gives a loss of 2.3


@pytest.mark.slow
def test_a_deterministic_run_repeats(gpu):
    with deterministic():
        assert list(losses(gpu, 10, enabled=False)) == list(losses(gpu, 10, enabled=False))


def test_the_doctor_reports_no_problem(gpu):
    assert [check for check in report() if not check.ok] == []


@pytest.fixture
def runs():
    pytest.importorskip("hydra"), pytest.importorskip("lightning")
    from tests import runs

    yield runs
    torch.use_deterministic_algorithms(False)  # Lightning doesn't restore this setting


@pytest.mark.default_backend
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_the_trainer_in_each_precision(device, runs, tmp_path, precision):
    options = [f"trainer.accelerator={device.type}", "trainer.devices=1", "data.limit=800"]
    options += ["data.distortion=null", "optimizer.lr=0.01", "model.dropout=0"]
    summary = runs.run(tmp_path, *options, f"trainer.precision={precision}")
    weights = runs.read(tmp_path)["state_dict"].values()
    assert summary["cuda_graph"] == (device.type == "cuda" and precision != "16-mixed")
    assert summary["backend"] == stn.backend(device)
    assert summary["call_path"] == call_path(device).name
    assert summary["test_accuracy"] > 0.3 and all(w.isfinite().all() for w in weights)


@pytest.mark.default_backend
def test_a_resumed_run_is_exact(device, runs, tmp_path):
    options = [
        f"trainer.accelerator={device.type}",
        "trainer.devices=1",
        "trainer.deterministic=true",
    ]
    runs.run(tmp_path / "whole", *options)
    runs.interrupt(tmp_path / "cut", 7, *options)
    runs.resume(tmp_path / "cut")
    assert runs.same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.default_backend
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_a_captured_step_learns_what_an_eager_one_does(device, runs, tmp_path, optimizer):
    if device.type != "cuda":
        pytest.skip("tests/training/test_graph.py has a stand-in for the graph")
    options = ["trainer.accelerator=cuda", "trainer.deterministic=true", f"optimizer={optimizer}"]
    for graph in ("true", "false"):
        runs.run(tmp_path / graph, *options, "optimizer.lr=1e-3", f"cuda_graph={graph}")
    weights = [runs.read(tmp_path / graph)["state_dict"] for graph in ("true", "false")]
    torch.testing.assert_close(*weights, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.default_backend
def test_photographs_are_learned_with_suggested_settings_and_by_stn_choose(device, runs, tmp_path):
    from stn.training import choose, compose, train

    root = f"data.root={clean_folder(tmp_path / 'images', per_class=16)}"
    options = ["data=image_folder", root, f"trainer.accelerator={device.type}", "pictures=false"]
    trained = train(compose([*options, f"output_dir={tmp_path}/trained"]))
    options = [root, "backbones=[]", f"device={device.type}", f"output_dir={tmp_path}/chosen"]
    for summary in (trained, choose(compose(options, command="choose"))):
        assert summary["backend"] == stn.backend(device) and summary["test_accuracy"] == 1
