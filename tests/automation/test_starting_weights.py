"""Fitting a backbone's linear head and the angle localizer before training."""

import pytest
import torch
from PIL import Image, ImageDraw

from stn._automation import linear_head
from stn.training import compose, export, predict
from tests import runs
from tests.automation.helpers import FROZEN, run, stored, write_shapes


def test_the_heads_confidence_matches_its_accuracy():
    torch.manual_seed(0)
    labels, centers = torch.arange(1300) % 3, torch.randn(3, 40)
    features = 7 + centers[labels, None] + 4 * torch.randn(1300, 1, 40)
    head = linear_head.fit_head(
        features[:300], labels[:300], torch.arange(300) // 75, torch.ones(3)
    )
    probabilities, answers = (features[300:, 0] @ head.weight.T + head.bias).softmax(1).max(1)
    best = torch.cdist(features[300:, 0] - 7, centers).argmin(1)  # Bayes' rule
    accuracy = (answers == labels[300:]).float().mean()
    assert accuracy > (best == labels[300:]).float().mean() - 0.07
    assert abs(probabilities.mean() - accuracy) < 0.06


def test_the_head_finds_a_small_feature_among_large_noisy_ones():
    torch.manual_seed(0)
    labels, features = torch.arange(400) % 2, torch.randn(400, 1, 20)
    features[:, 0, 0] = 0.05 * labels + 0.005 * torch.randn(400)
    features[:, 0, 1] = 0
    head = linear_head.fit_head(
        features[:200], labels[:200], torch.arange(200) // 50, torch.ones(2)
    )
    answers = (features[200:, 0] @ head.weight.T + head.bias).argmax(1)
    assert (answers == labels[200:]).float().mean() > 0.97


def test_a_frozen_backbone_sees_each_image_once_and_then_fine_tunes(
    tmp_path, shapes, backbone_batches
):
    summary = run(tmp_path / "a", shapes, *FROZEN, "model.freeze=true")
    assert summary["train_steps"] == 0
    assert sum(count for count in backbone_batches if count > 2) == 60  # Batches of 2 check shapes.
    assert runs.read(tmp_path / "a", "best")["input_shape"] == [3, 160, 160]
    assert runs.resume(tmp_path / "a") == summary

    later = [f"init={tmp_path / 'a'}", "model.freeze=false", "trainer.max_steps=1"]
    assert run(tmp_path / "later", shapes, *later)["train_steps"] == 1
    assert stored(tmp_path / "later")["model"]["earlier_maps"]

    small = [*FROZEN, "data.image_size=24"]
    frozen = run(tmp_path / "b", shapes, *small, "model.freeze=true", "model.earlier_maps=false")
    tuned = run(tmp_path / "c", shapes, *small, "trainer.max_steps=2")
    first = next(row for row in runs.rows(tmp_path / "c/metrics.csv") if row["val_loss"])
    assert (first["step"], float(first["val_loss"])) == ("0", pytest.approx(frozen["val_loss"]))
    asked = ["model.freeze=true", "model.transform=rigid", "trainer.max_steps=1"]
    assert run(tmp_path / "d", shapes, *small, *asked)["train_steps"] == 1
    assert [stored(tmp_path / name)["model"]["glimpses"] for name in "bd"] == [0, 1]
    assert [stored(tmp_path / n)["model"]["earlier_maps"] for n in "abc"] == [True, False, False]
    before, after = (runs.read(tmp_path / name)["state_dict"] for name in "bc")
    kept = {key.rpartition(".")[2] for key in before if torch.equal(before[key], after[key])}
    moved = {key.rpartition(".")[2] for key in before if not torch.equal(before[key], after[key])}
    assert "running_mean" in kept and moved == {"weight", "bias"}
    assert tuned["train_steps"] == 2 and tuned["val_accuracy"] >= frozen["val_accuracy"]


@pytest.mark.slow
def test_rotated_images_are_set_upright_by_a_model_that_saw_upright_ones(tmp_path):
    root = write_shapes(tmp_path / "a", count=40, size=(32, 32))
    for path in root.glob("*/*.png"):  # A mark at the top defines the upright orientation.
        ImageDraw.Draw(image := Image.open(path)).ellipse((13, 1, 19, 7), "red")
        image.save(path)
    run(tmp_path / "run", root, "model=cnn", "model.localizer=angle", "trainer.max_epochs=2")
    (tmp_path / "new").mkdir()
    for angle in (-150, -40, 90):
        image.rotate(angle, Image.Resampling.BILINEAR).save(tmp_path / f"new/{angle}.png")
    asked = [f"checkpoint={tmp_path}/run", f"input={tmp_path}/new", f"straightened={tmp_path}/out"]
    rows = predict(compose([*asked, f"output={tmp_path}/a.csv"], command="predict"))
    assert [row[-1] for row in rows] == pytest.approx([-150, -40, 90], abs=10)
    for path in (tmp_path / "out").glob("*.png"):
        red, green, _ = Image.open(path).getpixel((16, 4))
        assert red > 200 > 100 > green
    export(compose([f"checkpoint={tmp_path}/run", f"output={tmp_path}/a.onnx"], command="export"))
    before = runs.read(tmp_path / "run")["state_dict"]
    runs.resume(tmp_path / "run", "trainer.max_epochs=3")
    after = runs.read(tmp_path / "run")["state_dict"]
    assert all(torch.equal(before[key], after[key]) for key in before if key.startswith("upright"))
