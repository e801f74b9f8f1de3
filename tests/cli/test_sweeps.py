"""Tests of `stn train --multirun`, and of `stn compare` on its results."""

import json
import shutil
import statistics

import pytest
import yaml

from stn.cli import main
from tests.runs import TINY, finish, rows

QUICK = [*TINY, "trainer.max_steps=1"]


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_sweep_and_its_comparison(tmp_path, capsys):
    sweep = ["train", "--multirun", *QUICK, "model.hidden=8,16", "seed=0,1", "output_dir=a,b"]
    assert main([a for a in sweep if a != "model.hidden=16"]) == 0
    results = [json.loads((tmp_path / f"a,b/{i}/summary.json").read_text()) for i in range(4)]
    shutil.copytree(
        tmp_path / "a,b/0", tmp_path / "unfinished", ignore=shutil.ignore_patterns("*.json")
    )
    capsys.readouterr()
    assert main(["compare", "a,b", "unfinished", "output_dir=report"]) == 0
    output = capsys.readouterr()
    assert "±" in output.out and "unfinished" in output.err
    table = rows("report/compare.csv")
    assert [(row["settings"], row["runs"]) for row in table] == [
        ("model.hidden=8", "2"),
        ("model.hidden=16", "2"),
    ]
    for row, pair in zip(table, (results[:2], results[2:]), strict=True):
        values = [summary["test_accuracy"] for summary in pair]
        assert float(row["test_accuracy_mean"]) == pytest.approx(statistics.mean(values))
        assert float(row["test_accuracy_std"]) == pytest.approx(abs(values[0] - values[1]) / 2**0.5)
    assert (tmp_path / "report/compare.png").stat().st_size > 5000
    assert main(sweep) == 1 and "already holds a run" in capsys.readouterr().err


def test_a_sweep_refuses_jobs_of_several_processes(capsys):
    assert main(["train", "-m", *QUICK, "seed=0,1", "trainer.devices=2"]) == 1
    assert "one process per job" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "metric", "pick"),
    [
        (["data.distortion=null"], "val_accuracy", max),
        (["task=regression", "task.headline=mae"], "val_mae", min),
    ],
)
def test_optuna_tunes_the_primary_validation_metric_despite_failed_trials(
    tmp_path, capsys, task, metric, pick
):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    space = "optimizer.lr=1e-9,0.02,1e30"
    assert main(["train", "-m", *TINY, *task, *sweeper, space, "output_dir=sweep"]) == 0
    results = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/*/summary.json")]
    found = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert len({each[metric] for each in results}) == 2
    assert found["best_value"] == pick(each[metric] for each in results)
    output = capsys.readouterr()
    assert "best trial had optimizer.lr=" in output.out and "has failed" in output.err


def test_a_grid_whose_last_trial_fails_ends_with_a_message(capsys):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "model.transform=a,b"]
    assert main(["train", "-m", *QUICK, *sweeper, "output_dir=sweep"]) != 0
    assert "every trial" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.sweeper.direction=minimize", "must be maximize"),
        ("trainer.limit_val_batches=0", "needs validation results"),
        ("model.transform=a,b", "every trial"),
    ],
)
def test_impossible_tuning_is_explained_and_leaves_the_folder_reusable(capsys, override, message):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweep = [
        "train",
        "-m",
        *QUICK,
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=1",
        "output_dir=s",
    ]
    assert main([*sweep, override]) == 1 and message in capsys.readouterr().err
    assert main([*sweep, "optimizer.lr=tag(log,interval(1e-4,1e-2))"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_hydras_launchers(tmp_path, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.partition('_')[0]}_launcher")
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/a.yaml").write_text("# @package _global_\nmodel: {depth: 2}\n")
    sweep = ["train", "-m", *QUICK, "seed=3,4", f"hydra/launcher={launcher}", "output_dir=sweep"]
    finish(*sweep, "--config-dir=mine", "experiment=a", log=tmp_path / "log", threads=1)
    seeds = [json.loads((tmp_path / f"sweep/{i}/summary.json").read_text())["seed"] for i in (0, 1)]
    assert seeds == [3, 4]
