"""A folder of photographs with no options set: what is chosen, and what the run then gives."""

import json
import logging

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw
from scipy import stats

import stn
from stn.cli import main
from stn.models._backbone import GlimpseBackbone
from stn.training import choose, compose, evaluate, export, predict, train
from stn.training._commands import trials
from stn.training._run.summary import format_metrics, format_share, interval_of
from stn.training._start import linear_head
from tests import runs


def write_shapes(root, count=12, size=(40, 40), seed=0):
    """Upright triangles and squares, of many sizes and colours."""
    random = np.random.default_rng(seed)
    for name, corners in (("square", 4), ("triangle", 3)):
        (root / name).mkdir(parents=True)
        for index in range(count):
            picture = Image.fromarray(random.integers(0, 90, (*size, 3), dtype=np.uint8))
            centre = np.array(size[::-1]) * random.uniform(0.4, 0.6, 2)
            circle = (*centre, min(size) * random.uniform(0.22, 0.36))
            colour = tuple(random.integers(150, 255, 3).tolist())
            ImageDraw.Draw(picture).regular_polygon(circle, corners, fill=colour)
            picture.save(root / name / f"{index}.png")
    return root


def run(folder, root, *overrides):
    given = ["data=image_folder", f"data.root={root}", *runs.QUIET, *overrides]
    return train(compose([*given, f"output_dir={folder}"]))


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), count=30, size=(24, 24))


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, run(folder, shapes, "trainer.max_epochs=8", "pictures=true")


def test_the_choices_are_said_and_stored(tmp_path, caplog):
    caplog.set_level(logging.INFO, "stn")
    root = write_shapes(tmp_path / "a", size=(300, 700))
    Image.new("RGB", (900, 90), "red").save(root / "square/odd.png")
    run(tmp_path / "run", root, "trainer.max_steps=1")
    config = stored(tmp_path / "run")
    assert config["data"]["image_size"] == [40, 96] and config["trainer"]["max_epochs"] == 240
    assert config["model"]["normalize"] == "data" and config["optimizer"]["name"] == "muon"
    assert "data.image_size=[40,96]" in caplog.text and "trainer.max_epochs=240" in caplog.text
    assert "auto" not in str({key: config[key] for key in ("data", "model", "optimizer")})


def test_large_batches_still_get_200_steps(tmp_path, shapes, monkeypatch):
    monkeypatch.setattr("stn.training._start.choices._SAMPLES_TO_SEE", 1000)
    run(tmp_path, shapes, "data.batch_size=64", "trainer.max_steps=1")
    assert stored(tmp_path)["trainer"]["max_epochs"] == 200


@pytest.mark.parametrize(("val_size", "steps"), [(0.1, [16]), (0.8, [1, 2, 3, 4])])
def test_a_few_validation_pictures_pick_no_early_epoch(tmp_path, monkeypatch, val_size, steps):
    monkeypatch.setattr("stn.training._start.choices._MOST_EPOCHS", 4)
    monkeypatch.setattr("stn.training._start.choices._FEWEST_STEPS", 1)
    root = write_shapes(tmp_path / "a", count=70, size=(16, 16))
    run(tmp_path / "run", root, f"data.val_size={val_size}", "data.copies=exact")
    rows = runs.rows(tmp_path / "run/metrics.csv")
    assert [int(row["step"]) for row in rows if row["val_loss"]] == steps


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
    config, usual = stored(tmp_path / "run"), compose(["~recipe"])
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


def test_a_run_shows_its_mistakes_and_how_sure_its_score_is(trained):
    folder, summary = trained
    wrong = round((1 - summary["test_accuracy"]) * summary["test_samples"])
    assert (folder / "mistakes.png").exists() and len(runs.rows(folder / "mistakes.csv")) == wrong
    low, high = summary["test_accuracy_interval"]
    assert low < summary["test_accuracy"] <= high and 0.5 <= summary["test_confidence"] <= 1


@pytest.mark.parametrize(("right", "count"), [(15, 24), (0, 3), (999, 1000)])
def test_the_interval_is_wilsons(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert interval_of(right / count, count) == pytest.approx(tuple(expected), abs=1e-4)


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
    predict(compose([*asked, f"min_confidence={(first + 1) / 2}"], command="predict"))
    (row,) = runs.rows(tmp_path / "a.csv")
    assert first >= second and (row["label"], row["label_2"]) == ("", other)


@pytest.mark.parametrize("truth", [0.5, 1, 3])
def test_the_temperature_of_known_chances_is_found(truth):
    torch.manual_seed(0)
    logits = 3 * torch.randn(3000, 5)
    labels = torch.multinomial((logits / truth).softmax(1), 1)[:, 0]
    task = stn.tasks.Classification()
    means = {
        name: each.double().mean(0) for name, each in task.scores(None, logits, labels).items()
    }
    assert task._temperature_for(means, len(labels)) == pytest.approx(truth, rel=0.12)


def test_the_head_is_as_sure_as_it_is_right():
    torch.manual_seed(0)
    labels, centres = torch.arange(1300) % 3, torch.randn(3, 40)
    features = 7 + centres[labels, None] + 4 * torch.randn(1300, 1, 40)
    head = linear_head.fit_head(
        features[:300], labels[:300], torch.arange(300) // 75, torch.ones(3)
    )
    chances, answers = (features[300:, 0] @ head.weight.T + head.bias).softmax(1).max(1)
    best = torch.cdist(features[300:, 0] - 7, centres).argmin(1)  # Bayes' rule
    accuracy = (answers == labels[300:]).float().mean()
    assert accuracy > (best == labels[300:]).float().mean() - 0.07
    assert abs(chances.mean() - accuracy) < 0.06


def test_the_head_finds_a_faint_feature_among_loud_ones():
    torch.manual_seed(0)
    labels, features = torch.arange(400) % 2, torch.randn(400, 1, 20)
    features[:, 0, 0] = 0.05 * labels + 0.005 * torch.randn(400)
    features[:, 0, 1] = 0
    head = linear_head.fit_head(
        features[:200], labels[:200], torch.arange(200) // 50, torch.ones(2)
    )
    answers = (features[200:, 0] @ head.weight.T + head.bias).argmax(1)
    assert (answers == labels[200:]).float().mean() > 0.97


TINY_BACKBONE = "timm/test_resnet"
FROZEN = ["model=st_backbone", f"model.backbone={TINY_BACKBONE}", "model.pretrained=true"]


@pytest.fixture
def described(monkeypatch):
    """Seeded weights in place of a download. Gives the sizes of the batches that they saw."""
    import timm

    create, describe, seen = timm.create_model, GlimpseBackbone.describe, []

    def offline(name, pretrained, **options):
        if pretrained and name != "test_resnet":
            raise ConnectionError("no network")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return create(name, False, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    monkeypatch.setattr(
        GlimpseBackbone, "describe", lambda self, x: seen.append(len(x)) or describe(self, x)
    )
    return seen


def test_a_frozen_backbone_sees_each_picture_once_and_then_fine_tunes(tmp_path, shapes, described):
    summary = run(tmp_path / "a", shapes, *FROZEN, "model.freeze=true")
    assert sum(described) == 60 + 2 and summary["train_steps"] == 0  # two try the model out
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
def test_turned_pictures_are_righted_by_a_model_that_saw_upright_ones(tmp_path):
    root = write_shapes(tmp_path / "a", count=40, size=(32, 32))
    for path in root.glob("*/*.png"):  # a mark at the top, which gives each an upright
        ImageDraw.Draw(picture := Image.open(path)).ellipse((13, 1, 19, 7), "red")
        picture.save(path)
    run(tmp_path / "run", root, "model=cnn", "model.localizer=angle", "trainer.max_epochs=2")
    (tmp_path / "new").mkdir()
    for angle in (-150, -40, 90):
        picture.rotate(angle, Image.Resampling.BILINEAR).save(tmp_path / f"new/{angle}.png")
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


@pytest.mark.slow
def test_choose_goes_on_without_a_download_and_after_an_interruption(
    tmp_path, shapes, described, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "stn")
    monkeypatch.setattr(trials, "_MOST_STEPS", 1)
    monkeypatch.setattr("stn.training._start.choices._MOST_EPOCHS", 1)
    monkeypatch.setattr("stn.training._start.choices._FEWEST_STEPS", 1)
    monkeypatch.setattr("stn.training._commands.choose._NEAR", -1)
    options = [f"data.root={shapes}", "data.image_size=24", f"output_dir={tmp_path}"]
    config = compose([*options, f"backbones=[timm/test_vit,{TINY_BACKBONE}]"], command="choose")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials, "try_network", interrupt)
        choose(config)
    assert "Going on without timm/test_vit" in caplog.text and "no network" in caplog.text
    caplog.clear()
    summary = choose(config)
    assert f"Trying {TINY_BACKBONE}\n" not in caplog.text and "Trying cnn" in caplog.text

    state = json.loads((tmp_path / "choice.json").read_text())
    names = [path.relative_to(shapes).as_posix() for path in sorted(shapes.glob("*/*.png"))]
    tested = {
        row["sample"] for row in runs.rows(tmp_path / "splits.csv") if row["split"] != "train"
    }
    scored = {
        names[i] for trial in state["trials"].values() for i in trial["right"] + trial["wrong"]
    }
    assert scored == set(names) - tested
    assert choose(config) == summary and stn.load(tmp_path).class_names == ["square", "triangle"]
    again = compose([f"output_dir={tmp_path}/again"], config_dir=tmp_path, config_name="config")
    assert train(again)["test_loss"] == pytest.approx(summary["test_loss"], rel=1e-3)
    assert main(["choose", *options, "seed=1"]) == 1


@pytest.mark.parametrize(
    ("right", "count", "shown"),
    [(205, 206, "99.5%"), (206, 206, "100%"), (99_999, 10**5, "99.999%")],
)
def test_a_mistake_is_not_rounded_away(right, count, shown):
    assert format_share(right / count, count) == shown
