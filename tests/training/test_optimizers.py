"""Learning rates, their schedules, and the optimizer's state."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stn
from stn.training._config.schema import Optimizer
from stn.training._loop.optimizers import load_moments, lr_factor, make_optimizer
from tests.runs import (
    at_batch,
    read,
    rows,
    run,
)


def test_the_localizer_has_its_own_learning_rate(tmp_path):
    before = {}

    def remember(learner, loss):
        before.update({k: v.clone() for k, v in learner.model.named_parameters()})

    with at_batch(1, remember):
        run(tmp_path, "optimizer.localizer_lr_scale=0", "trainer.max_steps=3")
    after = read(tmp_path)["state_dict"]
    moved = {name for name, value in before.items() if not torch.equal(value, after[name])}
    assert moved and all(name.startswith("classifier.") for name in moved)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1] * 6),
        ("step", [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("cosine", [1, 0.9330, 0.75, 0.5, 0.25, 0.0670]),
        ("one_cycle", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(schedule, expected):
    factors = [lr_factor(Optimizer(schedule=schedule, warmup=0.34), step, 6) for step in range(6)]
    assert factors == pytest.approx(expected, abs=1e-4)


def learning_rates_used(folder, *overrides):
    used = []

    def record_lr(optimizer, *_):
        used.append(optimizer.param_groups[0]["lr"])

    with register_optimizer_step_pre_hook(record_lr):
        run(folder, *overrides)
    return used


def test_the_monitor_logs_the_learning_rate_that_was_used(tmp_path):
    monitor = "callbacks.m._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    used = learning_rates_used(
        tmp_path, monitor, "callbacks.m.logging_interval=step", "trainer.log_every_n_steps=1"
    )
    logged = [row for row in rows(tmp_path / "metrics.csv") if row["lr-AdamW/pg1"]]
    assert {int(row["step"]): float(row["lr-AdamW/pg1"]) for row in logged} == dict(enumerate(used))
    assert used[:2] == pytest.approx([0.0025, 0.005])


class HalveLearningRate(Callback):
    def on_train_epoch_end(self, trainer, learner):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] /= 2


def test_a_callback_may_set_the_learning_rate_only_with_a_constant_schedule(tmp_path):
    option = f"callbacks.own._target_={__name__}.HalveLearningRate"
    used = learning_rates_used(tmp_path / "a", option, "optimizer.schedule=constant")
    assert used[::5] == pytest.approx([0.005, 0.0025, 0.00125])
    with pytest.raises(stn.InputError, match="schedule=constant to let the callback control"):
        run(tmp_path / "b", option)


def test_loaded_moments_get_the_memory_layout_of_the_weights():
    def step(layer, state=None):
        optimizer = make_optimizer(layer, Optimizer(), fused=True)
        if state is not None:
            load_moments(optimizer, state)
        layer.weight.grad = torch.empty_like(layer.weight).copy_(
            torch.arange(54.0).view(3, 2, 3, 3)
        )
        optimizer.step()
        return optimizer.state_dict()["state"]

    plain, other = (nn.Conv2d(2, 3, 3, bias=False) for _ in range(2))
    state = step(plain)
    other.load_state_dict(plain.state_dict())
    step(
        other.to(memory_format=torch.channels_last),
        {0: {k: v.clone() for k, v in state[0].items()}},
    )
    step(plain, state)
    torch.testing.assert_close(other.weight, plain.weight)
