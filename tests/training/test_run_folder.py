"""Run folders: the user's files are kept, and old results stay until new ones are complete."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import stn
from stn import InputError
from stn.cli import main
from stn.training._run.folder import new_folder
from tests.images import clean_folder
from tests.runs import (
    TINY,
    at_batch,
    image_folder_overrides,
    interrupt,
    read,
    resume,
    rows,
    run,
    saved_step,
)
from tests.training.interruptions import assert_same_result, crash


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run(folder)


@pytest.mark.parametrize("name", ["splits.csv", "warps.png", "augmented.png", "frames/a.png"])
def test_a_folder_with_a_file_that_a_run_writes_is_refused(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(stn.InputError, match="exists; add overwrite=true"):
        run(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    mine = [tmp_path / name for name in ("notes.txt", ".download.partial")]
    for path in mine:
        path.write_text("mine")
    run(tmp_path, "trainer.max_steps=1")
    assert [path.read_text() for path in mine] == ["mine"] * 2


def test_a_failed_extension_keeps_the_existing_results(tmp_path, capsys):
    run(tmp_path, "trainer.max_epochs=1")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(stn.InputError, match="last good checkpoint is kept"):
        resume(tmp_path, "trainer.max_epochs=2", "optimizer.lr=1e30")
    assert {path: path.read_bytes() for path in before} == before

    with at_batch(12, lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        resume(tmp_path, "trainer.max_epochs=3")
    assert (tmp_path / "summary.json").read_bytes() == before[tmp_path / "summary.json"]
    assert main(["compare", str(tmp_path)]) == 1 and "no finished runs" in capsys.readouterr().err
    assert resume(tmp_path)["train_steps"] == 15
    assert [row["step"] for row in rows(tmp_path / "metrics.csv") if row["test_loss"]] == ["15"]


@pytest.mark.parametrize("name", ["model.pt2", "compare.csv"])
def test_export_and_compare_replace_a_file_only_when_asked(tmp_path, capsys, name):
    if name == "compare.csv":
        run(tmp_path / "run", "trainer.max_steps=1")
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
    run(tmp_path, "trainer.max_steps=2", "pictures=true")
    assert [path for path in tmp_path.rglob("*") if path.name.startswith(".")] == []


def test_an_old_run_stays_until_its_replacement_is_complete(tmp_path):
    run(tmp_path, "trainer.max_steps=2", "pictures=true")
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(stn.InputError, match=r"already holds a run.*overwrite=true"):
        run(tmp_path)
    interrupt(tmp_path, 7, "overwrite=true", "seed=1")
    assert contents(tmp_path).items() >= before.items()

    summary = resume(tmp_path / "replacement.partial")
    assert (summary["seed"], summary["output_dir"]) == (1, str(tmp_path))
    assert read(tmp_path)["global_step"] == 15
    names = {"checkpoints", "config.yaml", "metrics.csv", "summary.json", "notes.txt"}
    assert {path.name for path in tmp_path.iterdir()} == names
    assert run(tmp_path, "overwrite=true", "trainer.max_steps=1")["train_steps"] == 1


def test_a_run_never_replaces_its_own_inputs(tmp_path):
    run(tmp_path, "trainer.max_steps=1")
    with pytest.raises(stn.InputError, match="is an input"):
        run(tmp_path, f"init={tmp_path}", "overwrite=true")
    data = image_folder_overrides(clean_folder(tmp_path / "frames/photos"))
    with pytest.raises(stn.InputError, match="is an input"):
        run(tmp_path, *data, "overwrite=true")


def test_a_replaced_sweep_keeps_none_of_its_old_jobs(tmp_path):
    sweep = ["train", "-m", *TINY, "trainer.max_steps=1", f"output_dir={tmp_path}"]
    assert main([*sweep, "seed=0,1"]) == 0 and main([*sweep, "seed=5", "overwrite=true"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"0", "multirun.yaml"}
    summary = json.loads((tmp_path / "0/summary.json").read_text())
    assert (summary["seed"], summary["output_dir"]) == (5, str(tmp_path / "0"))


def test_a_copied_run_with_edited_files_can_be_trained_further(tmp_path):
    run(tmp_path / "run", "trainer.max_epochs=1", "pictures=true")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    (copy / "mistakes.csv").write_text("edited")
    assert main(["train", f"resume={copy}", "trainer.max_epochs=2"]) == 0
    assert json.loads((copy / "summary.json").read_text())["train_steps"] == 10
    assert rows(copy / "mistakes.csv")


def test_a_new_run_never_overwrites_an_old_one(tmp_path):
    run(tmp_path, "trainer.max_steps=1")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=r"already holds a run.*resume="):
        run(tmp_path, "seed=1")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_runs_that_start_together_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(new_folder, ["cnn"] * 8))) == 8


@pytest.mark.parametrize("batch", [0, 1], ids=["before any checkpoint", "before any step is kept"])
def test_the_corrected_command_may_reuse_the_folder(tmp_path, uninterrupted, monkeypatch, batch):
    with monkeypatch.context() as patch, at_batch(batch, crash), pytest.raises(MemoryError):
        if batch == 0:
            patch.setattr("stn.training._run.saving.write_checkpoint", crash)
        run(tmp_path, "seed=3")
    assert saved_step(tmp_path) == batch - 1
    assert_same_result(tmp_path, run(tmp_path), uninterrupted)


def test_a_folder_with_the_users_own_config_file_is_not_changed(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="already holds"):
        run(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
