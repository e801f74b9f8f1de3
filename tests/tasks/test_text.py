import itertools
import json
import math
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional.text import char_error_rate

import stn
from stn.data import distortions
from stn.tasks import Text
from stn.training import DataModule, compose
from tests.pages import run_walk_through
from tests.runs import SHORT, rows, run

ALPHABET = "07京"


def noise(seed):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (12, 40), np.uint8))


def stripes(text):
    """Each character is a block at a height of its own."""
    pixels = np.zeros((12, 40), np.uint8)
    for place, character in enumerate(text):
        top = 4 * ALPHABET.index(character)
        pixels[top : top + 4, 10 * place + 2 : 10 * place + 8] = 255
    return Image.fromarray(pixels)


def write_words(root, words, name="labels.csv"):
    root.mkdir(exist_ok=True)
    for i in range(len(words)):
        noise([i, len(words)]).save(root / f"{i}.png")
    lines = ["file;Text;remark", *(f"{i}.png;{word};" for i, word in enumerate(words))]
    (root / name).write_text("\n".join(lines), encoding="utf-8")
    return root / name


def labels_of(*overrides, **options):
    data = DataModule(compose(["data=csv", *overrides])["data"], task=Text(**options))
    return ["".join(chr(c) for c in row if c >= 0) for row in data.data.targets.tolist()]


def logits_for(texts, alphabet):
    steps = [[n for c in text for n in (1 + alphabet.index(c), 0)] for text in texts]
    return 9.0 * torch.eye(1 + len(alphabet))[torch.tensor([(s + [0] * 16)[:16] for s in steps])]


def test_labels_stay_text(tmp_path):
    words = ["007", "7", "7.0", "1e3", "NaN", "a b", "=1+1", "Ab", "京A"]
    train, test = (
        write_words(tmp_path / "a", words),
        write_words(tmp_path / "b", ["much\u00a0longer"]),
    )
    assert labels_of(f"data.root={train}", f"data.test_root={test}") == [*words, "much longer"]


def test_labels_from_file_names(tmp_path):
    for name in ("007_a.png", "07_b.PNG", "cafe\u0301_c.png"):
        noise(list(name.encode())).save(tmp_path / name)
    assert labels_of(f"data.root={tmp_path}") == ["007_a", "07_b", "café_c"]
    assert labels_of(f"data.root={tmp_path}", pattern="(.*)_") == ["007", "07", "café"]
    with pytest.raises(stn.InputError, match=r"task\.pattern doesn't match caf"):
        labels_of(f"data.root={tmp_path}", pattern=r"\d+")


@pytest.mark.parametrize(
    ("word", "message"),
    [("", "the label is empty"), ("aaaa", "the label 'aaaa' needs 7 steps, but the model has 6")],
)
def test_a_bad_label_is_named_before_training(tmp_path, word, message):
    file = write_words(tmp_path / "set", ["abcdef"] * 11 + [word])
    overrides = ["data=csv", f"data.root={file}", "model=st_crnn", "model.glimpse_size=[8,24]"]
    with pytest.raises(stn.InputError, match=rf"labels\.csv, line 13: {message}"):
        run(tmp_path / "run", *overrides, base=SHORT)
    assert not (tmp_path / "run").exists()


def test_scores_count_unseen_characters_and_long_labels_as_errors():
    draw, task = random.Random(0), Text(alphabet="abc")
    truths = ["".join(draw.choices("abcx", k=draw.randint(1, 5))) for _ in range(40)] + ["a" * 9]
    guesses = [word.replace("x", "c")[: draw.randint(0, 8)] for word in truths]
    outputs = logits_for(guesses, "abc")
    assert task.decode(outputs) == guesses
    scores = task.scores(None, outputs, task.encode(truths))
    metrics = task.metrics({name: each.double().mean(0) for name, each in scores.items()})
    assert metrics["word_accuracy"] == pytest.approx(np.mean(np.array(truths) == guesses))
    assert metrics["character_error_rate"] == pytest.approx(float(char_error_rate(guesses, truths)))
    assert 0 < metrics["loss"] < math.inf
    with pytest.raises(stn.InputError, match="needs 17 steps"):
        task.loss(None, outputs[:1], task.encode(truths[-1:]))


@pytest.mark.parametrize(
    ("direction", "label", "drawn"),
    [
        ("rtl", "אבג דה", "הד גבא"),
        ("rtl", "אב 12.5 גד", "דג 12.5 בא"),
        ("rtl", "אב ab cd גד", "דג ab cd בא"),
        ("rtl", "سنة ٢٠٢٤", "٢٠٢٤ ةنس"),
        ("ltr", "ab אב גד cd", "ab דג בא cd"),
        ("visual", "אבג", "אבג"),
    ],
)
def test_labels_are_learned_as_drawn_and_predicted_in_reading_order(direction, label, drawn):
    task = Text(alphabet=label, direction=direction)
    assert task.encode([label])[0].tolist() == list(map(ord, drawn))
    classes = torch.tensor([n for c in drawn for n in (1 + task.alphabet.index(c), 0)])
    outputs = 20 * torch.eye(1 + len(task.alphabet))[classes][None]
    assert task.predict(None, outputs, (), None) == [(label, pytest.approx(1, abs=1e-3))]


def test_the_direction_is_that_of_most_characters(tmp_path):
    file = write_words(tmp_path, ["אב 12", "גד", "הו", "x"])
    assert labels_of(f"data.root={file}") == ["12 בא", "דג", "וה", "x"]


def test_loss_and_confidence_sum_over_every_alignment():
    torch.manual_seed(0)
    task, outputs = Text(alphabet="ab"), 2 * torch.randn(8, 4, 3)
    for logits, (text, confidence) in zip(
        outputs, task.predict(None, outputs, (), None), strict=True
    ):
        probability = sum(
            float(logits.softmax(1)[range(4), path].prod())
            for path in itertools.product(range(3), repeat=4)
            if "".join(" ab"[k] for k, _ in itertools.groupby(path) if k) == text
        )
        assert confidence == pytest.approx(probability, abs=1e-5)
        if text:
            loss = task.loss(None, logits[None], task.encode([text]))
            assert loss == pytest.approx(-math.log(probability) / len(text), rel=1e-4)


def test_curved_strings_hold_their_labels_in_order():
    images = torch.zeros(600, 6, 28, 28)
    images[range(600), torch.arange(600) % 6, 6:22, 8:20] = 1
    generator = torch.Generator().manual_seed(0)
    inputs, targets = distortions.create("text")(images, torch.arange(600), generator)
    used = targets >= 0
    assert torch.equal(targets[used], torch.arange(600).view(100, 6)[used])
    assert set(used.sum(1).tolist()) == {3, 4, 5, 6}
    ink = inputs.sum((2, 3))
    assert torch.equal(ink > 0, used) and ink[used].min() > 0.55 * 16 * 12
    x = (inputs.sum(2) * torch.arange(144)).sum(2) / ink
    y = (inputs.sum(3) * torch.arange(64)).sum(2) / ink
    assert (x.diff()[used[:, 1:]] > 5).all()
    assert (y[:, 0] - 2 * y[:, 1] + y[:, 2]).std() > 2  # a straight line would give 0


@pytest.mark.slow
def test_the_walk_through_reads_new_words(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    words = ["".join(w) for n in range(1, 5) for w in itertools.product(ALPHABET, repeat=n)]
    for word in words:
        folder = tmp_path / ("new_photos" if word == "007" else "plates")
        folder.mkdir(exist_ok=True)
        stripes(word).save(folder / f"{word}.png")
    small = ["model.widths=[8]", "model.localizer_widths=[4]", "model.hidden=12"]
    small += ["data.image_size=[12,40]", "model.glimpse_size=[12,40]", "data.batch_size=8"]
    small += ["trainer.max_epochs=10", "optimizer.lr=0.02", "trainer.check_val_every_n_epoch=10"]
    run_walk_through("text.md", *small, "optimizer.localizer_lr_scale=0.01")

    assert [row["text"] for row in rows("texts.csv")] == ["007"]
    session = onnxruntime.InferenceSession("reader.onnx")
    alphabet = json.loads(session.get_modelmeta().custom_metadata_map["alphabet"])
    assert alphabet == list(ALPHABET) == stn.load("reader").alphabet
    (logits,) = session.run(None, {"images": np.float32(stripes("007"))[None, None] / 255})
    assert "".join(alphabet[k - 1] for k, _ in itertools.groupby(logits[0].argmax(1)) if k) == "007"
