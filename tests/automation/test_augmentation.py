"""The augmentation is chosen by trials, and never costs accuracy."""

import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from stn._automation import augmentation, trials
from stn.data.collection import SampleCollection
from stn.training import compose, train
from tests import inspection, runs
from tests.automation.helpers import run, stored

SHORT = ["model=cnn", "model.widths=[16,16,32,32]", "trainer.max_epochs=60"]


def chosen(folder):
    augment = stored(folder)["data"]["augment"]
    return next(name for name, each in augmentation.CANDIDATES.items() if each == augment)


@pytest.mark.parametrize(
    "options", [SHORT, pytest.param([], marks=pytest.mark.slow)], ids=["short", "default"]
)
@pytest.mark.parametrize("draw", inspection.SETS)
def test_no_label_is_destroyed(tmp_path, draw, options):
    """Without augmentation, each of these sets scores 0.985 or more."""
    summary = run(tmp_path / "run", inspection.write_set(tmp_path / "set", draw), *options)
    assert summary["test_samples"] == 200 and summary["test_accuracy"] >= 0.965


def test_no_label_is_destroyed_when_some_labels_are_wrong(tmp_path):
    root = inspection.write_set(tmp_path / "set", inspection.red_left_of_green)
    for index in range(0, 100, 10):
        (root / f"train/0/{index}.png").rename(root / f"train/1/{index}b.png")
    run(tmp_path / "run", root, *SHORT)
    assert chosen(tmp_path / "run") in ("none", "mild")


def test_trials_that_learn_nothing_choose_none(tmp_path):
    """This network is too shallow to see where the spot is, so it can only memorize."""
    root = inspection.write_set(tmp_path / "set", inspection.spot_left_or_right)
    run(tmp_path / "run", root, *SHORT, "model.widths=[16,32]")
    assert chosen(tmp_path / "run") == "none"


@pytest.mark.slow
def test_augmentation_is_chosen_where_it_helps(tmp_path):
    """The label is the angle between two lines, which a few images show at few rotations."""

    def two_lines(label, random):
        image = Image.new("L", (32, 32))
        x, y = 16 + random.uniform(-2, 2, 2)
        first = random.uniform(0, 2 * np.pi)
        for angle in (first, first + (np.pi / 2, 0.75 * np.pi)[label]):
            ImageDraw.Draw(image).line(
                (x, y, x + 11 * np.cos(angle), y + 11 * np.sin(angle)), 200, 2
            )
        return np.array(image) / 255 + 0.1 * random.random((32, 32))

    root = inspection.write_set(tmp_path / "set", two_lines, per_class=40)
    options = ["model=cnn", "model.widths=[16,32]", "model.average=false", "trainer.max_epochs=200"]
    default = run(tmp_path / "default", root, *options)
    plain = run(tmp_path / "plain", root, *options, "data.augment=null")
    assert "data.augment" in default["suggested"]
    assert default["test_accuracy"] > plain["test_accuracy"] + 0.05


@pytest.mark.parametrize("option", ["data.augment=null", "data.augment=flip", "recipe=false"])
def test_an_explicit_augmentation_skips_the_trials(tmp_path, shapes, monkeypatch, option):
    monkeypatch.setattr(augmentation, "_MIN_RUN_STEPS", 1)
    monkeypatch.setattr(augmentation, "Trials", None)
    assert "data.augment" not in run(tmp_path, shapes, option, "trainer.max_steps=2")["suggested"]


def test_trials_see_only_training_images_and_leave_the_run_as_it_would_be(
    tmp_path, shapes, monkeypatch
):
    monkeypatch.setattr(augmentation, "_MIN_RUN_STEPS", 1)
    read, seen = SampleCollection.read, set()

    def choose_noting(settings, data):
        with monkeypatch.context() as patch:
            patch.setattr(
                SampleCollection, "read", lambda self, i: seen.update(i.tolist()) or read(self, i)
            )
            augmentation.choose_augmentation(settings, data)
        training, validation = (set(data.splits[name].tolist()) for name in ("train", "val"))
        # Two validation images check the shape of the model's output.
        assert training <= seen <= training | validation and len(seen & validation) <= 2
        return "mild"

    monkeypatch.setattr(sys.modules[train.__module__], "choose_augmentation", choose_noting)
    run(tmp_path / "first", shapes, "trainer.max_steps=30")
    again = compose(
        [f"output_dir={tmp_path}/again"], config_dir=tmp_path / "first", config_name="config"
    )
    train(again)
    assert seen and runs.same_weights(tmp_path / "first", tmp_path / "again")


def score(*wrong):
    return trials.Score(list(range(100)), [i not in wrong for i in range(100)], [0.0] * 100)


@pytest.mark.parametrize(
    ("mild", "strong", "expected"),
    [
        (score(1, 2), score(1, 2), "strong"),
        (score(1, 2), score(3, 4, 5), "strong"),  # 3 lost and 2 won is noise
        (score(1, 2), score(1, 2, 3, 4), "mild"),
        (score(1, 2, 3, 4), score(*range(30)), "none"),
    ],
)
def test_the_strongest_candidate_that_is_not_clearly_behind_wins(mild, strong, expected):
    scores = {"none": score(1, 2), "mild": mild, "strong": strong}
    assert augmentation.strongest_harmless(scores) == expected
