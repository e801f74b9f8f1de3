"""A setting or a callback that is accepted takes effect."""

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import stn
from stn.training import compose
from stn.training._config.schema import Optimizer
from stn.training._loop.optimizers import load_moments, make_optimizer
from stn.training._run.trackers import _mlflow_name
from tests import runs


def rates_used(folder, *overrides):
    used = []

    def note(optimizer, *_):
        used.append(optimizer.param_groups[0]["lr"])

    with register_optimizer_step_pre_hook(note):
        runs.run(folder, *overrides)
    return used


def test_the_rate_monitor_logs_the_rate_that_was_used(tmp_path):
    monitor = "callbacks.m._target_=lightning.pytorch.callbacks.LearningRateMonitor"
    used = rates_used(
        tmp_path, monitor, "callbacks.m.logging_interval=step", "trainer.log_every_n_steps=1"
    )
    rows = [row for row in runs.rows(tmp_path / "metrics.csv") if row["lr-AdamW/pg1"]]
    assert {int(row["step"]): float(row["lr-AdamW/pg1"]) for row in rows} == dict(enumerate(used))
    assert used[:2] == pytest.approx([0.0025, 0.005])


class Halves(Callback):
    def on_train_epoch_end(self, trainer, learner):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] /= 2


def test_a_callbacks_rate_is_used_or_refused(tmp_path):
    option = f"callbacks.own._target_={__name__}.Halves"
    used = rates_used(tmp_path / "a", option, "optimizer.schedule=constant")
    assert used[::5] == pytest.approx([0.005, 0.0025, 0.00125])
    with pytest.raises(stn.InputError, match="schedule=constant leaves the rate to it"):
        runs.run(tmp_path / "b", option)


@pytest.mark.parametrize(
    "name", ["StochasticWeightAveraging", "BackboneFinetuning", "BatchSizeFinder"]
)
def test_callbacks_that_could_not_act_are_refused(tmp_path, name):
    with pytest.raises(stn.InputError, match="in `stn train`"):
        runs.run(tmp_path / "run", f"callbacks.a._target_=lightning.pytorch.callbacks.{name}")
    assert not (tmp_path / "run").exists()


def test_the_average_of_a_short_run_forgets_the_untrained_weights(tmp_path):
    history = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: history.append(optimizer.param_groups[0]["params"][0].clone())
    ):
        runs.run(tmp_path, "callbacks=ema")
    stored = runs.read(tmp_path)
    name = next(
        k
        for k in stored["state_dict"]
        if k.startswith("classifier") and "weight" in k and stored["state_dict"][k].ndim == 1
    )
    average, last = stored["state_dict"][name], stored["training"]["weights"][name]
    assert 0 < (average - last).norm() < 0.1 * (history[0] - last).norm()


def test_moments_from_another_layout_follow_the_weights():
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


@pytest.mark.parametrize(
    "override",
    ["model.widths=" + "[" * 2000 + "]" * 2000, "a." * 2000 + "b=1", "input=" + "${" * 2000],
    ids=["list", "key", "interpolation"],
)
def test_an_override_that_is_nested_too_deep_is_refused(override):
    with pytest.raises(stn.InputError, match="nested more than 32 deep"):
        compose([override])


def test_so_is_a_file(tmp_path):
    (tmp_path / "deep.yaml").write_text("a: " + "[" * 2000 + "]" * 2000)
    with pytest.raises(stn.InputError, match="nested more than 32 deep"):
        compose(config_dir=tmp_path, config_name="deep")
