import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stn
from stn import InputError
from stn._checkpoints.format import FORMAT_VERSION
from stn.training import compose, evaluate
from tests.runs import QUIET, OwnNet, resume, run
from tests.support.paths import REPOSITORY

# This folder holds one interrupted run for each format version. Never modify these files.
KEPT = Path(__file__).with_name("checkpoints")
CURRENT = KEPT / f"v{FORMAT_VERSION}/checkpoints/last.ckpt"
RAMP = torch.linspace(0, 1, 42 * 42).view(1, 1, 42, 42)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_still_opens_and_resumes(tmp_path, version):
    folder = shutil.copytree(KEPT / f"v{version}", tmp_path / "run")
    model = stn.load(folder / "checkpoints/last.ckpt")
    expected = torch.tensor(json.loads((folder / "ramp_logits.json").read_text()))
    assert not model.training and model.class_names == list("0123456789")
    torch.testing.assert_close(model(RAMP)[0], expected, atol=1e-4, rtol=1e-4)
    assert resume(folder)["train_steps"] == 15


def test_loading_needs_neither_lightning_nor_hydra():
    code = (
        "import sys, stn; stn.load(sys.argv[1]);"
        "print(*{'lightning', 'hydra', 'omegaconf', 'torchvision'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, CURRENT], cwd=REPOSITORY)
    assert output.strip() == b""


def test_loading_leaves_the_random_stream_alone():
    state = torch.get_rng_state()
    stn.load(CURRENT)
    assert torch.equal(torch.get_rng_state(), state)


def altered(path, **changes):
    torch.save(torch.load(CURRENT, weights_only=True) | changes, path)
    return path


def flip_a_weight(content):
    weights = torch.load(CURRENT, weights_only=True)["state_dict"]
    at = content.index(max(weights.values(), key=torch.numel).numpy().tobytes())
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "truncated or damaged"),
        (lambda content: content[: len(content) // 2], "truncated or damaged"),
        (flip_a_weight, "wrong checksum"),
        (lambda content: b"hello", "not an stn checkpoint"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(tmp_path, damage, message):
    (tmp_path / "bad.ckpt").write_bytes(damage(CURRENT.read_bytes()))
    with pytest.raises(InputError, match=rf"bad\.ckpt .*{message}"):
        stn.load(tmp_path / "bad.ckpt")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": None}, "not an stn checkpoint"),
        ({"format_version": FORMAT_VERSION + 1}, "newer .* upgrade"),
        ({"format_version": None}, "damaged: its 'format_version' is None"),
        ({"class_names": None}, "'class_names' is missing"),
        ({"state_dict": {}}, "don't fit"),
        ({"model": {"name": "st_cnnn", "options": {}}}, "st_cnn"),
    ],
)
def test_a_foreign_or_newer_file_gets_a_clear_error(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        stn.load(altered(tmp_path / "a.ckpt", **changes))


class TouchesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_not_run_even_under_a_name_like_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    altered("http_model.ckpt", extra=TouchesFile(tmp_path / "ran"))
    with pytest.raises(InputError, match="Python objects"):
        stn.load("http_model.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_module_that_a_checkpoint_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"allow='planted\.Net'"):
        stn.load(altered(tmp_path / "a.ckpt", model={"name": "planted.Net", "options": {}}))
    assert not (tmp_path / "ran").exists()


def test_own_model_and_data_open_only_when_allowed(tmp_path):
    model, data = "tests.runs.OwnNet", "tests.runs.own_dataset"
    own = [f"model={model}", "model.width=3"]
    own += [f"data={data}", "data.options.count=30", "data.num_workers=0"]
    summary = run(tmp_path / "run", *own, "trainer.max_epochs=1", base=QUIET)
    for allow in (OwnNet, [OwnNet], model):
        assert stn.load(tmp_path / "run", allow=allow).features.weight.shape == (3, 2, 3, 3)
    arguments = [f"checkpoint={tmp_path / 'run'}", f"output_dir={tmp_path / 'eval'}"]
    with pytest.raises(InputError, match=f"allow='{data}'"):
        evaluate(compose([*arguments, f"allow={model}"], command="eval"))
    allowed = evaluate(compose([*arguments, f"allow=[{model},{data}]"], command="eval"))
    assert allowed["test_loss"] == summary["test_loss"]
