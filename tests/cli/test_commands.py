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
from tests.runs import TINY

QUICK = [*TINY, "trainer.max_steps=1"]


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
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
