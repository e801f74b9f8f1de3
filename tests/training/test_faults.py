"""Signals, crashes, full disks and divergence, and resuming after them."""

import json
import multiprocessing
import os
import random
import resource
import signal
import time

import psutil
import pytest
import torch

import stn
from stn import InputError
from stn.training import compose, evaluate
from tests.images import clean_folder
from tests.runs import (
    QUIET,
    SMALL_MODEL,
    TINY,
    at_batch,
    finish,
    interrupt,
    own_files,
    read,
    resume,
    rows,
    run,
    same_weights,
    saved_step,
    started,
    wait_until,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run(folder)


def validations(folder):
    return [
        (row["step"], row["epoch"], row["val_loss"])
        for row in rows(folder / "metrics.csv")
        if row["val_loss"]
    ]


def assert_ends_alike(folder, summary, unbroken):
    assert same_weights(folder, unbroken[0]) and same_weights(folder, unbroken[0], "best")
    assert validations(folder) == validations(unbroken[0])
    for key in ("test_loss", "best_step", "train_samples_seen"):
        assert summary[key] == unbroken[1][key]


@pytest.mark.parametrize(
    ("number", "batch"),
    [(signal.SIGTERM, 3), (signal.SIGINT, 7), (signal.SIGTERM, 10), (signal.SIGINT, 15)],
    ids=["first epoch", "later epoch", "end of epoch", "last step"],
)
def test_a_signal_saves_and_the_resumed_run_ends_the_same(tmp_path, unbroken, number, batch):
    handler = signal.getsignal(number)
    assert interrupt(tmp_path, batch, number=number) == 128 + number
    assert saved_step(tmp_path) == batch and not (tmp_path / "summary.json").exists()
    assert signal.getsignal(number) == handler
    assert_ends_alike(tmp_path, resume(tmp_path), unbroken)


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


def crash(*_):
    raise MemoryError


@pytest.mark.parametrize(("batch", "saved"), [(2, 0), (9, 8)])
def test_a_crash_loses_only_the_steps_since_the_last_save(tmp_path, unbroken, batch, saved):
    with at_batch(batch, crash), pytest.raises(MemoryError):
        run(tmp_path, "save.every_steps=4", "trainer.log_every_n_steps=1")
    assert saved_step(tmp_path) == saved
    with open(tmp_path / "metrics.csv", "a") as file:
        file.write("1")  # half a row
    (tmp_path / "checkpoints/stn-0123abcd-1-0123abcd.partial").write_bytes(b"half a checkpoint")
    assert_ends_alike(tmp_path, resume(tmp_path), unbroken)
    logged = [int(row["step"]) for row in rows(tmp_path / "metrics.csv") if row["train_loss"]]
    assert logged == list(range(1, 16))
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {
        "best.ckpt",
        "last.ckpt",
        "run.lock",
    }


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, unbroken, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_batch(7, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1])))
    try:
        with fill, pytest.raises(OSError, match=r"cannot write .*\.ckpt"):
            run(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_step(tmp_path) == 5
    assert_ends_alike(tmp_path, resume(tmp_path), unbroken)


def poison_gradient(learner, loss):
    weight = learner.model.classifier[-1].weight
    return loss + (weight - weight.detach()).abs().sqrt().sum()  # 0, with a gradient of NaN


@pytest.mark.parametrize("every_steps", ["null", "1"])
@pytest.mark.parametrize("poison", [lambda learner, loss: loss * torch.nan, poison_gradient])
def test_divergence_stops_the_run_and_keeps_a_good_checkpoint(tmp_path, poison, every_steps):
    with at_batch(8, poison), pytest.raises(InputError, match=r"nan|not finite"):
        run(tmp_path, f"save.every_steps={every_steps}")
    assert saved_step(tmp_path) == (5 if every_steps == "null" else 7)
    for name in ("last", "best"):
        assert all(value.isfinite().all() for value in read(tmp_path, name)["state_dict"].values())
    assert not (tmp_path / "summary.json").exists()


def test_resume_without_a_checkpoint_does_not_start_afresh(tmp_path):
    with pytest.raises(InputError, match=r"nothing to resume.*last\.ckpt"):
        resume(tmp_path)


def test_more_epochs_and_a_new_rate_are_honored(tmp_path):
    run(tmp_path, "optimizer.schedule=constant", "optimizer.lr=0.005", "trainer.max_epochs=1")
    summary = resume(tmp_path, "trainer.max_epochs=2", "optimizer.lr=0.02")
    logged = rows(tmp_path / "metrics.csv")
    assert summary["train_samples_seen"] == 140
    assert [float(row["lr"]) for row in logged if row["lr"]] == [0.005, 0.02]
    assert [row["step"] for row in logged if row["test_loss"]] == ["10"]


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
        ("trainer.max_epochs=1", "cannot be cut"),
        ("output_dir=elsewhere", "own folder"),
    ],
)
def test_other_changes_are_refused(unbroken, change, message):
    with pytest.raises(InputError, match=message):
        resume(unbroken[0], change)


def test_the_first_command_may_be_repeated_with_resume(tmp_path):
    overrides = [*TINY, *own_files(clean_folder(tmp_path / "set"))]
    interrupt(tmp_path / "run", 2, base=overrides)
    assert (
        resume(tmp_path / "run", *overrides, f"output_dir={tmp_path / 'run'}")["train_steps"] == 9
    )


def test_data_may_move_but_not_change(tmp_path):
    interrupt(tmp_path / "run", 2, *own_files(clean_folder(tmp_path / "set")))
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    (moved / "stripe/00000.png").rename(tmp_path / "away.png")
    with pytest.raises(InputError, match="have changed"):
        resume(tmp_path / "run", f"data.root={moved}")
    (tmp_path / "away.png").rename(moved / "stripe/00000.png")
    assert resume(tmp_path / "run", f"data.root={moved}")["train_steps"] == 9


@pytest.mark.parametrize("batch", [0, 1], ids=["before any checkpoint", "before any step is kept"])
def test_the_corrected_command_may_reuse_the_folder(tmp_path, unbroken, monkeypatch, batch):
    with monkeypatch.context() as patch, at_batch(batch, crash), pytest.raises(MemoryError):
        if batch == 0:
            patch.setattr("stn.training._run.saving.write_checkpoint", crash)
        run(tmp_path, "seed=3")
    assert saved_step(tmp_path) == batch - 1
    assert_ends_alike(tmp_path, run(tmp_path), unbroken)


def test_a_folder_with_a_config_of_the_users_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="already holds"):
        run(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 99)])
def test_a_run_that_has_lost_its_best_checkpoint_finishes(tmp_path, caplog, lose, epochs):
    def spoil(learner, loss):
        learner.model.classifier[-1].bias.data[0] = 1000

    run(tmp_path, "trainer.max_epochs=1")
    lose(tmp_path / "checkpoints/best.ckpt")
    (tmp_path / "summary.json").unlink()
    with at_batch(10, spoil):
        summary = resume(tmp_path, f"trainer.max_epochs={epochs}")
    assert summary["best_step"] == read(tmp_path, "best")["global_step"] == 5 * epochs
    assert "best.ckpt is" in caplog.text and (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("text", ["", "{}", "[]"])
def test_a_damaged_summary_is_made_again(tmp_path, caplog, text):
    expected = run(tmp_path, "trainer.max_steps=2")
    (tmp_path / "summary.json").write_text(text)
    assert resume(tmp_path) == expected and "summary.json is damaged" in caplog.text


@pytest.mark.parametrize("junk", [b"x,y,z\n", b"\xff\0\0\n", b",3\n"])
def test_a_damaged_metrics_file_is_named_and_nothing_is_lost(tmp_path, junk):
    run(tmp_path, "trainer.max_epochs=1")
    with open(tmp_path / "metrics.csv", "ab") as file:
        file.write(junk)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(InputError, match=r"metrics\.csv is damaged at line 6"):
        resume(tmp_path, "trainer.max_epochs=2")
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}


def test_a_path_like_an_interpolation_stays_literal(tmp_path):
    interrupt(tmp_path / "r${un}", 2, *own_files(clean_folder(tmp_path / "a${b}")))
    summary = resume(tmp_path / "r${un}")
    arguments = [f"checkpoint={tmp_path}/r${{un}}", f"output_dir={tmp_path / 'eval'}", "mistakes=0"]
    assert evaluate(compose(arguments, command="eval"))["test_loss"] == summary["test_loss"]


def streamed(root):
    return [*SMALL_MODEL, *QUIET, *own_files(clean_folder(root, 30)), "data.cache_mb=0"]


def test_sigterm_to_the_trainer_and_its_workers_at_once(tmp_path):
    overrides, folder, log = streamed(tmp_path / "set"), tmp_path / "run", tmp_path / "log"
    endless = ["trainer.max_epochs=1000", f"output_dir={folder}"]
    with started("train", *overrides, *endless, log=log) as process:
        wait_until(lambda: saved_step(folder) > 0, process, log)
        workers = psutil.Process(process.pid).children()
        for each in (*workers, process):
            each.terminate()
        assert process.wait(60) == 143, log.read_text()
    assert len(workers) >= 2 and not psutil.wait_procs(workers, 10)[1]
    last = [row for row in rows(folder / "metrics.csv") if row["train_loss"]][-1]
    assert saved_step(folder) == int(last["step"]) and "Traceback" not in log.read_text()


def test_a_killed_worker_is_named(tmp_path):
    before = set(multiprocessing.active_children())

    def kill(*_):
        (set(multiprocessing.active_children()) - before).pop().kill()

    with at_batch(2, kill), pytest.raises(InputError, match="reads the data has died"):
        run(tmp_path / "run", base=streamed(tmp_path / "set"))


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_nothing(tmp_path):
    # Saving at every step makes it likely that kills fall inside a write.
    overrides = [*TINY, "trainer.max_epochs=40", "save.every_steps=1", "pictures=true"]
    folder, log, moments = tmp_path / "killed", tmp_path / "log", random.Random(0)
    arguments, step = [*overrides, f"output_dir={folder}"], -1
    for kill in range(20):
        with started("train", *arguments, log=log) as process:
            if kill % 4 == 3:  # while the resumed run rewrites its config and metrics
                wait_until(lambda: log.read_text().count("Run folder") > kill, process, log)
                time.sleep(moments.uniform(0, 0.03))
            else:
                wait_until(lambda: saved_step(folder) > step, process, log)
                time.sleep(moments.uniform(0, 0.15))
            process.kill()
            assert process.wait() == -signal.SIGKILL
        assert saved_step(folder) >= step
        arguments, step = [f"resume={folder}"], saved_step(folder)
        stn.load(folder)
    finish("train", *arguments, log=log)
    summary = run(tmp_path / "whole", "save.every_steps=null", "pictures=false", base=overrides)
    assert_ends_alike(folder, resume(folder), (tmp_path / "whole", summary))
