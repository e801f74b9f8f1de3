"""Test the size and training budget of the study's experiments, and the script that runs them."""

import json
import math
import sys

import pytest
import torch

import stn
from stn._base.configs import builtin_configs
from stn.data import distortions
from stn.training import DataModule, compose
from stn.training._config.catalog import config_files
from tests.images import idx_folder
from tests.runs import QUIET, interrupt
from tests.support.paths import REPOSITORY

NAMES = list(config_files(builtin_configs(), "experiment/study"))


@pytest.fixture
def studies(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    __import__("studies.tables")
    return sys.modules["studies"]


@pytest.mark.parametrize("name", NAMES)
def test_size_and_budget(name):
    config = compose([f"experiment=study/{name}"])
    channels, size, classes = distortions.create(**config["data"]["distortion"]).output(1, 28, 10)
    model = stn.models.create(
        **config["model"], in_channels=channels, image_size=size, num_classes=classes
    )
    assert sum(parameter.numel() for parameter in model.parameters()) <= 400_000
    assert config["trainer"]["max_epochs"] * 54_000 <= 3_840_000
    if name.startswith(("st_cnn", "st_fcn")) and name[3:] in NAMES:
        baseline = compose([f"experiment=study/{name[3:]}"])
        assert {**baseline, "model": None} == {**config, "model": None}


def test_an_interrupted_run_resumes_and_is_tested_once(studies, tmp_path, monkeypatch):
    small = [*QUIET, "data.val_size=10", "data.batch_size=10", "trainer.max_epochs=3"]
    small += ["trainer.precision=32-true"]
    monkeypatch.setattr(
        studies.runs, "compose", lambda o, **k: compose(o if k else [*o, *small], **k)
    )
    root, run = idx_folder(tmp_path / "data"), studies.runs.Run("fcn_r", 0, tmp_path / "fcn_r-0")
    first = ["experiment=study/fcn_r", f"data.root={root}", "trainer.limit_test_batches=0"]
    interrupt(run.folder, 3, base=[*first, *small])

    run.advance({"mnist": root}, test=False)
    assert run.result() is None
    assert "test_accuracy" not in json.loads((run.folder / "summary.json").read_text())
    run.advance({"mnist": root}, test=True)
    assert (run.result()["train_samples"], run.result()["test_samples"]) == (60, 10)
    monkeypatch.setattr(studies.runs, "evaluate", None)
    run.advance({"mnist": root}, test=True)


def test_a_table_gives_mean_and_standard_error_and_marks_results_worse_than_the_paper(studies):
    common = {"parameters": 1000, "train_samples": 10, "val_error": 1, "test_samples": 2500}
    results = [
        {"experiment": name, "seed": seed, "test_error": error, **common}
        for name, seed, error in (("st_cnn_rts", 0, 1), ("st_cnn_rts", 1, 3), ("st_cnn_e", 0, 1))
    ]
    row = studies.tables.render(results)["main"].splitlines()[-1]
    assert f"| *2.00 ± {100 * math.sqrt(0.02 * 0.98 / 2500):.2f} (0.5)* |" in row
    assert "| 1.00 ± 0.20 (1.1) |" in row and row.count("not run") == 4


def test_multiply_adds_and_window_metrics(studies):
    model = stn.models.create("fcn", 1, 4, 3, widths=[5])
    assert studies.windows.multiply_adds(model, [1, 4, 4]) == 16 * 5 + 5 * 3
    assert studies.windows.multiply_adds(torch.nn.LSTM(3, 5), [1, 3]) == 4 * 5 * (3 + 5)
    data = DataModule(compose(["data.distortion={name:cluttered}", "data.limit=32"])["data"])
    whole = studies.windows.window_metrics(stn.models.create("st_cnn", 1, 60), data)
    # A window that covers the whole canvas contains the whole digit, which is at most 20x20 pixels.
    assert whole["window_ink"] == 1 and 0.05 < whole["window_overlap"] < 21**2 / 60**2
