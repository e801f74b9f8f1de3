"""A run replaces no file of the user's, and no result before its successor exists."""

import json
import logging
import shutil

import pytest
from lightning.pytorch.loggers.logger import DummyLogger

import stn
from stn.cli import main
from tests import runs
from tests.images import clean_folder


@pytest.mark.parametrize("name", ["splits.csv", "warps.png", "augmented.png", "frames/a.png"])
def test_a_folder_with_a_file_that_a_run_writes_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(stn.InputError, match="exists; add overwrite=true"):
        runs.run(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    mine = [tmp_path / name for name in ("notes.txt", ".download.partial")]
    for path in mine:
        path.write_text("mine")
    runs.run(tmp_path, "trainer.max_steps=1")
    assert [path.read_text() for path in mine] == ["mine"] * 2


def test_a_failed_extension_leaves_what_the_run_had(tmp_path, capsys):
    runs.run(tmp_path, "trainer.max_epochs=1")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(stn.InputError, match="last good checkpoint is kept"):
        runs.resume(tmp_path, "trainer.max_epochs=2", "optimizer.lr=1e30")
    assert {path: path.read_bytes() for path in before} == before

    with runs.at_batch(12, lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        runs.resume(tmp_path, "trainer.max_epochs=3")
    assert (tmp_path / "summary.json").read_bytes() == before[tmp_path / "summary.json"]
    assert main(["compare", str(tmp_path)]) == 1 and "no finished runs" in capsys.readouterr().err
    assert runs.resume(tmp_path)["train_steps"] == 15
    assert [row["step"] for row in runs.rows(tmp_path / "metrics.csv") if row["test_loss"]] == [
        "15"
    ]


class Fails(DummyLogger):
    cannot_start = False

    def __init__(self):
        super().__init__()
        if self.cannot_start:
            raise ConnectionError("the run is deleted")

    def log_metrics(self, *args, **kwargs):
        raise ConnectionError("the server is gone")

    finalize = save = log_metrics


def test_a_run_outlives_its_tracker(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.WARNING, "stn")
    summary = runs.run(tmp_path, f"logger._target_={__name__}.Fails", "trainer.max_epochs=1")
    assert summary["train_steps"] == 5 and caplog.text.count("the server is gone") == 1
    monkeypatch.setattr(Fails, "cannot_start", True)
    assert runs.resume(tmp_path, "trainer.max_epochs=2")["train_steps"] == 10
    assert "the run is deleted). Training goes on without it" in caplog.text


@pytest.mark.parametrize("name", ["model.pt2", "compare.csv"])
def test_export_and_compare_replace_a_file_only_when_asked(tmp_path, capsys, name):
    if name == "compare.csv":
        runs.run(tmp_path / "run", "trainer.max_steps=1")
        command = ["compare", str(tmp_path / "run"), f"output_dir={tmp_path}"]
    else:
        command = ["export", "checkpoint=st_fcn_mnist_rts", f"output={tmp_path / name}"]
    (tmp_path / name).write_text("mine")
    assert main(command) == 1 and "add overwrite=true" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"
    assert main([*command, "overwrite=true"]) == 0 and (tmp_path / name).stat().st_size > 50


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_run_has_no_hidden_files(tmp_path):
    runs.run(tmp_path, "trainer.max_steps=2", "pictures=true")
    assert [path for path in tmp_path.rglob("*") if path.name.startswith(".")] == []


def test_an_old_run_stays_until_its_replacement_is_complete(tmp_path):
    runs.run(tmp_path, "trainer.max_steps=2", "pictures=true")
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(stn.InputError, match=r"already holds a run.*overwrite=true"):
        runs.run(tmp_path)
    runs.interrupt(tmp_path, 7, "overwrite=true", "seed=1")
    assert contents(tmp_path).items() >= before.items()

    summary = runs.resume(tmp_path / "replacement.partial")
    assert (summary["seed"], summary["output_dir"]) == (1, str(tmp_path))
    assert runs.read(tmp_path)["global_step"] == 15
    names = {"checkpoints", "config.yaml", "metrics.csv", "summary.json", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert runs.run(tmp_path, "overwrite=true", "trainer.max_steps=1")["train_steps"] == 1


def test_a_run_never_replaces_its_own_inputs(tmp_path):
    runs.run(tmp_path, "trainer.max_steps=1")
    with pytest.raises(stn.InputError, match="is an input"):
        runs.run(tmp_path, f"init={tmp_path}", "overwrite=true")
    data = runs.own_files(clean_folder(tmp_path / "frames/photos"))
    with pytest.raises(stn.InputError, match="is an input"):
        runs.run(tmp_path, *data, "overwrite=true")


def test_a_replaced_sweep_keeps_none_of_its_old_jobs(tmp_path):
    sweep = ["train", "-m", *runs.TINY, "trainer.max_steps=1", f"output_dir={tmp_path}"]
    assert main([*sweep, "seed=0,1"]) == 0 and main([*sweep, "seed=5", "overwrite=true"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"0", "multirun.yaml"}
    summary = json.loads((tmp_path / "0/summary.json").read_text())
    assert (summary["seed"], summary["output_dir"]) == (5, str(tmp_path / "0"))


def test_a_copied_run_with_edited_files_can_be_trained_further(tmp_path):
    runs.run(tmp_path / "run", "trainer.max_epochs=1", "pictures=true")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    (copy / "mistakes.csv").write_text("edited")
    assert main(["train", f"resume={copy}", "trainer.max_epochs=2"]) == 0
    assert json.loads((copy / "summary.json").read_text())["train_steps"] == 10
    assert runs.rows(copy / "mistakes.csv")
