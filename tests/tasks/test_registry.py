"""Every command, on every task that is listed."""

import json
import re

import numpy as np
import pytest
import torch

import stn
from stn.cli import main
from stn.training import DataModule, compose, evaluate, export, predict
from tests.runs import (
    SHORT,
    SMALL_MODEL,
    finish,
    interrupt,
    read,
    resume,
    rows,
    run,
    same_weights,
)
from tests.support.paths import REPOSITORY

SETTINGS = {
    "sequence": [*SMALL_MODEL, "model.steps=3", "data.distortion=sequence"],
    "registration": ["model=registration", "model.widths=[4,4]", "data.distortion=pair"],
    "keypoints": ["model=st_keypoints", *SMALL_MODEL, "data=tests.pages.dataset", "data.augment=r"],
    "clustering": ["model.count=3", "model.localizer_widths=[8]"],
    "text": [
        *("model=st_crnn", *SMALL_MODEL, "model.glimpse_size=[8,48]", "optimizer.lr=0.05"),
        *("data.distortion={name:text,size:[32,72]}",),
    ],
}


@pytest.fixture(scope="module", params=stn.tasks.names())
def trained(request, tmp_path_factory):
    overrides = [
        f"task={request.param}",
        *SETTINGS.get(request.param, SMALL_MODEL),
        "data.limit=40",
    ]
    folder = tmp_path_factory.mktemp(request.param)
    return folder, run(folder, *overrides, base=SHORT), overrides


def test_train_and_resume(trained, tmp_path):
    folder, summary, overrides = trained
    task = stn.tasks.create(summary["task"])
    logged = [
        float(v) for row in rows(folder / "metrics.csv") if (v := row[f"val_{task.headline}"])
    ]
    assert summary[f"val_{task.headline}"] == (max if task.maximize else min)(logged)
    interrupt(tmp_path, 4, *overrides, base=SHORT)
    assert resume(tmp_path)["test_loss"] == summary["test_loss"] and same_weights(folder, tmp_path)


def test_evaluate_and_compare(trained, tmp_path):
    folder, summary, _ = trained
    overrides = [f"checkpoint={folder}", f"output_dir={tmp_path}/eval", "mistakes=3"]
    overrides.append("allow=tests.pages.dataset")
    report, metric = evaluate(compose(overrides, command="eval")), f"test_{summary['headline']}"
    assert report[metric] == summary[metric] and len(rows(tmp_path / "eval/mistakes.csv")) == 3
    assert main(["compare", str(folder), f"output_dir={tmp_path}"]) == 0
    assert float(rows(tmp_path / "compare.csv")[0][f"{metric}_mean"]) == summary[metric]


def test_predict(trained, tmp_path):
    folder, summary, _ = trained
    task, model = stn.tasks.create(summary["task"]), stn.load(folder)
    data = DataModule(read(folder)["config"]["data"], task=stn.tasks.create(summary["task"]))
    inputs, _ = data.data.preview(5)
    np.save(tmp_path / "new.npy", inputs.numpy())
    overrides = [f"checkpoint={folder}", f"input={tmp_path}/new.npy", f"output={tmp_path}/p.csv"]
    answers = predict(compose([*overrides, "layout=NCHW"], command="predict"))
    heading = ["path", *getattr(model, "columns", task.columns)]
    assert len({row[1:] for row in answers}) == 5 and list(rows(tmp_path / "p.csv")[0]) == heading


@pytest.mark.slow
def test_export(trained, tmp_path):
    folder, summary, _ = trained
    task, model = stn.tasks.create(summary["task"]), stn.load(folder)
    inputs = torch.rand(5, *model.input_shape) / 4
    onnxruntime = pytest.importorskip("onnxruntime")
    path = export(compose([f"checkpoint={folder}", f"output={tmp_path}/m.onnx"], command="export"))
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (outputs,) = session.run([task.output_name], {"images": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), model(inputs), atol=1e-3, rtol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["task"]) == summary["task"]


@pytest.mark.slow
def test_two_processes_score_as_one_does(trained, tmp_path):
    arguments = ["train", *SHORT, *trained[2], "trainer.devices=2", f"output_dir={tmp_path}/run"]
    finish(*arguments, log=tmp_path / "log", threads=1)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    overrides = [f"checkpoint={tmp_path}/run", f"output_dir={tmp_path}/eval", "mistakes=0"]
    overrides += ["allow=tests.pages.dataset", "trainer.accelerator=cpu"]
    alone = evaluate(compose(overrides, command="eval"))
    assert summary["processes"] == 2
    for metric in ("test_loss", f"test_{summary['headline']}"):
        assert summary[metric] == pytest.approx(alone[metric], rel=1e-4)


def test_no_other_file_asks_which_task_it_is():
    names = "|".join(stn.tasks.names())
    asks = re.compile(
        rf"(==|!=|\bin|case|startswith)[ (\[{{]*[\"']({names})[\"']|isinstance\(\S*task,"
    )
    exempt = ("tasks", "_automation")  # _automation has suggestions only for classification.
    sources = [p for p in (REPOSITORY / "stn").rglob("*.py") if p.parent.name not in exempt]
    sources.remove(REPOSITORY / "stn/registration/_network.py")  # It accepts only one task.
    sources.remove(REPOSITORY / "stn/_checkpoints/migration.py")  # It converts each task's state.
    assert [path.name for path in sources if asks.search(path.read_text())] == []


def test_the_trainer_uses_only_the_documented_hooks_of_a_task():
    page = (REPOSITORY / "docs/own-task.md").read_text()
    members = {name for name in vars(stn.tasks.Task) if not name.startswith("_")}
    assert {name for name in members if not re.search(rf"`{name}[`(]", page)} == set()
    sources = [p for p in (REPOSITORY / "stn").rglob("*.py") if p.parent.name != "tasks"]
    private = re.compile(r"\btask\._|(hasattr|getattr)\((\S*\.)?task,")
    assert [path.name for path in sources if private.search(path.read_text())] == []
