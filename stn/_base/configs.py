"""Access to the package's YAML config files. Their keys' defaults are defined nowhere else."""

import functools
from pathlib import Path
from typing import Any

import yaml


def builtin_configs() -> Path:
    """Return the folder of built-in configs.

    It is inside the package if the package is installed, and next to the package in a source tree.
    """
    package = Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if (installed / "train.yaml").is_file() else package.parent / "configs"


@functools.cache
def defaults_in(name: str) -> dict[str, Any]:
    return yaml.safe_load((builtin_configs() / f"{name}.yaml").read_bytes())
