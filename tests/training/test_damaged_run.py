"""Resuming a run whose files are missing or damaged."""

import os

import pytest

from stn import InputError
from tests.runs import (
    at_batch,
    read,
    resume,
    run,
)


def test_resume_without_a_checkpoint_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"nothing to resume.*last\.ckpt"):
        resume(tmp_path)


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 99)])
def test_a_run_that_has_lost_its_best_checkpoint_finishes(tmp_path, caplog, lose, epochs):
    def corrupt_bias(learner, loss):
        learner.model.classifier[-1].bias.data[0] = 1000

    run(tmp_path, "trainer.max_epochs=1")
    lose(tmp_path / "checkpoints/best.ckpt")
    (tmp_path / "summary.json").unlink()
    with at_batch(10, corrupt_bias):
        summary = resume(tmp_path, f"trainer.max_epochs={epochs}")
    assert summary["best_step"] == read(tmp_path, "best")["global_step"] == 5 * epochs
    assert "best.ckpt is" in caplog.text and (tmp_path / "summary.json").exists()


@pytest.mark.parametrize("text", ["", "{}", "[]"])
def test_a_damaged_summary_is_rewritten(tmp_path, caplog, text):
    expected = run(tmp_path, "trainer.max_steps=2")
    (tmp_path / "summary.json").write_text(text)
    assert resume(tmp_path) == expected and "summary.json is damaged" in caplog.text


@pytest.mark.parametrize("junk", [b"x,y,z\n", b"\xff\0\0\n", b",3\n"])
def test_a_damaged_metrics_file_is_named_and_nothing_is_lost(tmp_path, junk):
    run(tmp_path, "trainer.max_epochs=1")
    with open(tmp_path / "metrics.csv", "ab") as file:
        file.write(junk)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(InputError, match=r"metrics\.csv is damaged at line 6"):
        resume(tmp_path, "trainer.max_epochs=2")
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}
