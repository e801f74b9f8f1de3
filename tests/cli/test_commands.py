import json
import shutil
import statistics
import sys

import pytest
import yaml

import stn
import stn.backends
import stn.models
from stn._base.configs import builtin_configs
from stn.cli import main
from stn.functional import _report
from stn.training._config.command_keys import COMMAND_KEYS
from tests.runs import TINY, finish, rows

QUICK = [*TINY, "trainer.max_steps=1"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command", ["train", "choose", "eval", "predict", "export", "compare", "list", "doctor"]
)
def test_help(command, capsys):
    assert main(["--help"]) == 0 and f"\n  {command} " in capsys.readouterr().out
    assert main([command, "--help"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(f"example: stn {command}")
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 80
    if command in COMMAND_KEYS:
        assert [
            key for key in COMMAND_KEYS[command].model_fields if f"\n  {key}=" not in text
        ] == []
    if command in ("choose", "eval"):
        keys = yaml.safe_load((builtin_configs() / f"{command}.yaml").read_text())
        assert [key for key in keys if key != "defaults" and f"\n  {key}" not in text] == []


def test_list_shows_the_zoo_and_ones_own_configs(tmp_path, capsys):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/birds.yaml").write_text("# @package _global_\n# Garden birds.\n")
    assert main(["list", "--config-dir", "mine"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (*stn.models.names(), "Garden birds.", "tps", "rts"))


def test_doctor_reports_versions_and_fails_with_a_check(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in (stn.__version__, "torch", stn.backend()))
    assert "cpu call path: native: built for torch" in output
    monkeypatch.setattr(_report, "report", lambda: [_report.Check("warp", False, "off")])
    assert main(["doctor"]) == 1
    assert "FAILED  warp: off" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train --epochs 3", "does not take '--epochs'"),
        ("train sede=1", "did you mean 'seed'"),
        ("train data=image_folder data.root=absent", "absent does not exist"),
        ("train -m resume=run", "without --multirun"),
        ("train -m model=cnn,fcnn output_dir=sweep", "did you mean 'fcn'"),
        ("eval", "checkpoint= is required"),
        ("eval checkpoint=absent.ckpt", "no checkpoint at absent.ckpt"),
        ("predict checkpoint=a inptu=b", "did you mean 'input'"),
        ("export checkpoint=a", "stn export needs output="),
        ("compare .", "no finished runs"),
        ("list modle", "did you mean 'model'"),
    ],
)
def test_an_error_is_one_line(arguments, message, capsys):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_run_says_that_it_uses_the_sample_and_leaves_argv_alone(capsys, monkeypatch):
    arguments = ["stn", "train", *QUICK, "trainer.enable_progress_bar=true"]
    monkeypatch.setattr(sys, "argv", list(arguments))
    assert main() == 0 and sys.argv == arguments
    output = capsys.readouterr()
    assert "MNIST sample" in output.out and "0/1" in output.err


def test_divergence_exits_with_an_error(capsys):
    assert main(["train", *TINY, "optimizer=sgd", "optimizer.lr=1e30"]) == 1
    assert "last good checkpoint is kept" in capsys.readouterr().err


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
def test_optuna_tunes_the_validation_headline_past_failed_trials(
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
        ("trainer.limit_val_batches=0", "goes by validation"),
        ("model.transform=a,b", "every trial"),
    ],
)
def test_a_hopeless_tuning_says_why_and_leaves_the_folder_free(capsys, override, message):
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
