"""The shipped models, and fine-tuning."""

import json
import math

import pytest
import safetensors.torch
import torch
from PIL import Image, ImageDraw

import stn
from stn import InputError
from stn._checkpoints import pretrained
from stn._checkpoints.opening import open_checkpoint
from stn.training import compose, evaluate, export, predict
from tests.images import clean_folder, opened
from tests.runs import QUIET, OwnNet, image_folder_overrides, read, resume, run
from tests.support.paths import REPOSITORY

NAME = "st_cnn_mnist_r"
BRIEF = [*QUIET, "data.limit=64", "trainer.max_epochs=1"]


def published(name):
    """The test error that the results page gives for these weights."""
    lines = (REPOSITORY / "docs/results.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| `{name}` |"))
    return float(row.split("|")[-2])


@pytest.mark.parametrize("name", [name for name in pretrained.names() if "_mnist_" in name])
def test_each_model_is_near_its_published_error_on_the_bundled_digits(name, tmp_path):
    overrides = [f"checkpoint={name}", "data=mnist_sample", f"output_dir={tmp_path}", "mistakes=0"]
    report = evaluate(compose([*overrides, "trainer.accelerator=cpu"], command="eval"))
    expected = published(name)
    assert report["test_samples"] == 2000
    if "test_error" in report:
        assert report["test_error"] == pytest.approx(expected, rel=0.2)
    else:  # Allow three standard errors, and 30% more because MNIST's first test digits are harder.
        fraction, right = (
            expected / 100,
            report.get("test_word_accuracy", report.get("test_accuracy")),
        )
        assert 1 - right < 1.3 * fraction + 3 * math.sqrt(fraction / 2000)


def test_the_traffic_sign_model_knows_drawn_signs(tmp_path):
    signs = {name: Image.new("RGB", (96, 96), (110, 120, 110)) for name in ("13", "15", "17")}
    give_way, no_vehicles, no_entry = map(ImageDraw.Draw, signs.values())
    give_way.polygon([(10, 14), (86, 14), (48, 84)], "white", (190, 30, 30), 9)
    no_vehicles.ellipse((10, 10, 86, 86), "white", (190, 30, 30), 10)
    no_entry.ellipse((10, 10, 86, 86), (190, 30, 30))
    no_entry.rectangle((19, 41, 77, 55), "white")
    for name, sign in signs.items():
        sign.save(tmp_path / f"{name}.png")
    rows = predict(compose(["checkpoint=st_cnn_gtsrb", f"input={tmp_path}"], command="predict"))
    assert [int(row[1]) for row in rows] == [13, 15, 17]


def test_the_models_are_small_and_contain_no_local_path():
    paths = [pretrained.path_of(name) for name in pretrained.names()]
    assert 0 < sum(path.stat().st_size for path in paths) <= 10**7
    for path in paths:
        checkpoint = open_checkpoint(path)
        assert sum(p.numel() for p in stn.load(path).parameters()) <= (
            400_000 if "_mnist_" in path.name else 500_000
        )
        del checkpoint["state_dict"]
        assert '"/' not in json.dumps(checkpoint)


def test_a_pretrained_model_predicts_and_exports(tmp_path):
    digits = opened(name="mnist_sample")
    chosen = digits.splits["test"][:5].tolist()
    for index in chosen:
        Image.fromarray(digits.images[index][0].numpy()).save(tmp_path / f"{index}.png")
    rows = predict(compose([f"checkpoint={NAME}", f"input={tmp_path}"], command="predict"))
    assert [int(row[1]) for row in rows] == torch.from_numpy(digits.parts[0].samples.values.items)[
        chosen
    ].tolist()

    export(compose([f"checkpoint={NAME}", f"output={tmp_path / 'model.pt2'}"], command="export"))
    logits = torch.export.load(tmp_path / "model.pt2").module()(digits.images[chosen] / 255)
    assert torch.equal(
        logits.argmax(1), torch.from_numpy(digits.parts[0].samples.values.items)[chosen]
    )


def test_a_misspelled_name_and_bad_files(tmp_path):
    with pytest.raises(InputError, match=f"did you mean the pretrained '{NAME}'"):
        stn.load("st_cnn_mnst_r")
    path = tmp_path / "model.safetensors"
    path.write_bytes(pretrained.path_of(NAME).read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated or damaged"):
        stn.load(path)
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(InputError, match="not an stn checkpoint"):
        stn.load(path)


def test_fine_tuning_starts_from_the_trained_model(tmp_path):
    overrides = [f"init={NAME}", "data.distortion=r", "optimizer.lr=1e-5", "model.dropout=0.1"]
    assert run(tmp_path, *overrides, base=BRIEF)["test_accuracy"] > 0.9
    options = stn.models.options("st_cnn") | open_checkpoint(NAME)["model"]["options"]
    assert read(tmp_path)["model"]["options"] == options | {"dropout": 0.1, "localizer_options": {}}
    assert resume(tmp_path, "trainer.max_epochs=2")["train_steps"] == 2


def test_other_classes_and_channels_reinitialize_only_the_outer_layers(tmp_path):
    clean_folder(tmp_path / "data")
    frozen = [f"init={NAME}", "optimizer.lr=1e-12", *image_folder_overrides(tmp_path / "data")]
    run(tmp_path / "run", *frozen, base=BRIEF)
    before, after = dict(stn.load(NAME).named_parameters()), read(tmp_path / "run")["state_dict"]
    kept = [key for key in before if before[key].shape == after[key].shape]
    assert 0 < len(before) - len(kept) <= 4
    for key in kept:
        torch.testing.assert_close(after[key], before[key])


def test_fine_tuning_refuses_another_architecture_and_runs_no_code_unasked(tmp_path):
    with pytest.raises(InputError, match="doesn't fit the model"):
        run(tmp_path / "a", f"init={NAME}", "model=fcn", base=BRIEF)
    own = f"model={OwnNet.__module__}.OwnNet"
    run(tmp_path / "own", own, base=BRIEF)
    with pytest.raises(InputError, match="if you trust that code"):
        compose([f"init={tmp_path / 'own'}"])
    assert run(tmp_path / "b", f"init={tmp_path / 'own'}", own, base=BRIEF)["train_steps"] == 1
