"""The layout and the task of the architecture page, added as it says."""

import json
import re
from types import SimpleNamespace

import numpy as np
from PIL import Image

import stn
from stn.data import sources
from stn.training import compose, evaluate, predict
from tests.runs import QUIET, run
from tests.support.paths import REPOSITORY


def example_under(heading):
    page = (REPOSITORY / "docs/architecture.md").read_text(encoding="utf-8")
    exec(re.search(rf"(?s)### {heading}\n.*?```python\n(.*?)```", page)[1], names := {})
    return SimpleNamespace(**names)


def test_a_layout_and_a_task_are_a_file_and_a_line_each(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LAYOUTS", (example_under("A data layout"), *sources.LAYOUTS))
    monkeypatch.setitem(stn.tasks._TASKS.members, "counting", example_under("A task").Counting)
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
    assert summary["task"] == "counting" and summary["test_miss"] < 1.5  # the mean misses by 2
    report = evaluate(compose([checkpoint, f"output_dir={tmp_path}/eval"], command="eval"))
    assert report["test_miss"] == summary["test_miss"]
    few, many = (
        predict(compose([checkpoint, f"input={tmp_path}/{i}.png"], command="predict"))
        for i in (0, 7)
    )
    assert float(few[0][1]) < 4 < float(many[0][1])
