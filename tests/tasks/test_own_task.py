"""The segmentation example, and how targets are transformed together with their images."""

import json
import re
import shlex
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import stn
from stn.cli import main
from stn.training import DataModule, compose
from tests.images import save_with_exif_rotation
from tests.runs import QUIET, rows
from tests.support.paths import REPOSITORY

PAGE = (REPOSITORY / "docs/own-task.md").read_text(encoding="utf-8")
COMMANDS = re.search(r"(?s)```sh\n(.*?)```", PAGE)[1]
CODE = (REPOSITORY / "examples/segmentation.py").read_text(encoding="utf-8")


@pytest.fixture
def page(tmp_path, monkeypatch):
    (tmp_path / "segmentation.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield __import__("segmentation")
    del sys.modules["segmentation"]


def scene(seed, size=None):
    """Return an image of colored blocks, and a mask in which each color is one class."""
    random = np.random.RandomState(seed)
    height, width = size or random.randint(50, 90, 2)
    blocks = Image.fromarray(random.randint(0, 3, (3, 3)).astype(np.uint8))
    mask = np.array(blocks.resize((width, height), Image.Resampling.NEAREST))
    return np.eye(3, dtype=np.uint8)[mask] * 255, mask


def write_streets(root, count=24, size=None):
    lines = ["path;mask;split"]
    for i in range(count):
        split = ("val", "test", "train", "train")[i % 4]
        (root / split).mkdir(parents=True, exist_ok=True)
        image, mask = scene(i, size)
        save_with_exif_rotation(Image.fromarray(image), root / f"{split}/{i}.jpg")
        Image.fromarray(mask).save(root / f"mask{i}.png")
        lines.append(f"{split}/{i}.jpg;MASK{i}.png;{split}")
    (root / "list.csv").write_text("\n".join(lines))
    return ["data=csv", f"data.root={root}/list.csv"]


def test_the_page_runs(page, tmp_path):
    assert len(CODE.splitlines()) < 100
    onnxruntime = pytest.importorskip("onnxruntime")
    write_streets(tmp_path / "streets")
    allow = re.search(r"ALLOW='(.*)'", COMMANDS)[1]
    for line in re.findall(r"(?m)^stn (.*)", COMMANDS.replace("\\\n", "").replace("$ALLOW", allow)):
        small = [*QUIET, "data.image_size=[24,32]", "data.batch_size=4"] * ("task=" in line)
        assert main([*shlex.split(line), *small]) == 0

    truths = {
        row["mask"]: scene(int(re.search(r"\d+", row["mask"])[0])) for row in rows("masks.csv")
    }
    assert len(truths) == 6
    for path, (_, mask) in truths.items():
        assert (np.array(Image.open(path)) == mask).mean() > 0.9

    model = stn.load("run", allow=[page.Net, page.Segmentation])
    config = compose(["resume=run"])
    inputs, masks = DataModule(config["data"], task=page.Segmentation(11)).data.preview(99, "test")
    (logits,) = onnxruntime.InferenceSession("streets.onnx").run(
        ["logits"], {"images": inputs.numpy()}
    )
    np.testing.assert_allclose(logits, model(inputs).detach(), atol=1e-3)
    predicted, masks = logits.argmax(1), masks.numpy()
    overlaps = [
        ((predicted == c) & (masks == c)).sum() / ((predicted == c) | (masks == c)).sum()
        for c in np.union1d(predicted, masks)
    ]
    for summary in ("run/summary.json", "run/report/summary.json"):
        assert json.loads((tmp_path / summary).read_text())["test_mean_iou"] == pytest.approx(
            np.mean(overlaps)
        )


def random_crops():
    class Crops:
        def __init__(self, reach):
            self.reach = reach

        def __len__(self):
            return 24

        def __getitem__(self, index):
            image, mask = scene(index, (90, 90))
            top = int(torch.randint(self.reach, ()))
            return Image.fromarray(image[top : top + 70]), Image.fromarray(mask[top : top + 70])

    return {"train": Crops(20), "val": Crops(1), "test": Crops(1)}


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
@pytest.mark.parametrize(
    ("source", "augment"),
    [("table", "null"), ("table", "r"), ("large", "e"), ("array", "p"), ("dataset", "null")],
)
def test_masks_follow_resizing_and_augmentation(
    page, tmp_path, monkeypatch, resize, source, augment
):
    if source == "array":
        monkeypatch.setattr("stn.tasks.base._MAX_TARGET_BYTES", 0)
        images, masks = zip(*(scene(i, (51, 80)) for i in range(12)), strict=True)
        np.savez("set.npz", x=np.stack(images), y=np.stack(masks))
        data = ["data=arrays", "data.root=set.npz"]
    elif source == "dataset":
        data = [f"data={__name__}.random_crops", "data.num_workers=1", "data.batch_size=8"]
    else:  # a large JPEG is decoded at a reduced size
        data = write_streets(tmp_path / "set", 8, (900, 500) if source == "large" else None)
    overrides = [
        *data,
        f"data.resize={resize}",
        "data.image_size=[48,60]",
        f"data.augment={augment}",
    ]
    module = DataModule(compose(overrides)["data"], task=page.Segmentation(3))
    for batch in module.train_dataloader():
        inputs, masks, *_ = module.data.prepare(batch, "cpu", training=True)
        level, color = inputs.max(1)
        assert (masks == color)[level > 0.7].float().mean() > 0.995
        assert ((masks == 255) == (level < 0.25)).float().mean() > 0.97
    module.teardown()


def test_a_wrong_mask_is_named_with_its_line(page, tmp_path):
    config = compose([*write_streets(tmp_path, 8), "data.image_size=16"])["data"]
    with pytest.raises(stn.InputError, match="can't follow"):
        DataModule(config | {"distortion": "cluttered"}, task=page.Segmentation(3))
    Image.new("L", (5, 5)).save(tmp_path / "mask3.png")
    with pytest.raises(stn.InputError, match=r"list\.csv, line 5: the mask has shape"):
        DataModule(config, task=page.Segmentation(3))
    (tmp_path / "mask3.png").unlink()
    with pytest.raises(stn.InputError, match=r"line 5: .*No such file"):
        DataModule(config, task=page.Segmentation(3))


class Inverted(stn.tasks.Classification):
    """A custom loss that trains the model to predict the wrong digit."""

    def loss(self, inputs, outputs, targets):
        return super().loss(inputs, outputs, (targets + 1) % 10)


def test_a_custom_loss(tmp_path):
    overrides = ["model=fcn", "data.distortion=null", "data.limit=300", "trainer.max_epochs=3"]
    summary = stn.training.train(
        compose([*QUIET, *overrides, f"task={__name__}.Inverted", f"output_dir={tmp_path}"])
    )
    assert summary["test_accuracy"] < 0.1 and summary["test_loss"] > 3
