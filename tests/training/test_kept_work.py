"""A run replaces no file of the user's, and no result before its successor exists."""

import logging

import pytest
from lightning.pytorch.loggers.logger import DummyLogger

import stn
from stn.cli import main
from tests import runs


@pytest.mark.parametrize("name", ["splits.csv", "warps.png", "augmented.png", "frames/a.png"])
def test_a_folder_with_a_file_that_a_run_writes_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(stn.InputError, match="would overwrite"):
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
def test_export_and_compare_replace_only_their_own_files(tmp_path, capsys, name):
    if name == "compare.csv":
        runs.run(tmp_path / "run", "trainer.max_steps=1")
        command = ["compare", str(tmp_path / "run"), f"output_dir={tmp_path}"]
    else:
        command = ["export", "checkpoint=st_fcn_mnist_rts", f"output={tmp_path / name}"]
    (tmp_path / name).write_text("mine")
    assert main(command) == 1 and "is not replaced" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"
