"""Stopping a run with a signal, resuming it, and changing its settings when resuming."""

import json
import signal

import pytest
from torch import nn

from stn import InputError
from stn.training import compose, evaluate, train
from tests.images import clean_folder
from tests.runs import (
    SHORT,
    TINY,
    at_batch,
    image_folder_overrides,
    interrupt,
    read,
    resume,
    rows,
    run,
    same_weights,
    saved_step,
)
from tests.training.interruptions import assert_same_result, crash


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run(folder)


@pytest.mark.parametrize(
    ("number", "batch"),
    [(signal.SIGTERM, 3), (signal.SIGINT, 7), (signal.SIGTERM, 10), (signal.SIGINT, 15)],
    ids=["first epoch", "later epoch", "end of epoch", "last step"],
)
def test_a_signal_saves_and_the_resumed_run_ends_the_same(tmp_path, uninterrupted, number, batch):
    handler = signal.getsignal(number)
    assert interrupt(tmp_path, batch, number=number) == 128 + number
    assert saved_step(tmp_path) == batch and not (tmp_path / "summary.json").exists()
    assert signal.getsignal(number) == handler
    assert_same_result(tmp_path, resume(tmp_path), uninterrupted)


@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.accumulate_grad_batches=2"],
        ["trainer.max_steps=12", "optimizer=sgd"],
        ["trainer.limit_train_batches=4", "trainer.val_check_interval=3"],
        ["trainer.precision=bf16-mixed", "trainer.limit_val_batches=0"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_resume_is_exact_with_other_trainer_settings(tmp_path, overrides):
    expected = run(tmp_path / "whole", *overrides)
    interrupt(tmp_path / "broken", 7, *overrides)
    assert resume(tmp_path / "broken")["test_loss"] == expected["test_loss"]
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_resume_accepts_more_epochs_and_a_new_learning_rate(tmp_path):
    run(tmp_path, "optimizer.schedule=constant", "optimizer.lr=0.005", "trainer.max_epochs=1")
    summary = resume(tmp_path, "trainer.max_epochs=2", "optimizer.lr=0.02")
    logged = rows(tmp_path / "metrics.csv")
    assert summary["train_samples_seen"] == 140
    assert [float(row["lr"]) for row in logged if row["lr"]] == [0.005, 0.02]
    assert [row["step"] for row in logged if row["test_loss"]] == ["10"]


class WithBackbone(nn.Sequential):
    def __init__(self):
        super().__init__()
        # Both layers have the same shapes, so that swapped optimizer states would raise no error.
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d((2, 5)), nn.Flatten())
        self.backbone = nn.Linear(10, 10)
        self.head = nn.Linear(10, 10)


BACKBONE = [*SHORT, f"model={__name__}.WithBackbone", "trainer.max_steps=4"]


@pytest.mark.parametrize(("first", "second"), [("null", 1), (1, "null")])
def test_each_weight_keeps_its_moments_when_the_backbone_is_regrouped(tmp_path, first, second):
    # A scale of 1 and no scale mean the same learning rate, but order the parameters differently.
    run(tmp_path / "whole", base=BACKBONE)
    interrupt(tmp_path / "broken", 2, f"optimizer.backbone_lr_scale={first}", base=BACKBONE)
    resume(tmp_path / "broken", f"optimizer.backbone_lr_scale={second}")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_resume_accepts_a_new_learning_rate_for_the_backbone(tmp_path):
    interrupt(tmp_path, 2, "optimizer.backbone_lr_scale=0.5", base=BACKBONE)
    before = read(tmp_path)["state_dict"]
    resume(tmp_path, "optimizer.backbone_lr_scale=0")
    after = read(tmp_path)["state_dict"]
    moved = {name for name in before if not before[name].equal(after[name])}
    assert moved == {"head.weight", "head.bias"}


def test_an_extended_run_counts_as_unfinished_until_it_ends(tmp_path):
    run(tmp_path, "trainer.max_epochs=1")
    with at_batch(7, crash), pytest.raises(MemoryError):
        resume(tmp_path, "trainer.max_epochs=2", "save.every_steps=1")
    assert json.loads((tmp_path / "summary.json").read_text())["train_steps"] == 5
    assert resume(tmp_path)["train_steps"] == 10


def test_a_one_cycle_run_can_be_extended_from_within_an_epoch(tmp_path):
    run(tmp_path, "trainer.max_steps=3")
    assert resume(tmp_path, "trainer.max_steps=12")["train_samples_seen"] == 140 + 32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "cannot change seed from 0 to 1"),
        ("data.batch_size=8", r"cannot change data\.batch_size"),
        ("model=cnn", "cannot change"),
        ("trainer.max_epochs=1", "cannot be shortened"),
        ("output_dir=elsewhere", "own folder"),
    ],
)
def test_resume_rejects_changes_to_other_settings(uninterrupted, change, message):
    with pytest.raises(InputError, match=message):
        resume(uninterrupted[0], change)


def test_the_first_command_may_be_repeated_with_resume(tmp_path):
    overrides = [*TINY, *image_folder_overrides(clean_folder(tmp_path / "set"))]
    interrupt(tmp_path / "run", 2, base=overrides)
    assert (
        resume(tmp_path / "run", *overrides, f"output_dir={tmp_path / 'run'}")["train_steps"] == 9
    )


def test_data_may_move_but_not_change(tmp_path):
    interrupt(tmp_path / "run", 2, *image_folder_overrides(clean_folder(tmp_path / "set")))
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    (moved / "stripe/00000.png").rename(tmp_path / "away.png")
    with pytest.raises(InputError, match="have changed"):
        resume(tmp_path / "run", f"data.root={moved}")
    (tmp_path / "away.png").rename(moved / "stripe/00000.png")
    assert resume(tmp_path / "run", f"data.root={moved}")["train_steps"] == 9


def test_a_path_like_an_interpolation_stays_literal(tmp_path):
    interrupt(tmp_path / "r${un}", 2, *image_folder_overrides(clean_folder(tmp_path / "a${b}")))
    summary = resume(tmp_path / "r${un}")
    arguments = [f"checkpoint={tmp_path}/r${{un}}", f"output_dir={tmp_path / 'eval'}", "mistakes=0"]
    assert evaluate(compose(arguments, command="eval"))["test_loss"] == summary["test_loss"]


def test_a_finished_run_is_not_tested_again(tmp_path):
    summary = train(compose([*TINY, "trainer.max_steps=1"]) | {"output_dir": tmp_path})
    logged = (tmp_path / "metrics.csv").stat().st_mtime_ns
    assert resume(tmp_path) == summary
    assert (tmp_path / "metrics.csv").stat().st_mtime_ns == logged
