"""Training under SLURM's environment variables and signals, with a fake scontrol."""

import json
import os
import signal
import socket

import pytest

from stn import InputError
from stn.training import compose, train
from tests.runs import TINY, at_batch, run, same_weights, started

JOB = {"JOB_ID": "4242", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    set_variables(**JOB)
    return set_variables


@pytest.mark.parametrize("place", [[], ["output_dir=run"]])
def test_a_requeued_job_continues_its_run(tmp_path, slurm, place):
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("of another program")
    command = compose([*TINY, *place])
    with at_batch(7, lambda *_: os.kill(os.getpid(), signal.SIGUSR1)), pytest.raises(SystemExit):
        train(command)
    assert (tmp_path / "asked").read_text() == "requeue 4242\n"
    slurm(RESTART_COUNT=1)
    with at_batch(7, lambda *_: pytest.fail("the run began again")):
        summary = train(command)
    run(tmp_path / "whole")
    assert same_weights(summary["output_dir"], tmp_path / "whole")
    assert train(command) == summary  # the job may be requeued after this run has finished


def test_without_a_requeue_a_command_never_joins_an_earlier_run(slurm):
    command = compose([*TINY, "trainer.max_steps=1"])
    first = train(command)["output_dir"]
    assert train(command)["output_dir"] != first
    with pytest.raises(InputError, match="already holds a run"):
        run(first)


def test_tasks_that_were_only_reserved_are_ignored(tmp_path, slurm, monkeypatch):
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    slurm(NTASKS=4)
    assert run(tmp_path / "run", "trainer.max_steps=1")["processes"] == 1


def test_tasks_must_match_the_devices(tmp_path, slurm):
    slurm(NTASKS=3, STEP_ID=0)
    with pytest.raises(InputError, match="srun has started 3 tasks"):
        run(tmp_path / "run", "trainer.devices=2")


@pytest.mark.slow
def test_two_tasks_of_srun_make_one_run_with_callbacks(tmp_path, slurm, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        monkeypatch.setenv("MASTER_PORT", str(placeholder.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    arguments = ["train", *TINY, "trainer.devices=2", "output_dir=run", "task=regression"]
    arguments += ["callbacks=[ema,early_stopping]", "callbacks.early_stopping.min_delta=9"]
    arguments += ["callbacks.early_stopping.patience=1", "logger=tensorboard"]
    slurm(NTASKS=2, STEP_ID=0)
    with started(*arguments, log=tmp_path / "log", threads=1) as first:
        slurm(PROCID=1, LOCALID=1)
        with started(*arguments, log=tmp_path / "log", threads=1) as second:
            assert first.wait(300) == second.wait(60) == 0, (tmp_path / "log").read_text()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["processes"], summary["train_samples_seen"]) == (2, 140)
