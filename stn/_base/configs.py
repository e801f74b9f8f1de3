"""Access to the package's YAML config files.

If a setting appears in these files, its default value is defined only there, not in Python code.
"""

import functools
from pathlib import Path
from typing import Any

import yaml


def builtin_configs() -> Path:
    """Return the folder of built-in configs.

    In an installed package, the folder is `stn/configs`. In a source checkout, it is next to `stn`.
    """
    package = Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if (installed / "train.yaml").is_file() else package.parent / "configs"


@functools.cache
def defaults_in(name: str) -> dict[str, Any]:
    return yaml.safe_load((builtin_configs() / f"{name}.yaml").read_bytes())
