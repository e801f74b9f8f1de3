"""Access to the package's YAML config files, the only place that defines their keys' defaults."""

import functools
from pathlib import Path
from typing import Any

import yaml


def builtin_configs() -> Path:
    """Return the configs folder: inside an installed package, or beside it in a source tree."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if (installed / "train.yaml").is_file() else package.parent / "configs"


@functools.cache
def defaults_in(name: str) -> dict[str, Any]:
    return yaml.safe_load((builtin_configs() / f"{name}.yaml").read_bytes())
