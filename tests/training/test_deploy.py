"""Evaluation reports and predictions, compared with direct calls of the model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import stn
from stn import InputError
from stn.training import compose, evaluate, predict
from tests.images import CLASSES, clean_folder, drawing, save_with_exif_rotation
from tests.runs import QUIET, SMALL_MODEL, image_folder_overrides, rows, run

CSV_ESCAPED_CLASSES = ["'=bar", *CLASSES[1:]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = image_folder_overrides(clean_folder(root / "set", 20))
    summary = run(
        root / "run", *data, "trainer.max_epochs=6", base=[*SMALL_MODEL, *QUIET, "~recipe"]
    )
    assert summary["test_accuracy"] == 1
    return root / "run"


def evaluated(checkpoint, folder, *overrides):
    arguments = [f"checkpoint={checkpoint}", f"output_dir={folder}", *overrides]
    return evaluate(compose(arguments, command="eval"))


def predicted(checkpoint, source, *overrides):
    return predict(
        compose([f"checkpoint={checkpoint}", f"input={source}", *overrides], command="predict")
    )


def as_input(pixels):
    small = Image.fromarray(pixels).resize((16, 16), Image.Resampling.BILINEAR)
    return torch.tensor(np.array(small)).permute(2, 0, 1)[None] / 255


def test_the_report_on_new_data_with_known_mistakes(trained, tmp_path):
    # The folder lacks one class, so its class indices differ from the model's.
    for name, drawn in (("café", [1, 1, 1, 2]), ("stripe", [2, 2])):
        (tmp_path / "new" / name).mkdir(parents=True)
        for i, label in enumerate(drawn):
            Image.fromarray(drawing(label, i, (30, 40))).save(tmp_path / "new" / name / f"{i}.png")
    summary = evaluated(trained, tmp_path, f"data.root={tmp_path / 'new'}")
    assert (summary["split"], summary["test_accuracy"]) == ("all", pytest.approx(5 / 6))
    confusion = [list(row.values()) for row in rows(tmp_path / "confusion.csv")]
    assert confusion == [
        ["'=bar", "0", "0", "0"],
        ["café", "0", "3", "1"],
        ["stripe", "0", "0", "2"],
    ]
    fractions = [(row["recall"], row["precision"]) for row in summary["per_class"]]
    assert fractions == [(None, None), (0.75, 1), (1, pytest.approx(2 / 3))]
    (mistake,) = rows(tmp_path / "mistakes.csv")
    assert (mistake["sample"], mistake["predicted"]) == ("café/3.png", "stripe")
    for name in ("confusion.png", "mistakes.png"):
        assert np.asarray(Image.open(tmp_path / name).convert("L")).std() > 0


def test_the_training_data_keeps_its_splits(trained, tmp_path):
    summary = evaluated(trained, tmp_path)
    assert (summary["split"], summary["test_samples"]) == ("test", 6)


def test_evaluation_refuses_unknown_classes_and_the_runs_own_folder(trained, tmp_path):
    clean_folder(tmp_path / "new", 1, classes=("stripe", "zebra"))
    with pytest.raises(InputError, match="not zebra"):
        evaluated(trained, tmp_path, "data=image_folder", f"data.root={tmp_path / 'new'}")
    with pytest.raises(InputError, match="holds a run"):
        evaluated(trained, trained)


def test_predictions_transforms_and_straightened_images(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "@new").mkdir()
    drawings = [drawing(label, 7, (30, 40)) for label in range(3)]
    for i, pixels in enumerate(drawings):
        save_with_exif_rotation(Image.fromarray(pixels), tmp_path / f"@new/{i}.png")
    predicted(
        trained, "@new", "output=out/p.csv", "transforms=t.jsonl", "straightened=s", "batch_size=2"
    )

    inputs = torch.cat([as_input(pixels) for pixels in drawings])
    confidences = stn.load(trained)(inputs).softmax(1).amax(1)
    table = rows("out/p.csv")
    assert [(row["path"], row["label"]) for row in table] == [
        (f"'@new/{i}.png", CSV_ESCAPED_CLASSES[i]) for i in range(3)
    ]
    assert [float(row["confidence"]) for row in table] == pytest.approx(
        confidences.tolist(), abs=1e-5
    )
    lines = [json.loads(line) for line in (tmp_path / "t.jsonl").read_text().splitlines()]
    theta = torch.tensor([line["transforms"][0]["matrix"] for line in lines])[:, :2]
    warped = F.grid_sample(inputs, F.affine_grid(theta, inputs.shape, False), align_corners=False)
    saved = np.stack([np.asarray(Image.open(f"s/{i}.png.png")) for i in range(3)])
    assert np.abs(saved - warped.permute(0, 2, 3, 1).numpy() * 255).max() < 0.6


def test_arrays_and_single_files_are_predicted(trained, tmp_path, capsys):
    np.save(tmp_path / "many.npy", np.stack([drawing(label, 7) for label in range(3)]))
    np.save(tmp_path / "one.npy", drawing(2, 7))
    Image.fromarray(drawing(1, 7)).save(tmp_path / "one.jpg")
    assert [row[1] for row in predicted(trained, tmp_path / "many.npy")] == list(CLASSES)
    assert [row[1] for row in predicted(trained, tmp_path / "one.npy")] == ["stripe"]
    capsys.readouterr()
    predicted(trained, tmp_path / "one.jpg")
    assert capsys.readouterr().out.startswith(f"path,label,confidence\r\n{tmp_path}/one.jpg,café,")


def test_an_unreadable_file_stops_prediction_unless_skipped(trained, tmp_path):
    clean_folder(tmp_path / "new", 1)
    (tmp_path / "new/bad.jpg").write_bytes(b"nothing")
    output = tmp_path / "p.csv"
    predicted(trained, tmp_path / "new/stripe", f"output={output}")
    earlier = output.read_text()
    again = [f"output={output}", "overwrite=true"]
    with pytest.raises(InputError, match=r"bad\.jpg"):
        predicted(trained, tmp_path / "new", *again)
    assert output.read_text() == earlier
    assert len(predicted(trained, tmp_path / "new", *again, "skip_unreadable=true")) == 3


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("output=labels.csv", "labels.csv"),
        ("transforms=t.jsonl", "t.jsonl"),
        ("straightened=views", "views/00000.png.png"),
    ],
)
def test_predictions_replace_a_file_only_when_asked(trained, tmp_path, monkeypatch, option, name):
    monkeypatch.chdir(tmp_path)
    source = clean_folder(tmp_path / "new", 2) / "stripe"
    predicted(trained, source, option)
    written = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(b"corrected")
    with pytest.raises(InputError, match="exists; add overwrite=true"):
        predicted(trained, source, option)
    assert (tmp_path / name).read_bytes() == b"corrected"
    predicted(trained, source, option, "overwrite=true")
    assert (tmp_path / name).read_bytes() == written
    assert {path.name for path in tmp_path.iterdir()} == {"new", Path(name).parts[0]}


def test_a_straightened_image_never_replaces_an_input(trained, tmp_path):
    source = clean_folder(tmp_path / "new", 1) / "stripe"
    (source / "00000.png.png").write_bytes(original := (source / "00000.png").read_bytes())
    with pytest.raises(InputError, match="is an input"):
        predicted(trained, source, f"straightened={source}", "overwrite=true")
    assert (source / "00000.png.png").read_bytes() == original


def test_a_report_is_refused_before_the_data_is_read(trained, tmp_path):
    (tmp_path / "confusion.csv").write_text("mine")
    with pytest.raises(InputError, match=r"confusion\.csv exists"):
        evaluated(trained, tmp_path, "data.root=nowhere")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    assert evaluated(trained, tmp_path, "overwrite=true")["test_samples"] == 6
    assert (tmp_path / "confusion.csv").read_text() != "mine"


def test_other_bit_depths_give_the_same_prediction_or_an_error(trained, tmp_path):
    gray = drawing(1, 7)[..., 1]
    Image.fromarray(gray).save(tmp_path / "bytes.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "16.png")
    Image.fromarray(gray.astype(np.uint16) * 16).save(tmp_path / "12.png")
    np.save(tmp_path / "floats.npy", gray / 255)
    np.save(tmp_path / "12.npy", gray.astype(np.uint16) * 16)
    ((_, label, confidence),) = predicted(trained, tmp_path / "bytes.png")
    expected = label, pytest.approx(confidence, abs=0.01)
    for name in ("16.png", "floats.npy"):
        assert predicted(trained, tmp_path / name)[0][1:] == expected
    for name in ("12.png", "12.npy"):
        with pytest.raises(InputError, match=r"white 255.* set value_range="):
            predicted(trained, tmp_path / name)
        assert predicted(trained, tmp_path / name, "value_range=[0,4080]")[0][1:] == expected


def test_an_output_cannot_replace_a_checkpoint(trained):
    with pytest.raises(InputError, match=r"ends in \.csv"):
        predicted(trained, trained, f"output={trained / 'checkpoints/best.ckpt'}")


def test_a_digit_is_centered_on_the_canvas_that_the_model_was_trained_on(tmp_path):
    run(tmp_path / "run", "trainer.max_steps=1", "model.transform=tps")
    digit = drawing(1, 0, (28, 28))[..., 1]
    Image.fromarray(digit).save(tmp_path / "digit.png")
    (row,) = predicted(tmp_path / "run", tmp_path / "digit.png", f"transforms={tmp_path}/t.jsonl")
    canvas = F.pad(torch.tensor(digit) / 255, [7] * 4)[None, None]
    assert row[2] == pytest.approx(
        stn.load(tmp_path / "run")(canvas).softmax(1).max().item(), abs=1e-6
    )
    assert np.shape(json.loads((tmp_path / "t.jsonl").read_text())["transforms"][0]["grid"]) == (
        28,
        28,
        2,
    )
