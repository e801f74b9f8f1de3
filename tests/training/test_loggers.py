"""Loggers that are configured in `stn train`, using the trackers' real clients on local files."""

import json
import logging

import pytest
from lightning.pytorch.loggers.logger import DummyLogger

import stn
from stn.training._run.trackers import _mlflow_name
from tests.runs import (
    interrupt,
    resume,
    rows,
    run,
)


def validations(folder):
    found = [row for row in rows(folder / "metrics.csv") if row["val_loss"]]
    return [(int(row["step"]), pytest.approx(float(row["val_loss"]))) for row in found]


@pytest.mark.parametrize("switch", ["logger=tensorboard", "tensorboard=true"])
def test_tensorboard_logs_the_validation_loss(tmp_path, switch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tmp_path, switch, "trainer.max_epochs=2")
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("val_loss")] == validations(
        tmp_path
    )


def test_any_logger_can_be_chosen_by_its_target(tmp_path):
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


def test_a_missing_logger_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    with pytest.raises(stn.InputError, match="pip install wandb"):
        run(tmp_path, "logger=wandb")


class FailingLogger(DummyLogger):
    cannot_start = False

    def __init__(self):
        super().__init__()
        if self.cannot_start:
            raise ConnectionError("the run is deleted")

    def log_metrics(self, *args, **kwargs):
        raise ConnectionError("the server is gone")

    finalize = save = log_metrics


def test_a_run_continues_when_its_tracker_fails(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "stn")
    summary = run(tmp_path, f"logger._target_={__name__}.FailingLogger", "trainer.max_epochs=1")
    assert summary["train_steps"] == 5 and caplog.text.count("the server is gone") == 1
    monkeypatch.setattr(FailingLogger, "cannot_start", True)
    assert resume(tmp_path, "trainer.max_epochs=2")["train_steps"] == 10
    assert "the run is deleted). Training goes on without it" in caplog.text


def test_every_column_gets_a_name_of_its_own_in_mlflow():
    from mlflow.utils.validation import _validate_metric_name

    names = [
        f"val_mae/{c}" for c in ("长度", "重量", "a%", "a$", "..", "", "/x", "长" * 99, "长" * 98)
    ]
    plain = list(map(_mlflow_name, names))
    for name in plain:
        _validate_metric_name(name)
    assert len(set(plain)) == len(names) and all(name.isascii() for name in plain)
    assert _mlflow_name("val_mae/length.cm") == "val_mae/length.cm"
