"""One training step of each model's experiment, and each distortion on a color data set."""

import math

import numpy as np
import pytest
import scipy.io
import torchvision

from stn import models
from stn.data import distortions
from stn.training import DataModule, compose, train
from tests.images import idx_folder
from tests.runs import QUIET


# Two models have no experiment on digits, because they need keypoints or medical scans. Their
# experiments are named `faces` and `scans`.
@pytest.mark.parametrize(
    "name",
    [*sorted({*models.names()} - {"st_keypoints", "pyramid"}), "st_cnn_tps", "registration_3d"],
)
def test_experiment_takes_a_step(name, tmp_path):
    root = idx_folder(tmp_path / "data")
    local = [f"data.root={root}", "data.download=false", "data.val_size=3", "data.batch_size=2"]
    short = ["trainer.max_steps=1", f"output_dir={tmp_path / 'run'}"]
    summary = train(compose([f"experiment={name}", *local, *short, *QUIET]))
    assert name.startswith(summary["model"])
    assert summary["train_steps"] == 1
    assert math.isfinite(summary["val_error" if "registration" in name else "val_loss"])


@pytest.mark.parametrize("name", distortions.names())
def test_distortion_of_a_torchvision_color_set(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.SVHN, "_check_integrity", lambda self: True)
    pixels = np.random.RandomState(0).randint(0, 256, (32, 32, 3, 12)).astype(np.uint8)
    for split in ("train", "test"):
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", {"X": pixels, "y": [[1], [2]] * 6})
    source = ["data=torchvision", "data.dataset=SVHN", f"data.root={tmp_path}", "data.val_size=3"]
    data = DataModule(compose([*source, f"data.distortion={name}"])["data"])
    inputs, targets = data.data.preview(1)
    assert list(inputs.shape) == [1, *data.data.input_shape]
    assert inputs.shape[1] == (6 if name in ("addition", "pair", "volume_pair") else 3)
    assert (
        targets.max() <= ord("2")
        if name == "text"
        else targets.max() < len(data.data.task.class_names)
    )
