"""Runs on a user's own files, whose checkpoints are in format 2."""

import base64
import hashlib

import numpy as np
import pytest
import torch
from PIL import Image

from stn import InputError
from tests import runs
from tests.pictures import drawing
from tests.training.test_honest_splits import scored, splits_of, train


def as_format_2(run, root):
    """With the `data` entry as that format's documentation describes it."""
    splits = splits_of(run)
    digests = {
        name: hashlib.sha256((root / name).read_bytes()).digest()[:8] for name in sorted(splits)
    }
    data = {
        "reading": "ranged",
        "content": hashlib.sha256(b"".join(digests.values())).hexdigest()[:16],
    }
    data["splits"] = {
        split: base64.b64encode(
            b"".join({digests[n] for n in splits if splits[n] == split})
        ).decode()
        for split in ("train", "val", "test")
    }
    for name in ("best", "last"):
        content = runs.read(run, name)
        kept = {key: content["data"][key] for key in ("fingerprint", "class_names")}
        torch.save(
            content | {"format_version": 2, "data": data | kept}, run / f"checkpoints/{name}.ckpt"
        )


@pytest.fixture
def run(tmp_path):
    """On a table in Windows-1252, of which the last 20 pictures are copies of the first."""
    for i in range(60):
        Image.fromarray(drawing(i % 2, i % 40)).save(tmp_path / f"{i:02}.png")
    rows = "".join(f"{i:02}.png,{('café', 'thé')[i % 2]}\n" for i in range(60))
    (tmp_path / "list.csv").write_bytes(rows.encode("cp1252"))
    train(tmp_path / "run", tmp_path / "list.csv", "data.copies=none", "data.encoding=cp1252")
    as_format_2(tmp_path / "run", tmp_path)
    config = tmp_path / "run/config.yaml"
    config.write_text(
        config.read_text().replace("encoding: cp1252", "").replace("copies: none", "")
    )
    for name in ("best", "last"):
        content = runs.read(tmp_path / "run", name)
        del content["config"]["data"]["copies"], content["config"]["data"]["encoding"]
        torch.save(content, tmp_path / f"run/checkpoints/{name}.ckpt")
    return tmp_path / "run"


def test_it_resumes_with_its_splits_and_is_scored_without_copies(run):
    before = splits_of(run)
    seen = {int(name[:2]) % 40 for name, split in before.items() if split != "test"}
    unseen = [name for name in before if int(name[:2]) % 40 not in seen]
    assert 0 < len(unseen) < 6 and scored(run)["test_samples"] == len(unseen)
    assert runs.resume(run, "trainer.max_epochs=2")["test_samples"] == 6
    assert splits_of(run) == before


def test_its_samples_are_known_after_they_were_saved_again(run):
    expected = scored(run)["test_loss"]
    for path in run.parent.glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path))).save(path, dpi=(300, 300))
    assert scored(run)["test_loss"] == pytest.approx(expected)
    with pytest.raises(InputError, match="have changed"):
        runs.resume(run, "trainer.max_epochs=2")
