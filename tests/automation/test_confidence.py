"""A classifier's calibrated confidence, and the confidence interval of its accuracy."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

import stn
from stn._base.statistics import wilson_interval
from stn.training import compose, export, predict
from stn.training._run.summary import format_metrics, format_percentage
from tests import inspection, runs
from tests.automation.helpers import run


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run(folder, shapes, "trainer.max_epochs=8", "pictures=true")


def test_a_run_reports_its_mistakes_and_a_confidence_interval(tmp_path):
    """Four test images have the other class's label, so a good model gets just those wrong."""
    root = inspection.write_set(tmp_path / "set", inspection.red_left_of_green, per_class=40)
    for index in range(4):
        (root / f"test/0/{index}.png").rename(root / f"test/1/wrong{index}.png")
    given = ["model=cnn", "trainer.max_epochs=25", "data.copies=none", "pictures=true"]
    summary = run(tmp_path / "run", root, *given)
    listed = {row["sample"] for row in runs.rows(tmp_path / "run/mistakes.csv")}
    assert listed == {f"test/1/wrong{index}.png" for index in range(4)}
    assert (tmp_path / "run/mistakes.png").exists()
    expected = stats.binomtest(76, 80).proportion_ci(method="wilson")
    assert summary["test_accuracy_interval"] == pytest.approx(tuple(expected), abs=1e-4)
    asked = [f"checkpoint={tmp_path}/run", f"input={root}/test", f"output={tmp_path}/a.csv"]
    confidences = [row[2] for row in predict(compose(asked, command="predict"))]
    assert summary["test_confidence"] == pytest.approx(np.mean(confidences), abs=1e-4)


@pytest.mark.parametrize(("right", "count"), [(15, 24), (0, 3), (999, 1000)])
def test_the_interval_is_wilsons(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(expected), abs=1e-4)


def test_accuracy_is_printed_with_its_count():
    text = format_metrics({"accuracy": 15 / 24, "macro_f1": 0.6123, "samples": 24})
    assert text == "accuracy 62% (15 of 24; 95% interval 43-79%), macro f1 61%"


def test_predict_load_and_export_give_one_calibrated_confidence(trained, shapes, tmp_path):
    checkpoint = runs.read(trained[0], "best") | {"temperature": 2.0}
    torch.save(checkpoint, path := tmp_path / "a.ckpt")
    options = checkpoint["model"]["options"]
    network = stn.models.create("st_cnn", **options).eval()
    network.load_state_dict(checkpoint["state_dict"])
    file = shapes / "square/0.png"
    images = (
        torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None].expand(2, -1, -1, -1)
        / 255
    )
    expected = (network(images) / 2).softmax(1)
    export(compose([f"checkpoint={path}", f"output={tmp_path}/a.pt2"], command="export"))
    for model in (stn.load(path), torch.export.load(tmp_path / "a.pt2").module()):
        torch.testing.assert_close(model(images).softmax(1), expected)
    asked = [f"checkpoint={path}", f"input={file}", f"output={tmp_path}/a.csv", "top_k=5"]
    ((_, label, first, other, second),) = predict(compose(asked, command="predict"))
    assert {label: first, other: second} == pytest.approx(
        dict(zip(["square", "triangle"], expected[0].tolist(), strict=True)), abs=1e-5
    )
    predict(
        compose([*asked, f"min_confidence={(first + 1) / 2}", "overwrite=true"], command="predict")
    )
    (row,) = runs.rows(tmp_path / "a.csv")
    assert first >= second and (row["label"], row["label_2"]) == ("", other)


@pytest.mark.parametrize("truth", [0.5, 1, 3])
def test_a_known_temperature_is_recovered(truth):
    torch.manual_seed(0)
    logits = 3 * torch.randn(3000, 5)
    labels = torch.multinomial((logits / truth).softmax(1), 1)[:, 0]
    task = stn.tasks.Classification()
    means = {
        name: each.double().mean(0) for name, each in task.scores(None, logits, labels).items()
    }
    task.on_validation_end(means, len(labels))
    assert task.temperature == pytest.approx(truth, rel=0.12)


@pytest.mark.parametrize(
    ("right", "count", "shown"),
    [(205, 206, "99.5%"), (206, 206, "100%"), (99_999, 10**5, "99.999%")],
)
def test_a_mistake_is_not_rounded_away(right, count, shown):
    assert format_percentage(right / count, count) == shown
