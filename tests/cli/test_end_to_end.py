import json
import os
import signal
import unicodedata

import numpy as np
import pytest
from PIL import Image

from stn.cli import main
from tests.images import CLASSES, clean_folder, drawing, messy_folder
from tests.runs import (
    QUIET,
    SMALL_MODEL,
    image_folder_overrides,
    rows,
    same_weights,
    saved_step,
    started,
    wait_until,
)


def test_from_a_messy_folder_through_a_kill_to_onnxruntime(tmp_path, monkeypatch, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    messy_folder(tmp_path / "my photos, 2024")
    train = [
        "train",
        *SMALL_MODEL,
        *QUIET,
        *image_folder_overrides("my photos, 2024"),
        "trainer.max_epochs=25",
    ]
    with started(*train, "output_dir=run", log=tmp_path / "log") as process:
        wait_until(lambda: saved_step("run") > 0, process, tmp_path / "log")
        process.send_signal(signal.SIGSTOP)
        assert main(["train", "resume=run"]) == 1 and "in use" in capsys.readouterr().err
        process.kill()
    assert not (tmp_path / "run/summary.json").exists()
    assert main(["train", "resume=run"]) == main([*train, "output_dir=unbroken"]) == 0
    assert same_weights("run", "unbroken")

    checkpoint = "checkpoint=run/checkpoints/best.ckpt"
    assert main(["predict", checkpoint, "input=my photos, 2024", "output=labels.csv"]) == 0
    table = rows("labels.csv")
    truth = [unicodedata.normalize("NFC", row["path"].split("/")[1]) for row in table]
    assert len(table) == 48 and [row["label"].lstrip("'") for row in table] == truth

    assert main(["export", checkpoint, "output=model.onnx"]) == 0
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    fresh = [Image.fromarray(drawing(label, 99)).resize((16, 16)) for label in range(3)]
    images = np.stack(fresh).transpose(0, 3, 1, 2).astype(np.float32) / 255
    assert [names[i] for i in session.run(None, {"images": images})[0].argmax(1)] == list(CLASSES)


@pytest.mark.slow
def test_memory_stays_bounded_with_ten_times_as_many_images(tmp_path):
    # At 64x64 the larger set would take 586 MB in memory.
    images = sorted(clean_folder(tmp_path / "source", 10).glob("*/*.png"))
    peaks = []
    for count in (5_000, 50_000):
        for i in range(count):
            image = images[i % len(images)]
            (tmp_path / f"{count}/{image.parent.name}").mkdir(parents=True, exist_ok=True)
            os.link(image, tmp_path / f"{count}/{image.parent.name}/{i}.png")
        data = [*image_folder_overrides(count), "data.image_size=64", "data.batch_size=64"]
        arguments = ["train", *SMALL_MODEL, *QUIET, *data, "trainer.max_epochs=1"]
        with started(*arguments, log=tmp_path / "log") as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, (tmp_path / "log").read_text()
        peaks.append(usage.ru_maxrss)
    assert peaks[1] < 1.15 * peaks[0]
