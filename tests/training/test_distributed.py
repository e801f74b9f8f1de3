import json
import signal
import socket

import pytest

from stn import InputError
from stn.training import compose, evaluate
from tests.runs import (
    TINY,
    finish,
    resume,
    rows,
    same_weights,
    saved_step,
    started,
    wait_until,
)
from tests.support.paths import REPOSITORY

# 301 samples make three blocks, so the two processes get different numbers of samples, and the last
# block of one process is empty.
UNEVEN = [*TINY, "data.limit=301", "trainer.max_epochs=2"]


def assert_agrees_with_one_process(folder):
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["processes"], summary["train_samples_seen"]) == (2, 602)
    for split in ("val", "test"):
        overrides = [f"checkpoint={folder}", f"output_dir={folder / split}", f"split={split}"]
        alone = evaluate(
            compose([*overrides, "mistakes=0", "trainer.accelerator=cpu"], command="eval")
        )
        assert summary[f"{split}_samples"] == alone[f"{split}_samples"] == 301
        assert summary[f"{split}_accuracy"] == alone[f"{split}_accuracy"]
        assert summary[f"{split}_loss"] == pytest.approx(alone[f"{split}_loss"], rel=1e-6)


def test_two_processes_launched_by_lightning(tmp_path):
    script = [str(REPOSITORY / "scripts/train.py")]
    finish(*UNEVEN, "trainer.devices=2", log=tmp_path / "log", program=script, threads=1)
    (folder,) = (tmp_path / "outputs").iterdir()
    assert_agrees_with_one_process(folder)
    assert len([row for row in rows(folder / "metrics.csv") if row["val_loss"]]) == 2
    with pytest.raises(InputError, match="had 2 processes"):
        resume(folder, "trainer.devices=1")


@pytest.mark.slow
def test_two_torchrun_nodes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]

    def node(rank):
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "stn"]
        arguments = ["train", *UNEVEN, "trainer.num_nodes=2", "output_dir=run"]
        (tmp_path / f"node{rank}").mkdir()  # the nodes share no folder
        return started(*arguments, log=tmp_path / f"node{rank}/log", program=launcher, threads=1)

    with node(0) as first, node(1) as second:
        assert first.wait(300) == 0, (tmp_path / "node0/log").read_text()
        assert second.wait(60) == 0, (tmp_path / "node1/log").read_text()
    assert_agrees_with_one_process(tmp_path / "node0/run")
    assert not (tmp_path / "node1/run").exists()


@pytest.mark.slow
def test_sigterm_to_one_process_stops_both_and_resume_is_exact(tmp_path):
    overrides = ["train", *UNEVEN, "trainer.devices=2", "trainer.max_epochs=12"]
    log, broken = tmp_path / "log", tmp_path / "broken"
    with started(*overrides, f"output_dir={broken}", log=log, threads=1) as process:
        wait_until(lambda: saved_step(broken) > 0, process, log)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM, log.read_text()
    assert not (broken / "summary.json").exists()
    finish("train", f"resume={broken}", log=log, threads=1)
    finish(*overrides, f"output_dir={tmp_path / 'whole'}", log=log, threads=1)
    assert same_weights(broken, tmp_path / "whole")
