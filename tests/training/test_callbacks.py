"""Callbacks that are configured in `stn train`."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stn
from stn.training import compose, evaluate
from tests.runs import (
    interrupt,
    read,
    resume,
    rows,
    run,
    same_weights,
)

# No validation can improve by this much, so the run stops after 1 + patience epochs.
EARLY_STOPPING = [
    "callbacks=early_stopping",
    "callbacks.early_stopping.min_delta=2",
    "trainer.max_epochs=9",
]


class Counter(Callback):
    """An example of a user's callback. The model's weights depend on its state."""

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


COUNTER = f"callbacks.mine._target_={Counter.__module__}.Counter"


@pytest.mark.parametrize("batch", [7, 12, 15, 20])
def test_early_stopping_keeps_its_count_across_a_resume(tmp_path, batch):
    interrupt(tmp_path, batch, *EARLY_STOPPING)
    summary = resume(tmp_path)
    assert (summary["train_steps"], summary["stopped_early"]) == (20, True)


def test_a_stopped_run_is_finished_until_its_callbacks_change(tmp_path):
    summary = run(tmp_path, *EARLY_STOPPING, "callbacks.early_stopping.patience=1")
    assert summary["train_steps"] == 10 and resume(tmp_path, "trainer.max_epochs=20") == summary
    assert resume(tmp_path, "callbacks=none", "trainer.max_epochs=3")["train_steps"] == 15


def test_early_stopping_waits_for_min_epochs_across_a_resume(tmp_path):
    interrupt(
        tmp_path, 12, *EARLY_STOPPING, "callbacks.early_stopping.patience=1", "trainer.min_epochs=4"
    )
    assert resume(tmp_path)["train_steps"] == 20


def test_a_run_that_hit_its_time_limit_can_be_resumed(tmp_path):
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

    def record_bias(self, trainer, learner, *_):
        biases.append(learner.model.classifier[-1].bias.detach().clone())

    monkeypatch.setattr(Counter, "on_train_batch_end", record_bias)
    summary = run(
        tmp_path, "callbacks=ema", "callbacks.ema.decay=0.2", COUNTER, "trainer.max_epochs=1"
    )
    average = biases[0]
    # The decay is lower in the first steps.
    for bias, decay in zip(biases[1:], (1 / 10, 2 / 11, 0.2, 0.2), strict=True):
        average = decay * average + (1 - decay) * bias
    torch.testing.assert_close(stn.load(tmp_path).classifier[-1].bias, average)
    assert not torch.allclose(average, biases[-1])
    overrides = [f"checkpoint={tmp_path}", f"output_dir={tmp_path}/eval", "split=val", "mistakes=0"]
    report = evaluate(compose(overrides, command="eval"))
    assert report["val_loss"] == pytest.approx(summary["val_loss"], rel=1e-6)


@pytest.mark.parametrize("batch", [7, 10])
def test_resume_is_exact_with_callbacks_that_have_state(tmp_path, batch):
    overrides = ["callbacks=[ema,early_stopping]", "callbacks.ema.decay=0.8", COUNTER]
    expected = run(tmp_path / "whole", *overrides)
    interrupt(tmp_path / "cut", batch, *overrides)
    assert resume(tmp_path / "cut")["test_loss"] == expected["test_loss"]
    assert all(same_weights(tmp_path / "whole", tmp_path / "cut", n) for n in ("last", "best"))
    counts = [row["count"] for row in rows(tmp_path / "cut/metrics.csv") if row["count"]]
    assert counts == ["5.0", "10.0", "15.0"]


def test_a_callback_state_with_arbitrary_objects_is_rejected(tmp_path):
    with pytest.raises(stn.InputError, match=r"state of callbacks\.mine must hold only"):
        run(tmp_path, COUNTER, "callbacks.mine.holds=object")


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
    run(tmp_path / "run", COUNTER, "trainer.max_steps=1")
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


@pytest.mark.parametrize(
    "name", ["StochasticWeightAveraging", "BackboneFinetuning", "BatchSizeFinder"]
)
def test_unsupported_callbacks_are_rejected(tmp_path, name):
    with pytest.raises(stn.InputError, match="in `stn train`"):
        run(tmp_path / "run", f"callbacks.a._target_=lightning.pytorch.callbacks.{name}")
    assert not (tmp_path / "run").exists()


def test_the_average_of_a_short_run_forgets_the_untrained_weights(tmp_path):
    history = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: history.append(optimizer.param_groups[0]["params"][0].clone())
    ):
        run(tmp_path, "callbacks=ema")
    stored = read(tmp_path)
    name = next(
        k
        for k in stored["state_dict"]
        if k.startswith("classifier") and "weight" in k and stored["state_dict"][k].ndim == 1
    )
    average, last = stored["state_dict"][name], stored["training"]["weights"][name]
    assert 0 < (average - last).norm() < 0.1 * (history[0] - last).norm()
