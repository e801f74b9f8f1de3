"""The checkpoint format, which holds only tensors and plain containers.

Checkpoints are written atomically. Reading one runs no code from the file.
"""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from stn._base.errors import InputError, first_line
from stn._base.files import atomic_write
from stn._checkpoints.migration import migrate_checkpoint

FORMAT = "stn-checkpoint"
FORMAT_VERSION = 4

CHECKPOINTS = "checkpoints"
LAST = f"{CHECKPOINTS}/last.ckpt"
BEST = f"{CHECKPOINTS}/best.ckpt"

Checkpoint = dict[str, Any]
FORMAT_FIELDS = {"format": FORMAT, "format_version": FORMAT_VERSION}

_FIELDS = {
    "model": dict,
    "task": str,
    "task_state": dict,
    "input_shape": list,
    "class_names": list,
    "preprocessing": dict,
    "data": dict,
    "config": dict,
    "state_dict": dict,
}


def write_checkpoint(path: Path, content: Checkpoint) -> None:
    # Serialize to memory, and then write the bytes. If torch.save wrote the file itself, a full
    # disk would raise a confusing RuntimeError instead of an OSError.
    buffer = io.BytesIO()
    torch.save({**content, **FORMAT_FIELDS}, buffer)
    with atomic_write(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and validate a checkpoint file, and convert it to the current format."""
    with path.open("rb") as file:
        if file.read(2) != b"PK" and path.stat().st_size >= 2:
            raise InputError(f"{path} is not an stn checkpoint")
        try:
            # Verify the zip checksums here, because torch.load would silently load corrupted data.
            with zipfile.ZipFile(file) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > 100 * path.stat().st_size:
                    raise zipfile.BadZipFile("it would unpack to over 100 times its size")
                if (damaged := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
        except Exception as error:
            raise InputError(f"{path} is truncated or damaged ({first_line(error)})") from error
        file.seek(0)
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} is not an stn checkpoint: it holds Python objects, which could run code"
            ) from error
        except Exception as error:
            raise InputError(f"{path} is not an stn checkpoint") from error
    return check_content(path, content)


def check_content(path: Path, content: Any) -> Checkpoint:
    """Validate the data loaded from `path`, and return it in the current checkpoint format."""
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise InputError(f"{path} is a torch file, but not an stn checkpoint")
    version = content.get("format_version")
    if type(version) is not int:
        raise InputError(f"{path} is damaged: its 'format_version' is {version!r}, not an integer")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {version!r}, which is newer than the latest format that "
            f"this stn-toolkit can read ({FORMAT_VERSION}); upgrade stn-toolkit"
        )
    content = migrate_checkpoint(content) | FORMAT_FIELDS
    for field, kind in _FIELDS.items():
        if not isinstance(content.get(field), kind):
            raise InputError(
                f"{path} is damaged: its '{field}' is missing or not a {kind.__name__}"
            )
    # If Lightning's Trainer saved the checkpoint, the state dict belongs to the `Learner` (the
    # LightningModule that wraps the model). Keep only the model's entries.
    if "pytorch-lightning_version" in content:
        content["state_dict"] = model_state_dict(content["state_dict"])
    return content


def model_state_dict(state: dict[str, Any]) -> dict[str, Any]:
    """Return the model's entries of a `Learner`'s state dict, without their "model." prefix."""
    return {k.removeprefix("model."): value for k, value in state.items() if k.startswith("model.")}
