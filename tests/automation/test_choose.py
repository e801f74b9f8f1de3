"""`stn choose`."""

import json
import logging
import socket
import sys

import numpy as np
import pytest

import stn
from stn._automation import backbones, suggestions, trials
from stn.models._backbone import GlimpseBackbone
from stn.training import choose, compose, train
from tests import inspection, runs
from tests.automation.helpers import TINY_BACKBONE
from tests.support.paths import REPOSITORY


@pytest.fixture(autouse=True)
def short_networks(monkeypatch):
    monkeypatch.setattr(suggestions, "_MAX_EPOCHS", 1)
    monkeypatch.setattr(suggestions, "_MIN_STEPS", 1)


@pytest.fixture(scope="module")
def colors(tmp_path_factory):
    """Classes that a backbone with random weights separates, but a CNN after one step does not."""
    root, random = tmp_path_factory.mktemp("colors"), np.random.default_rng(0)
    for label in range(6):
        color = 0.3 + 0.4 * np.unpackbits(np.uint8(label + 1))[-3:]
        for index in range(15):
            inspection.save(
                color + 0.05 * random.standard_normal((24, 24, 3)), root / f"{label}/{index}.png"
            )
    return root


def chosen(root, folder, *options):
    given = [f"data.root={root}", f"output_dir={folder}", *options]
    return choose(compose(given, command="choose"))


def saved_state(folder):
    return json.loads((folder / "choice.json").read_text())


SMALL = [f"backbones=[{TINY_BACKBONE}]", "data.image_size=24"]


def test_a_backbone_wins_where_it_is_better(tmp_path, colors, backbone_batches, monkeypatch):
    monkeypatch.setattr(trials, "steps_of_run", lambda *_: 1)
    summary = chosen(colors, tmp_path, *SMALL)
    assert (summary["model"], summary["test_accuracy"]) == ("st_backbone", 1)
    assert list(saved_state(tmp_path)["scores"])[:2] == [f"{TINY_BACKBONE} at 24 px", "cnn"]
    names = [path.relative_to(colors).as_posix() for path in sorted(colors.glob("*/*.png"))]
    trained = {
        row["sample"] for row in runs.rows(tmp_path / "splits.csv") if row["split"] == "train"
    }
    scored = {
        names[i]
        for each in saved_state(tmp_path)["scores"].values()
        for i in each["score"]["samples"]
    }
    assert scored == trained
    again = compose([f"output_dir={tmp_path}/again"], config_dir=tmp_path, config_name="config")
    assert train(again)["test_loss"] == pytest.approx(summary["test_loss"], rel=1e-3)


def test_a_network_wins_where_the_backbone_is_blind(tmp_path, backbone_batches, monkeypatch):
    describe = GlimpseBackbone.describe
    monkeypatch.setattr(
        GlimpseBackbone, "describe", lambda self, images: describe(self, 0 * images)
    )
    monkeypatch.setattr(suggestions, "_MAX_EPOCHS", 20)
    monkeypatch.setattr(sys.modules[choose.__module__], "_MAX_ACCURACY_GAP", -1)
    root = inspection.write_set(tmp_path / "set", inspection.red_left_of_green, per_class=40)
    summary = chosen(root, tmp_path / "run", *SMALL)
    assert summary["model"] == saved_state(tmp_path / "run")["best"] == "cnn"
    assert summary["test_accuracy"] > 0.9


def test_the_search_resumes_however_the_path_is_spelled(
    tmp_path, colors, backbone_batches, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "stn")
    monkeypatch.setattr(sys.modules[choose.__module__], "_MAX_ACCURACY_GAP", -1)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials.Trial, "train", interrupt)
        chosen(colors, tmp_path, *SMALL)
    caplog.clear()
    monkeypatch.chdir(colors.parent)
    summary = chosen(f"{colors.name}/", tmp_path, *SMALL)
    assert f"Trying {TINY_BACKBONE}" not in caplog.text and "Trying cnn" in caplog.text
    assert chosen(colors, tmp_path, *SMALL) == summary
    with pytest.raises(stn.InputError, match="overwrite=true"):
        chosen(colors, tmp_path, *SMALL, "seed=1")
    assert chosen(colors, tmp_path, *SMALL, "seed=1", "overwrite=true")["seed"] == 1
    assert saved_state(tmp_path)["request"]["seed"] == 1


def test_a_mistyped_backbone_is_named_and_skipped(
    tmp_path, colors, backbone_batches, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "stn")
    monkeypatch.setattr(sys.modules[choose.__module__], "_MAX_ACCURACY_GAP", -1)
    wrong = ["timm/resnet18.a1_in1", "timm/resnot18", "resnot18"]
    chosen(colors, tmp_path, f"backbones=[{','.join(wrong)},{TINY_BACKBONE}]")
    assert all(f"Skipping {name} at" in caplog.text for name in wrong)
    assert "resnet18.a1_in1k" in caplog.text
    assert list(saved_state(tmp_path)["scores"]) == [
        *(f"{TINY_BACKBONE} at {side} px" for side in (112, 160)),
        "cnn",
    ]


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("vit_b_32", False),
        ("timm/resnet18", True),
        ("timm/test_vit", True),
    ],
)
def test_a_backbone_that_needs_its_own_size_is_known(backbone, expected):
    assert backbones.accepts_side(backbone, backbones.pretraining_side(backbone))
    assert backbones.accepts_side(backbone, 112) == expected


def test_an_unreachable_host_is_probed_once_and_cached_weights_are_used(
    tmp_path, colors, monkeypatch, caplog
):
    import timm
    from huggingface_hub import constants
    from safetensors.torch import save_file

    caplog.set_level(logging.INFO, "stn")
    entry = tmp_path / "hub/models--timm--test_resnet.r160_in1k"
    for folder in ("refs", f"snapshots/{'0' * 40}"):
        (entry / folder).mkdir(parents=True)
    (entry / "refs/main").write_text("0" * 40)
    weights = timm.create_model("test_resnet").state_dict()
    save_file(weights, entry / f"snapshots/{'0' * 40}/model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(backbones, "_PROBE_SECONDS", 0.1)
    monkeypatch.setattr(sys.modules[choose.__module__], "_MAX_ACCURACY_GAP", -1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:  # This server never responds.
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        options = [f"backbones=[timm/test_vit,{TINY_BACKBONE}]", "data.image_size=32"]
        summary = chosen(colors, tmp_path / "run", *options)
    assert caplog.text.count("can't be reached") == 1 and summary["model"] == "st_backbone"
    assert "Skipping timm/test_vit" in caplog.text and "Trying cnn" in caplog.text


def test_the_manual_names_the_terms_of_each_default_backbone():
    terms = (REPOSITORY / "docs/photographs.md").read_text().partition("Terms of use")[2]
    for backbone in [*compose(command="choose")["backbones"], "resnet18"]:
        assert f"| `{backbone}`" in terms
