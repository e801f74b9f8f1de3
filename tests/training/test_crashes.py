"""Runs that end in a crash, a full disk, divergence or a killed process."""

import multiprocessing
import random
import resource
import signal
import time

import psutil
import pytest
import torch

import stn
from stn import InputError
from tests.images import clean_folder
from tests.runs import (
    QUIET,
    SMALL_MODEL,
    TINY,
    at_batch,
    finish,
    image_folder_overrides,
    read,
    resume,
    rows,
    run,
    saved_step,
    started,
    wait_until,
)
from tests.training.interruptions import assert_same_result, crash


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run(folder)


@pytest.mark.parametrize(("batch", "saved"), [(2, 0), (9, 8)])
def test_a_crash_loses_only_the_steps_since_the_last_save(tmp_path, uninterrupted, batch, saved):
    with at_batch(batch, crash), pytest.raises(MemoryError):
        run(tmp_path, "save.every_steps=4", "trainer.log_every_n_steps=1")
    assert saved_step(tmp_path) == saved
    with open(tmp_path / "metrics.csv", "a") as file:
        file.write("1")  # half a row
    (tmp_path / "checkpoints/stn-0123abcd-1-0123abcd.partial").write_bytes(b"half a checkpoint")
    assert_same_result(tmp_path, resume(tmp_path), uninterrupted)
    logged = [int(row["step"]) for row in rows(tmp_path / "metrics.csv") if row["train_loss"]]
    assert logged == list(range(1, 16))
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {
        "best.ckpt",
        "last.ckpt",
        "run.lock",
    }


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, uninterrupted, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_batch(7, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1])))
    try:
        with fill, pytest.raises(OSError, match=r"cannot write .*\.ckpt"):
            run(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_step(tmp_path) == 5
    assert_same_result(tmp_path, resume(tmp_path), uninterrupted)


def poison_gradient(learner, loss):
    weight = learner.model.classifier[-1].weight
    # Adds 0 to the loss, but makes the gradient NaN.
    return loss + (weight - weight.detach()).abs().sqrt().sum()


@pytest.mark.parametrize("every_steps", ["null", "1"])
@pytest.mark.parametrize("poison", [lambda learner, loss: loss * torch.nan, poison_gradient])
def test_divergence_stops_the_run_and_keeps_a_good_checkpoint(tmp_path, poison, every_steps):
    with at_batch(8, poison), pytest.raises(InputError, match=r"nan|not finite"):
        run(tmp_path, f"save.every_steps={every_steps}")
    assert saved_step(tmp_path) == (5 if every_steps == "null" else 7)
    for name in ("last", "best"):
        assert all(value.isfinite().all() for value in read(tmp_path, name)["state_dict"].values())
    assert not (tmp_path / "summary.json").exists()


def streamed(root):
    return [
        *SMALL_MODEL,
        *QUIET,
        *image_folder_overrides(clean_folder(root, 30)),
        "data.cache_mb=0",
    ]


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
    folder, log, delays = tmp_path / "killed", tmp_path / "log", random.Random(0)
    arguments, step = [*overrides, f"output_dir={folder}"], -1
    for kill in range(20):
        with started("train", *arguments, log=log) as process:
            if kill % 4 == 3:  # while the resumed run rewrites its config and metrics
                wait_until(lambda: log.read_text().count("Run folder") > kill, process, log)
                time.sleep(delays.uniform(0, 0.03))
            else:
                wait_until(lambda: saved_step(folder) > step, process, log)
                time.sleep(delays.uniform(0, 0.15))
            process.kill()
            assert process.wait() == -signal.SIGKILL
        assert saved_step(folder) >= step
        arguments, step = [f"resume={folder}"], saved_step(folder)
        stn.load(folder)
    finish("train", *arguments, log=log)
    summary = run(tmp_path / "whole", "save.every_steps=null", "pictures=false", base=overrides)
    assert_same_result(folder, resume(folder), (tmp_path / "whole", summary))
