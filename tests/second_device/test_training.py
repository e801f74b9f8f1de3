"""The trainer's commands, with every task, on a simulated GPU."""

import json

import numpy as np
import pytest
import torch

import stn
from stn._automation import suggestions, trials
from stn.cli import main
from stn.training import DataModule, compose, evaluate, predict
from tests import images
from tests.automation.helpers import TINY_BACKBONE
from tests.models.test_zoo import build
from tests.nn.helpers import randomize_heads
from tests.runs import SMALL_MODEL, at_batch, interrupt, read, resume, run
from tests.tasks.test_registry import SETTINGS

SHORT = ["~recipe", "data.limit=40", "data.batch_size=16", "trainer.max_steps=2"]
SHORT += ["trainer.enable_progress_bar=false"]


def on(gpu):
    return f"trainer.accelerator={gpu.accelerator}"


@pytest.mark.parametrize("task", stn.tasks.names())
def test_a_task_gives_the_same_scores_as_on_the_cpu(simulated, task, tmp_path):
    folder, settings = tmp_path / "run", [f"task={task}", *SETTINGS.get(task, SMALL_MODEL)]
    interrupt(folder, 1, *settings, on(simulated), base=SHORT)
    summary = resume(folder)

    common = [f"checkpoint={folder}", "allow=tests.pages.dataset"]
    for name, device in (("gpu", on(simulated)), ("cpu", "trainer.accelerator=cpu")):
        report = evaluate(
            compose([*common, device, f"output_dir={tmp_path / name}"], command="eval")
        )
        assert report["test_loss"] == pytest.approx(summary["test_loss"], rel=1e-3)

    data = DataModule(read(folder)["config"]["data"], task=stn.tasks.create(task))
    np.save(tmp_path / "new.npy", data.data.preview(3)[0].numpy())
    options = [f"checkpoint={folder}", f"input={tmp_path}/new.npy", "layout=NCHW"]
    options += [f"device={simulated.device}", f"output_dir={tmp_path}/predicted"]
    options += [f"transforms={tmp_path}/t.jsonl", f"straightened={tmp_path}/views"]
    assert len(predict(compose(options, command="predict"))) == 3


@pytest.mark.parametrize("model", stn.models.names())
def test_a_model_has_the_same_outputs_and_gradients_as_on_the_cpu(simulated, model):
    torch.manual_seed(0)
    network, inputs = build(model)
    expected = randomize_heads(network).eval()(inputs)
    outputs = network.to(simulated.device)(inputs.to(simulated.device))
    outputs.sum().backward()
    torch.testing.assert_close(outputs.cpu(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        ["data.distortion=rts", "optimizer=muon"],
        ["data.distortion=e", "optimizer=sgd", "trainer.gradient_clip_val=1"],
        ["data.distortion=cluttered", "model.transform=tps"],
        ["data.distortion=p", "model.transform=projective"],
    ],
    ids=" ".join,
)
def test_distortions_and_optimizers(simulated, options, tmp_path):
    summary = run(tmp_path, *options, *SMALL_MODEL, "pictures=false", on(simulated), base=SHORT)
    assert summary["train_steps"] == 2


def test_weight_averaging_does_not_wait_for_the_gpu(simulated, tmp_path):
    waits = []
    options = [*SMALL_MODEL, "callbacks=ema", "pictures=false", on(simulated), "data.batch_size=4"]
    with (
        at_batch(2, lambda *_: waits.append(simulated.waits)),
        at_batch(4, lambda *_: waits.append(simulated.waits)),
    ):
        run(tmp_path, *options, "trainer.max_steps=5", base=SHORT)
    assert waits[0] == waits[1]


@pytest.mark.usefixtures("backbone_batches")
def test_a_mac_uses_its_gpu_only_for_a_pretrained_backbone(simulated, tmp_path):
    run(tmp_path / "small", *SMALL_MODEL, "pictures=false", base=SHORT)
    assert (simulated.operations == 0) == simulated.is_apple
    before = simulated.operations
    backbone = ["model=st_backbone", f"model.backbone={TINY_BACKBONE}", "model.pretrained=true"]
    run(tmp_path / "backbone", *backbone, "pictures=false", base=SHORT)
    assert simulated.operations > before


@pytest.mark.usefixtures("backbone_batches")
def test_choose_on_photographs_skips_a_model_that_does_not_fit(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(suggestions, "_MAX_EPOCHS", 1)
    monkeypatch.setattr(suggestions, "_MIN_STEPS", 1)
    score = trials.score_frozen_backbone

    def score_if_small(settings, data):
        if settings.model.others["backbone"] != TINY_BACKBONE:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(settings, data)

    monkeypatch.setattr(trials, "score_frozen_backbone", score_if_small)
    root, folder = images.clean_folder(tmp_path / "images", per_class=12), tmp_path / "run"
    options = [f"backbones=[resnet50,{TINY_BACKBONE}]", f"device={simulated.accelerator}"]
    options += ["data.image_size=24", "data.augment=null"]
    assert main(["choose", f"data.root={root}", f"output_dir={folder}", *options]) == 0
    tried = json.loads((folder / "choice.json").read_text())["scores"]
    assert [name for name in tried if " px" in name] == [f"{TINY_BACKBONE} at 24 px"]
