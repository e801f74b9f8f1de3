"""The settings suggested for a folder of images, and that a run with those settings learns."""

import logging
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import stn
from stn._automation import suggestions
from stn.training import compose, evaluate, train
from stn.training._config.resolve import merge
from stn.training.watch import _curves
from tests import inspection, runs
from tests.automation.helpers import run, stored, write_shapes


def test_the_suggestions_are_logged_and_stored(tmp_path, caplog):
    caplog.set_level(logging.INFO, "stn")
    root = write_shapes(tmp_path / "a", size=(300, 700))
    Image.new("RGB", (900, 90), "red").save(root / "square/odd.png")
    summary = run(tmp_path / "run", root, "trainer.max_steps=1")
    assert {"data.image_size", "model.widths"} < set(summary["suggested"])
    assert "trainer.max_steps" not in summary["suggested"]
    config = stored(tmp_path / "run")
    assert config["data"]["image_size"] == [40, 96] and config["trainer"]["max_epochs"] == 240
    assert config["model"]["normalize"] == "data" and config["optimizer"]["name"] == "muon"
    assert "data.image_size=[40,96]" in caplog.text and "trainer.max_epochs=240" in caplog.text
    assert "auto" not in str({key: config[key] for key in ("data", "model", "optimizer", "save")})


def test_a_default_run_learns_and_ends_without_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(suggestions, "_MAX_EPOCHS", 40)
    monkeypatch.setattr(_curves, "_plot_curves", lambda found, *_: drawn.update(found))
    drawn = {}
    caplog.set_level(logging.INFO, "stn")
    root = inspection.write_set(tmp_path / "set", inspection.spot_left_or_right)
    with warnings.catch_warnings():
        warnings.simplefilter("error", stn.training.watch.IdleWarning)
        warnings.simplefilter("error", stn.training.watch.CollapseWarning)
        summary = run(tmp_path / "run", root, "pictures=true")
    assert summary["model"] == "st_cnn" and summary["test_accuracy"] > 0.97
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []
    # Few validation images would pick an early epoch by luck, but they still give curves.
    assert summary["best_step"] == summary["train_steps"]
    assert len(drawn["accuracy"]["val"]) == len(drawn["transformer/scale"][""]) == 10


def test_a_transformer_that_has_learned_nothing_is_a_result(tmp_path, shapes, caplog, recwarn):
    caplog.set_level(logging.INFO, "stn")
    summary = run(tmp_path, shapes, "trainer.max_steps=10", "optimizer.localizer_lr_scale=0")
    assert "has moved by only 0.0%" in summary["idle_transformers"]["transformer"]
    assert "'transformer' has learned next to nothing" in caplog.text
    assert not [each for each in recwarn if each.category is stn.training.watch.IdleWarning]


@pytest.mark.parametrize(
    ("samples", "batch_size", "epochs"),
    [(100, 32, 240), (1000, 32, 50), (10**5, 32, 12), (10**4, 5000, 100)],
)
def test_the_length_suits_the_number_of_samples(samples, batch_size, epochs):
    facts = suggestions.ImageFacts((64, 64), samples, samples // 8, batch_size)
    suggested = suggestions.suggested_for_images(compose(["data=image_folder"]), facts)
    assert suggested["trainer"]["max_epochs"] == epochs
    assert ("save" in suggested) == (samples // 8 < 100)


def test_the_name_of_the_data_config_makes_no_difference(tmp_path, shapes):
    for name in ("image_folder", "arrays", "csv"):
        given = [f"data={name}", f"data.root={shapes}", "trainer.max_steps=1"]
        runs.run(tmp_path / name, *given, base=runs.QUIET)
        assert stored(tmp_path / name) == stored(tmp_path / "image_folder")


def test_a_value_counts_as_set_even_if_it_is_the_default(tmp_path, shapes):
    config = compose(
        [
            "data=image_folder",
            f"data.root={shapes}",
            f"output_dir={tmp_path}",
            *runs.QUIET,
            "model.average=false",
        ]
    )
    config["trainer"] |= {"max_epochs": 12, "max_steps": 1}
    suggested = train(config)["suggested"]
    assert (stored(tmp_path)["model"]["average"], stored(tmp_path)["trainer"]["max_epochs"]) == (
        False,
        12,
    )
    assert "model.widths" in suggested and not {"model.average", "trainer.max_epochs"} & {
        *suggested
    }


def test_explicit_settings_are_kept(tmp_path, shapes):
    given = [
        "data.augment=null",
        "optimizer.lr=1e-3",
        "model.transform=affine",
        "data.image_size=20",
    ]
    run(tmp_path, shapes, *given, "model.normalize=null", "trainer.max_epochs=1")
    config = stored(tmp_path)
    assert (
        config["data"]["augment"]
        is config["model"]["normalize"]
        is config["model"]["bounds"]
        is None
    )
    assert (config["optimizer"]["name"], config["optimizer"]["lr"]) == ("adamw", 1e-3)
    assert (config["data"]["image_size"], config["trainer"]["max_epochs"]) == (20, 1)


def test_arrays_get_the_usual_settings(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(0).random((20, 9, 9)), y=np.arange(20) % 2)
    run(tmp_path / "run", tmp_path / "a.npz", "trainer.max_steps=1")
    config, usual = stored(tmp_path / "run"), merge(compose())
    assert (config["model"], config["optimizer"]) == (usual["model"], usual["optimizer"])
    assert config["data"]["augment"] is None and config["trainer"]["max_epochs"] == 12


def test_the_first_command_resumes_exactly(tmp_path, shapes):
    base = ["data=image_folder", f"data.root={shapes}", *runs.QUIET, "trainer.max_steps=4"]
    runs.run(tmp_path / "whole", base=base)
    runs.interrupt(tmp_path / "cut", 3, base=base)
    runs.resume(tmp_path / "cut", *base)
    assert runs.same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_val_folder_alone_is_the_test_set(tmp_path):
    write_shapes(tmp_path / "a/train", 10), write_shapes(tmp_path / "a/val", 7, seed=1)
    summary = run(tmp_path / "run", tmp_path / "a", "trainer.max_steps=1", "data.copies=exact")
    assert (summary["test_samples"], summary["val_samples"]) == (14, 2)
    rows = runs.rows(tmp_path / "run/splits.csv")
    assert all(row["sample"].startswith("val/") == (row["split"] == "test") for row in rows)
    options = [f"checkpoint={tmp_path}/run", f"output_dir={tmp_path}/report"]
    assert evaluate(compose(options, command="eval"))["test_loss"] == pytest.approx(
        summary["test_loss"]
    )
    as_before = run(
        tmp_path / "cut",
        tmp_path / "a",
        "trainer.max_steps=1",
        "data.test_size=0.1",
        "data.copies=exact",
    )
    assert (as_before["test_samples"], as_before["val_samples"]) == (2, 14)


def test_batch_statistics_are_right_after_one_step(tmp_path):
    faint = 0.5 + 0.002 * np.random.default_rng(0).standard_normal((40, 16, 16))
    np.savez(tmp_path / "a.npz", x=faint, y=np.arange(40) % 2)
    run(
        tmp_path / "run",
        tmp_path / "a.npz",
        "model=cnn",
        "trainer.max_steps=1",
        "optimizer.lr=1e-9",
    )
    layers = stn.load(tmp_path / "run").classifier
    variance = layers[:2](torch.tensor(faint).float()[:, None]).var((0, 2, 3))
    torch.testing.assert_close(layers[2].running_var, variance, rtol=0.1, atol=0)
