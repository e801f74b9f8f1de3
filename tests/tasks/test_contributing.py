"""The layout and the task under examples/, added as CONTRIBUTING.md says."""

import json

import numpy as np
from PIL import Image

import stn
from examples import counting, json_lines
from stn.data import sources
from stn.training import compose, evaluate, predict
from tests.runs import QUIET, run


def test_a_layout_and_a_task_are_a_file_and_a_line_each(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LAYOUTS", (json_lines, *sources.LAYOUTS))
    monkeypatch.setitem(stn.tasks._TASKS.members, "counting", counting.Counting)
    random, lines = np.random.RandomState(0), []
    for i in range(100):
        dots = random.permutation(np.arange(16) <= i % 8).reshape(4, 4)
        Image.fromarray(dots).resize((8, 8)).save(tmp_path / f"{i}.png")
        lines.append(json.dumps({"image": f"{i}.png", "label": str(1 + i % 8)}))
    (tmp_path / "set.jsonl").write_text("\n".join(lines))
    data = ["data=image_folder", f"data.root={tmp_path}/set.jsonl", "data.batch_size=8"]
    options = ["task=counting", "model=fcn", "model.dropout=0", "trainer.max_epochs=20"]
    summary, checkpoint = (
        run(tmp_path / "run", *data, *options, base=QUIET),
        f"checkpoint={tmp_path}/run",
    )
    assert summary["task"] == "counting" and summary["test_miss"] < 1.5  # A constant guess gives 2.
    report = evaluate(compose([checkpoint, f"output_dir={tmp_path}/eval"], command="eval"))
    assert report["test_miss"] == summary["test_miss"]
    few, many = (
        predict(compose([checkpoint, f"input={tmp_path}/{i}.png"], command="predict"))
        for i in (0, 7)
    )
    assert float(few[0][1]) < 4 < float(many[0][1])
