"""Tests CUDA graph capture with a CPU stand-in. tests/cuda/test_training.py uses a real graph."""

import contextlib
import gc
import logging
import random
import types
import warnings

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Timer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stn
from stn.data import distortions
from stn.data.distortions._tape import Tape
from stn.training._loop import capture, graphed
from tests import runs
from tests.training.replayed import ReplayedGraph


@pytest.fixture(autouse=True)
def graph(monkeypatch, caplog):
    monkeypatch.setattr(capture, "CudaGraph", ReplayedGraph)
    monkeypatch.setattr(ReplayedGraph, "replays", 0)
    caplog.set_level(logging.INFO, "stn")


def assert_learns_as_eager(folder, *options, base=runs.TINY):
    eager = runs.run(folder / "eager", *options, "cuda_graph=false", base=base)
    assert not eager["cuda_graph"] and ReplayedGraph.replays == 0
    summary = runs.run(folder / "graph", *options, base=base)
    ours, theirs = (runs.read(folder / name)["state_dict"] for name in ("graph", "eager"))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)
    assert summary["train_samples_seen"] == eager["train_samples_seen"]
    return summary


@pytest.mark.parametrize(
    "options",
    [
        ["model.transform=similarity", "model.penalties.equivariance=1", "model.start=0.8"],
        ["optimizer=sgd", "model.antialias=true", "trainer.gradient_clip_val=0.1"],
        [
            "trainer.gradient_clip_algorithm=value",
            "trainer.gradient_clip_val=0.01",
            "callbacks=ema",
        ],
        [
            "optimizer=muon",
            "model.hidden=32",
            "data.augment={name:rts,shift:2}",
            "optimizer.lr=1e-3",
        ],
        ["data.distortion.name=cluttered", "model.transform=tps", "model.penalties.bending=1"],
    ],
    ids=lambda options: options[0],
)
def test_replays_learn_what_eager_steps_do(tmp_path, options):
    assert assert_learns_as_eager(tmp_path, *options)["cuda_graph"]
    assert ReplayedGraph.replays == 12 - 3  # each epoch has four full batches and a short one


def test_a_graphed_run_resumes_exactly(tmp_path):
    runs.run(tmp_path / "whole")
    runs.interrupt(tmp_path / "cut", 7)
    assert runs.resume(tmp_path / "cut")["cuda_graph"]
    assert runs.same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("name", distortions.names())
def test_distortions_replay_from_a_tape(name):
    distortion, tape = distortions.create(name), Tape()
    count, audit = 2 * distortion.sources, capture.Audit(torch.device("cpu"))
    images, labels = torch.rand(count, 1, 28, 28), torch.arange(count)
    graph = ReplayedGraph(None)
    for watching in (graph.on_side_stream(), audit):
        tape.refill(0)
        with watching:
            distortion(images, labels, tape)
    tape.refill(0)
    outputs = graph.capture(lambda: distortion(images, labels, tape))
    images.uniform_(), tape.refill(1), graph.replay()
    torch.testing.assert_close(outputs, distortion(images, labels, torch.manual_seed(1)))
    assert audit.fault is None


@pytest.mark.parametrize("name", stn.models.names())
def test_no_model_waits_or_uploads(name):
    if name == "st_backbone":
        pytest.importorskip("torchvision")
    channels = 2 if name in ("registration", "pyramid") else 1
    size = (16, 16, 16) if "3d" in name or "volume" in name else (32, 32)
    model, images = stn.models.create(name, channels, size, 4), torch.rand(2, channels, *size)
    audit = capture.Audit(torch.device("cpu"))
    for watching in (ReplayedGraph(None).on_side_stream(), audit):
        with watching, stn.nn.record(model) as steps:
            (model(images).sum() + stn.nn.penalty(steps)).backward()
    assert audit.fault is None


class Waits(runs.OwnNet):
    def forward(self, images):
        return super().forward(images / images.max().item())


class Uploads(runs.OwnNet):
    def forward(self, images):
        return super().forward(images * torch.tensor([2.0], device=images.device))


class Varies(runs.OwnNet):
    def forward(self, images):
        return super().forward(images) * 3 ** (10 * random.random())


@pytest.mark.parametrize(
    ("model", "reason"),
    [("Waits", "waits for the GPU"), ("Uploads", "copies between"), ("Varies", "replay differed")],
)
def test_the_error_names_what_a_replay_would_get_wrong(tmp_path, model, reason):
    random.seed(0)
    with pytest.raises(stn.InputError, match=reason):
        runs.run(tmp_path, f"model={__name__}.{model}", "cuda_graph=true", base=runs.SHORT)


def test_auto_goes_on_eagerly_after_a_failed_capture(tmp_path, monkeypatch, caplog):
    def fail(self, step):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(ReplayedGraph, "capture", fail)
    assert not assert_learns_as_eager(tmp_path)["cuda_graph"]
    assert "not captured as a CUDA graph: operation not permitted" in caplog.text


@pytest.mark.parametrize("kind", ["weights", "running_var", "exp_avg_sq", "step"])
def test_a_replay_that_spoils_any_state_is_dropped(tmp_path, monkeypatch, caplog, kind):
    compare, replay = graphed.GraphedStep._compare, ReplayedGraph.replay

    def compare_a_faulty_replay(step, batch):
        def faulty(self):
            replay(self)
            step._state()[kind][0].data.add_(float("nan") if kind == "weights" else 50)

        monkeypatch.setattr(ReplayedGraph, "replay", faulty)
        return compare(step, batch)

    monkeypatch.setattr(graphed.GraphedStep, "_compare", compare_a_faulty_replay)
    assert not assert_learns_as_eager(tmp_path, "trainer.max_steps=6")["cuda_graph"]
    assert f"differed from an eager step in: {kind}" in caplog.text


@pytest.mark.parametrize(
    ("method", "result", "reason"),
    [
        ("memory_fraction", 0.3, "so much of the GPU's memory"),
        ("recording_syncs", contextlib.nullcontext(["a.py, line 1, waits"]), "a.py, line 1, waits"),
    ],
)
def test_a_large_or_waiting_step_is_not_captured(
    tmp_path, monkeypatch, caplog, method, result, reason
):
    monkeypatch.setattr(ReplayedGraph, method, lambda _: result)
    monkeypatch.setattr(ReplayedGraph, "capture", None)
    assert not runs.run(tmp_path, "trainer.max_steps=6")["cuda_graph"] and reason in caplog.text


def test_validation_takes_the_graphs_memory_if_it_must(tmp_path, monkeypatch, caplog):
    forward = stn.models._parts.Classifier.forward

    def needs_room(self, images):
        if not self.training and ReplayedGraph.replays and "needs its memory" not in caplog.text:
            raise torch.OutOfMemoryError
        return forward(self, images)

    monkeypatch.setattr(stn.models._parts.Classifier, "forward", needs_room)
    assert not assert_learns_as_eager(tmp_path)["cuda_graph"] and ReplayedGraph.replays == 1


def test_the_optimizer_is_capturable_in_the_capture_alone(tmp_path):
    seen = []

    def note(optimizer, *_):
        seen.append(optimizer.param_groups[0]["capturable"])

    with register_optimizer_step_pre_hook(note):
        assert runs.run(tmp_path, "trainer.max_steps=6")["cuda_graph"]
    assert seen.count(True) == 1 < len(seen)


class Freezes(Callback):
    def on_train_epoch_end(self, trainer, learner):
        learner.model.transformer.requires_grad_(False)


def test_a_callback_that_freezes_a_layer_takes_effect(tmp_path):
    summary = assert_learns_as_eager(tmp_path, f"callbacks.own._target_={__name__}.Freezes")
    assert not summary["cuda_graph"]


@pytest.fixture
def real_graph(monkeypatch):
    """Return stn's CudaGraph, with stubs for the parts of torch.cuda that it uses."""
    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: types.SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(capture.CudaGraph, "on_side_stream", ReplayedGraph.on_side_stream)
    generator = types.SimpleNamespace(state="sound")
    generator.clone_state = lambda: generator.state
    generator.graphsafe_set_state = lambda state: setattr(generator, "state", state)
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    return capture.CudaGraph(torch.device("cuda", 0))


def test_a_failed_capture_leaves_the_generator_and_the_collector_working(real_graph):
    def step():
        assert not gc.isenabled()
        torch.cuda.default_generators[0].state = "capturing"
        raise RuntimeError("planted")

    with pytest.raises(RuntimeError, match="planted"):
        real_graph.capture(step)
    assert torch.cuda.default_generators[0].state == "sound" and gc.isenabled()


def test_torchs_own_report_of_a_wait_is_noted(real_graph, monkeypatch):
    modes = [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with real_graph.recording_syncs() as waits:
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert modes == [0, "warn", 0] and len(waits) == 1 and __file__ in waits[0]


def Hooks():
    """Return a Lightning callback that is normally safe, but here adds a hook to the model."""
    callback = Timer()
    callback.on_fit_start = lambda _, learner: learner.model.register_forward_hook(lambda *_: None)
    return callback


class Looks(Callback):
    def on_after_backward(self, trainer, learner):
        assert next(learner.parameters()).grad is not None


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("trainer.accumulate_grad_batches=2", "accumulates"),
        (f"callbacks.own._target_={__name__}.Looks", "a callback looks"),
        ("model=tests.runs.OwnNet", "skip what OwnNet does"),
        (f"callbacks.own._target_={__name__}.Hooks", "a replay runs no Python"),
    ],
)
def test_auto_logs_why_the_step_is_not_captured(tmp_path, caplog, option, reason):
    summary = runs.run(tmp_path, option, "trainer.max_steps=5", base=runs.SHORT)
    assert not summary["cuda_graph"] and reason in caplog.text


def test_requiring_a_graph_on_a_cpu_is_an_error(tmp_path, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(stn.InputError, match="NVIDIA GPU"):
        runs.run(tmp_path, "cuda_graph=true")
