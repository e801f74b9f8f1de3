"""Migrating the runs of earlier releases."""

import base64
import hashlib
import shutil

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from stn import InputError
from stn._checkpoints.migration import migrate_checkpoint, migrate_config
from stn.training import compose, evaluate
from tests import runs
from tests.images import drawing
from tests.training.test_honest_splits import scored, splits_of, train
from tests.training.test_loading import KEPT


def as_format_2(run, root):
    """Rewrite the run's checkpoints with the `data` entry that format 2 documented."""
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


def config_of_format_2(config):
    added_later = ("copies", "encoding", "form", "min_test_per_class")
    config["data"] = {key: value for key, value in config["data"].items() if key not in added_later}
    config["data"]["label_column"] = None
    del config["recipe"], config["suggested"], config["overwrite"], config["save"]["keep"]
    return config


@pytest.fixture
def run(tmp_path):
    """A format 2 run on a Windows-1252 CSV file whose last 20 images duplicate the first 20.

    Two of the file's columns could be the label column.
    """
    for i in range(60):
        Image.fromarray(drawing(i % 2, i % 40)).save(tmp_path / f"{i:02}.png")
    rows = "".join(f"{i:02}.png,{('café', 'thé')[i % 2]},x\n" for i in range(60))
    (tmp_path / "list.csv").write_bytes(f"path,class,category\n{rows}".encode("cp1252"))
    options = ["data.copies=none", "data.encoding=cp1252", "data.label_column=class"]
    train(tmp_path / "run", tmp_path / "list.csv", *options)
    as_format_2(tmp_path / "run", tmp_path)
    config = tmp_path / "run/config.yaml"
    config.write_text(yaml.safe_dump(config_of_format_2(yaml.safe_load(config.read_text()))))
    for name in ("best", "last"):
        content = runs.read(tmp_path / "run", name)
        content["config"] = config_of_format_2(content["config"])
        torch.save(content, tmp_path / f"run/checkpoints/{name}.ckpt")
    return tmp_path / "run"


def test_format_2_resumes_with_its_splits_and_is_scored_without_duplicates(run):
    before = splits_of(run)
    seen = {int(name[:2]) % 40 for name, split in before.items() if split != "test"}
    unseen = [name for name in before if int(name[:2]) % 40 not in seen]
    assert 0 < len(unseen) < 6 and scored(run)["test_samples"] == len(unseen)
    assert runs.resume(run, "trainer.max_epochs=2")["test_samples"] == 6
    assert splits_of(run) == before


def test_format_2_recognizes_samples_that_were_saved_again(run):
    expected = scored(run)["test_loss"]
    for path in run.parent.glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path))).save(path, dpi=(300, 300))
    assert scored(run)["test_loss"] == pytest.approx(expected)
    with pytest.raises(InputError, match="have changed"):
        runs.resume(run, "trainer.max_epochs=2")


def test_format_2_recognizes_renamed_samples_by_their_content(run):
    expected = scored(run)["test_loss"]
    table = run.parent / "list.csv"
    table.write_bytes(table.read_bytes().replace(b".png", b"x.png"))
    for path in list(run.parent.glob("*.png")):
        path.rename(path.with_stem(path.stem + "x"))
    assert scored(run)["test_loss"] == pytest.approx(expected)


def test_format_1_keeps_its_way_of_reading():
    content = torch.load(KEPT / "v1/checkpoints/last.ckpt", weights_only=True)
    content["config"]["data"] |= {"name": "torchvision", "dataset": "EMNIST"}
    migrated = migrate_checkpoint(content)
    config = migrate_config(content["config"], migrated)["data"]
    assert migrated["preprocessing"]["eight_bit"] and config["eight_bit"] and not config["strict"]
    assert config["options"] == {"transform": None}


@pytest.fixture
def registration_run(tmp_path, version):
    """A run of `model=registration` with `task.metric=mi`, which format 3 ignored.

    Release 0.3.0 made the run of format 3, and 0.4.0 made the run of format 4.
    """
    return shutil.copytree(KEPT / f"v{version}_registration", tmp_path / "old")


@pytest.mark.parametrize("version", [3, 4])
def test_a_kept_registration_run_keeps_its_scores(registration_run, tmp_path):
    overrides = [f"checkpoint={registration_run}", f"output_dir={tmp_path}/report"]
    report = evaluate(compose([*overrides, "trainer.accelerator=cpu"], command="eval"))
    recorded = runs.rows(registration_run / "metrics.csv")[-1]
    for key in ("test_loss", "test_error", "test_error_before", "test_overlap"):
        assert report[key] == pytest.approx(float(recorded[key]), rel=1e-3)


# Each release logged these values when it resumed its own run.
@pytest.mark.parametrize(
    ("version", "train_loss", "val_error"), [(3, 0.083795, 0.095044), (4, -0.193870, -0.173675)]
)
def test_a_kept_registration_run_resumes_with_its_loss(registration_run, train_loss, val_error):
    runs.resume(registration_run, "trainer.max_steps=12")
    rows = [row for row in runs.rows(registration_run / "metrics.csv") if row["step"] == "12"]
    for key, expected in (("train_loss", train_loss), ("val_error", val_error)):
        (logged,) = [float(row[key]) for row in rows if row[key]]
        assert logged == pytest.approx(expected, rel=1e-3)


def test_format_3_registration_keeps_the_penalty_that_null_stood_for():
    config = migrate_config({"model": {"name": "registration", "penalties": None}})
    assert config["model"]["penalties"] == {"smoothness": 0.01}
