"""The `stn list` command, which prints the available configs and other named choices."""

import textwrap
from pathlib import Path

import stn.geometry
from stn._base.configs import builtin_configs
from stn._base.errors import InputError, unknown
from stn._base.files import read_text
from stn._checkpoints import pretrained
from stn.data import distortions
from stn.data.sources.datasets import TORCHVISION_SETS
from stn.training._config.catalog import GROUPS, config_files

_OWN = "or your own, as my_module.Class"


def show(kind: str | None, config_dir: str | None) -> None:
    folders = [builtin_configs()]
    if config_dir is not None:
        folders.append(Path(config_dir).expanduser())
        if not folders[-1].is_dir():
            raise InputError(f"--config-dir {config_dir} is not a folder")
    sections = {group: (f"{group}=", _describe(group, folders)) for group in GROUPS} | {
        "transform": ("model.transform=", _wrap([*stn.geometry.names(), _OWN])),
        "localizer": ("model.localizer=", _wrap(["conv", "heatmap", "angle", _OWN])),
        "distortion": ("data.distortion=", _wrap(distortions.names())),
        "pretrained": ("checkpoint= or init=", _wrap(pretrained.names())),
        "dataset": ("data=torchvision data.dataset=", _wrap(sorted(TORCHVISION_SETS))),
    }
    if kind is not None and kind.removesuffix("s") not in sections:
        raise unknown("kind", kind, sections)
    chosen = sections.values() if kind is None else [sections[kind.removesuffix("s")]]
    print("\n\n".join(f"{heading}\n{body}" for heading, body in chosen))


def _describe(group: str, folders: list[Path]) -> str:
    """Return one line for each config in `group`, with its name and its file's first comment."""
    lines = []
    for folder in folders:
        for name, path in config_files(folder, group).items():
            comments = [line for line in read_text(path).splitlines() if line.startswith("#")]
            description = next((line for line in comments if "@package" not in line), "")
            lines.append(f"  {name:22} {description.lstrip('# ')}".rstrip())
    return "\n".join(lines)


def _wrap(names: list[str]) -> str:
    return textwrap.fill(", ".join(names), 96, initial_indent="  ", subsequent_indent="  ")
