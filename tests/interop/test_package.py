"""The package as a whole: its imports, its listed names and its docstring examples."""

import doctest
import importlib
import pkgutil
import subprocess
import sys

import pytest

import stn


def test_import_registers_the_operators_and_loads_torch_only():
    heavy = "{'lightning', 'hydra', 'torchvision', 'matplotlib', 'torch._dynamo'}"
    code = (
        "import sys, stn, torch; torch.ops.stn.flip(torch.ones(2), [0]);"
        f"stn.nn, stn.models, stn.backend(); print({heavy} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == "set()"


def test_docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(stn.__path__, "stn.")]
    names = [name for name in names if not name.startswith("stn.backends") and "__" not in name]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)


@pytest.mark.parametrize(
    "name", ["", ".functional", ".nn", ".geometry", ".models", ".data", ".tasks", ".training"]
)
def test_dir_shows_what_a_package_offers(name):
    package = importlib.import_module(f"stn{name}")
    assert set(package.__all__) <= set(dir(package))
    assert all(hasattr(package, member) for member in dir(package))
