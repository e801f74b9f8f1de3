"""The pretrained models that come with the package.

Each is a safetensors file. Its metadata holds the checkpoint's other entries as JSON.
"""

import json
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn._checkpoints.format import Checkpoint, check_content

FOLDER = Path(__file__).parents[1] / "weights"
SUFFIX = ".safetensors"
_KEY = "stn"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob(f"*{SUFFIX}"))


def path_of(name: str) -> Path:
    return FOLDER / f"{name}{SUFFIX}"


def read_weights(path: Path) -> Checkpoint:
    """Read a safetensors file that `write_weights` wrote, and return it as a checkpoint."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_KEY)
            state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        content = json.loads(header) if header else None
    except (safetensors.SafetensorError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged ({first_line(error)})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds tensors, but is not an stn checkpoint")
    return check_content(path, {**content, "state_dict": state})


def write_weights(path: Path, checkpoint: Checkpoint) -> None:
    """Save a checkpoint as a safetensors file for distribution.

    The training state and local paths are removed. Tensors with two or more dimensions are stored
    in float16.
    """
    state = {
        key: tensor.to(torch.float16).contiguous() if tensor.ndim > 1 else tensor
        for key, tensor in checkpoint["state_dict"].items()
    }
    header = {
        key: value for key, value in checkpoint.items() if key not in ("state_dict", "training")
    }
    config = header["config"]
    header["config"] = {**config, "output_dir": None, "resume": None}
    header["config"]["data"] = {
        key: None if key.endswith(("root", "image_dir")) else value
        for key, value in config["data"].items()
    }
    header["data"] = {key: value for key, value in header["data"].items() if key != "record"}
    header["data"]["samples"] = 0
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(state, {_KEY: json.dumps(header)}))
