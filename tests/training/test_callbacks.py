"""Callbacks and loggers from a config, with the trackers' real clients on local files."""

import json

import pytest
import torch
from lightning.pytorch import Callback

import stn
from stn.training import compose, evaluate
from tests.runs import interrupt, read, resume, rows, run, same_weights

# No validation can improve by this much, so the run stops after 1 + patience epochs.
STOPS = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=2", "trainer.max_epochs=9"]


class Counter(Callback):
    """Stands for a user's callback, with a state that the weights depend on."""

    def __init__(self, holds=None):
        self.count, self.holds = 0, holds

    def on_train_batch_end(self, trainer, learner, *_):
        self.count += 1
        learner.model.classifier[-1].bias.data[0] += 0.01 * self.count

    def on_validation_epoch_end(self, trainer, learner):
        self.log("count", float(self.count))

    def state_dict(self):
        return {"count": self.count, "more": self if self.holds == "object" else None}

    def load_state_dict(self, state):
        self.count = state["count"]


COUNTS = f"callbacks.mine._target_={Counter.__module__}.Counter"


@pytest.mark.parametrize("batch", [7, 12, 15, 20])
def test_early_stopping_keeps_its_count_across_a_resume(tmp_path, batch):
    interrupt(tmp_path, batch, *STOPS)
    summary = resume(tmp_path)
    assert (summary["train_steps"], summary["stopped_early"]) == (20, True)


def test_a_stopped_run_is_finished_until_its_callbacks_change(tmp_path):
    summary = run(tmp_path, *STOPS, "callbacks.early_stopping.patience=1")
    assert summary["train_steps"] == 10 and resume(tmp_path, "trainer.max_epochs=20") == summary
    assert resume(tmp_path, "callbacks=none", "trainer.max_epochs=3")["train_steps"] == 15


def test_early_stopping_waits_for_min_epochs_across_a_resume(tmp_path):
    interrupt(tmp_path, 12, *STOPS, "callbacks.early_stopping.patience=1", "trainer.min_epochs=4")
    assert resume(tmp_path)["train_steps"] == 20


def test_a_run_that_was_out_of_time_goes_on(tmp_path):
    summary = run(tmp_path, "trainer.max_time={microseconds:1}")
    assert (summary["train_steps"], summary["stopped_early"]) == (1, False)
    assert resume(tmp_path, "trainer.max_time=null")["train_steps"] == 15


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ([], "'val_accuracy', 'mode': 'max'"),
        (["task=regression", "task.headline=mae"], "'val_mae', 'mode': 'min'"),
        (["callbacks.early_stopping.monitor=val_loss"], "'val_loss', 'mode': 'min'"),
    ],
)
def test_early_stopping_watches_in_the_right_direction(tmp_path, overrides, key):
    run(tmp_path, "callbacks=early_stopping", "trainer.max_steps=1", *overrides)
    (state,) = read(tmp_path)["training"]["callbacks"]["callbacks"]
    assert key in state


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("callbacks.early_stopping.monitor=val_acc", "did you mean 'val_accuracy'"),
        ("callbacks.early_stopping.monitor=train_accuracy", "set callbacks.early_stopping.mode"),
        ("callbacks.early_stopping.patiens=1", "did you mean 'callbacks.early_stopping.patience'"),
        ("callbacks.early_stopping.patience=soon", "patience must be an integer"),
        ("callbacks.early_stopping.mode=up", "`mode` can be"),
        ("trainer.limit_val_batches=0", "monitor"),
    ],
)
def test_a_wrong_callback_is_refused_before_any_work(tmp_path, override, message):
    with pytest.raises(stn.InputError, match=message):
        run(tmp_path / "run", "callbacks=early_stopping", override)
    assert not (tmp_path / "run").exists()


def test_the_average_is_what_is_validated_kept_and_tested(tmp_path, monkeypatch):
    biases = []

    def note(self, trainer, learner, *_):
        biases.append(learner.model.classifier[-1].bias.detach().clone())

    monkeypatch.setattr(Counter, "on_train_batch_end", note)
    summary = run(
        tmp_path, "callbacks=ema", "callbacks.ema.decay=0.2", COUNTS, "trainer.max_epochs=1"
    )
    average = biases[0]
    for bias, decay in zip(biases[1:], (1 / 10, 2 / 11, 0.2, 0.2), strict=True):  # it warms up
        average = decay * average + (1 - decay) * bias
    torch.testing.assert_close(stn.load(tmp_path).classifier[-1].bias, average)
    assert not torch.allclose(average, biases[-1])
    overrides = [f"checkpoint={tmp_path}", f"output_dir={tmp_path}/eval", "split=val", "mistakes=0"]
    report = evaluate(compose(overrides, command="eval"))
    assert report["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-6)


@pytest.mark.parametrize("batch", [7, 10])
def test_resume_is_exact_with_callbacks_that_have_state(tmp_path, batch):
    overrides = ["callbacks=[ema,early_stopping]", "callbacks.ema.decay=0.8", COUNTS]
    expected = run(tmp_path / "whole", *overrides)
    interrupt(tmp_path / "cut", batch, *overrides)
    assert resume(tmp_path / "cut")["test_loss"] == expected["test_loss"]
    assert all(same_weights(tmp_path / "whole", tmp_path / "cut", n) for n in ("last", "best"))
    counts = [row["count"] for row in rows(tmp_path / "cut/metrics.csv") if row["count"]]
    assert counts == ["5.0", "10.0", "15.0"]


def test_a_state_that_would_spoil_the_checkpoint_is_refused(tmp_path):
    with pytest.raises(stn.InputError, match=r"state of callbacks\.mine must hold only"):
        run(tmp_path, COUNTS, "callbacks.mine.holds=object")


def test_lightnings_own_checkpoints_stay_apart_from_ours_and_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keep = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,save_last:true,monitor:headline}"
    watch = "callbacks.rate._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    run("run", f"callbacks.keep={keep}", watch, "trainer.max_epochs=1")
    images = torch.rand(2, 1, 42, 42)
    theirs = stn.load("run/callbacks/checkpoints/last.ckpt")
    assert torch.equal(theirs(images), stn.load("run")(images)) and "training" in read("run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_opening_a_checkpoint_imports_no_callback_or_logger(tmp_path, monkeypatch):
    run(tmp_path / "run", COUNTS, "trainer.max_steps=1")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    content, planted = read(tmp_path / "run"), {"_target_": "planted.Thing"}
    content["config"] |= {
        "callbacks": {"a": planted},
        "logger": planted,
        "task": {"name": "planted.T"},
    }
    torch.save(content, tmp_path / "a.ckpt")
    evaluate(compose([f"checkpoint={tmp_path}/a.ckpt", f"output_dir={tmp_path}/e"], command="eval"))
    torch.save(content | {"task": "planted.Task"}, tmp_path / "b.ckpt")
    with pytest.raises(stn.InputError, match=r"allow='planted\.Task'"):
        stn.load(tmp_path / "b.ckpt")
    assert not (tmp_path / "ran").exists()


def validations(folder):
    found = [row for row in rows(folder / "metrics.csv") if row["val_loss"]]
    return [(int(row["step"]), pytest.approx(float(row["val_loss"]))) for row in found]


@pytest.mark.parametrize("switch", ["logger=tensorboard", "tensorboard=true"])
def test_tensorboard(tmp_path, switch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tmp_path, switch, "trainer.max_epochs=2")
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("val_loss")] == validations(
        tmp_path
    )


def test_any_logger_by_its_target(tmp_path):
    run(tmp_path, "logger._target_=lightning.pytorch.loggers.CSVLogger", "trainer.max_epochs=1")
    assert validations(tmp_path / "lightning_logs/version_0")[0][0] == 5


@pytest.mark.slow
def test_mlflow_continues_its_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/store.db")
    interrupt(tmp_path / "run", 7, "logger=mlflow")
    resume(tmp_path / "run", "optimizer.lr=0.001")
    client = mlflow.MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("stn").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "val_loss")
    assert [(point.step, point.value) for point in history] == validations(tmp_path / "run")
    assert (tracked.info.status, tracked.data.params["model/name"]) == ("FINISHED", "st_cnn")


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    wandb = pytest.importorskip("wandb")
    try:
        interrupt(tmp_path / "a", 7, "logger=wandb", "logger.offline=true")
        summary = resume(tmp_path / "a")
        run(tmp_path / "b", "logger=wandb", "logger.offline=true", "trainer.max_steps=1")
    finally:
        wandb.teardown()
    first, second = (sorted(tmp_path.glob(f"{n}/wandb/offline-run-*/*.wandb")) for n in "ab")
    assert len({path.name for path in first}) == 1 and first[0].name != second[0].name
    assert json.dumps(summary["test_loss"])[:8].encode() in first[-1].read_bytes()


def test_a_missing_client_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    with pytest.raises(stn.InputError, match="pip install wandb"):
        run(tmp_path, "logger=wandb")
