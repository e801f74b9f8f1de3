"""The libraries that each command imports, which decide how quickly it starts."""

import gc
import subprocess
import sys

import pytest
from PIL import Image

from stn.cli import _main, main
from tests.images import drawing

# Libraries that no command needs by default, even if they are installed.
OPTIONAL = {
    *("cv2", "kornia", "mlflow", "monai", "onnx", "onnxruntime", "optuna", "pandas"),
    *("SimpleITK", "sklearn", "tensorboard", "timm", "wandb"),
}
# Lightning and the large libraries that it imports.
LIGHTNING = {"lightning", "torchmetrics", "torchvision", "torch._dynamo", "sympy", "scipy.signal"}
HYDRA = {"hydra", "omegaconf"}
NUMERICAL = {"torch", "numpy", "matplotlib", "PIL"}


def imports_of(*arguments, folder):
    """Run Python with these arguments, and return the imported modules and the printed text."""
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    # Python doesn't list a package that `importlib.import_module` loads, but lists its submodules.
    return modules | {name.partition(".")[0] for name in modules}, result.stdout


def test_the_help_of_the_module_imports_no_large_library(tmp_path):
    modules, text = imports_of("-m", "stn", "--help", folder=tmp_path)
    assert "usage: stn" in text and "stn.cli" in modules
    assert not modules & (NUMERICAL | HYDRA | OPTIONAL)


def test_no_help_of_the_installed_command_imports_a_large_library(tmp_path):
    # Like the script that pip installs, this one has the name of the command.
    (tmp_path / "stn").write_text(
        "import sys\nfrom stn.cli import main\n"
        "for command in sys.argv[1:]:\n    main([command, '--help'])\n"
    )
    modules, text = imports_of("stn", *_main._COMMANDS, folder=tmp_path)
    assert text.count("example: stn") == len(_main._COMMANDS)
    assert not modules & (NUMERICAL | HYDRA | OPTIONAL)


def test_register_imports_nothing_of_the_trainer(tmp_path):
    Image.fromarray(drawing(0, 0, (32, 32))).save(tmp_path / "a.png")
    keys = ["fixed=a.png", "moving=a.png", "transform=translation", "output_dir=out"]
    modules, _ = imports_of("-m", "stn", "register", *keys, folder=tmp_path)
    assert "torch" in modules
    assert not modules & (LIGHTNING | HYDRA | OPTIONAL | {"matplotlib.pyplot"})


@pytest.mark.slow
def test_printing_a_config_does_not_import_lightning(tmp_path):
    modules, _ = imports_of("-m", "stn", "train", "--cfg", folder=tmp_path)
    assert "hydra" in modules and not modules & (LIGHTNING | OPTIONAL | {"matplotlib"})


@pytest.mark.slow
def test_train_imports_no_optional_library(tmp_path):
    modules, _ = imports_of("-m", "stn", "train", "trainer.max_steps=1", folder=tmp_path)
    assert "lightning" in modules and not modules & (OPTIONAL | {"nibabel"})


@pytest.mark.parametrize("is_enabled", [True, False])
def test_a_repeated_command_leaves_the_garbage_collector_as_it_was(is_enabled):
    main(["list", "model"])
    frozen, new_object = gc.get_freeze_count(), []
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert main(["list", "model"]) == 0
        assert gc.isenabled() == is_enabled and gc.get_freeze_count() <= frozen
        assert any(each is new_object for each in gc.get_objects())
    finally:
        gc.enable()
