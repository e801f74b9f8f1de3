"""Saves and restores the states of callbacks, by calling the same hooks that Lightning calls."""

import io
import logging
import pickle
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import move_data_to_device

from stn._base.errors import InputError
from stn._checkpoints.format import Checkpoint

log = logging.getLogger(__name__)


def save_states(trainer: Trainer, callbacks: Mapping[str, Callback]) -> Checkpoint:
    """Return a checkpoint in Lightning's format, after each callback has added its state.

    If a callback averages the model's weights, the checkpoint's `state_dict` holds the averaged
    weights.
    """
    states = {name: callback.state_dict() for name, callback in callbacks.items()}
    content = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": trainer.lightning_module.state_dict(),
        "callbacks": {callbacks[name].state_key: state for name, state in states.items() if state},
    }
    for name, callback in callbacks.items():
        before = set(content)
        callback.on_save_checkpoint(trainer, trainer.lightning_module, content)
        if not type(callback).__module__.startswith("lightning."):
            _require_safe_to_load(
                name, [states[name], *(content[key] for key in content.keys() - before)]
            )
    return content


def _require_safe_to_load(name: str, state: Any) -> None:
    buffer = io.BytesIO()
    try:
        torch.save(move_data_to_device(state, "cpu"), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InputError(
            f"the state of callbacks.{name} must hold only tensors, numbers, text, lists and "
            "dicts, because loading other objects from a checkpoint could run code"
        ) from error


def load_states(trainer: Trainer, callbacks: Mapping[str, Callback], content: Checkpoint) -> None:
    for callback in callbacks.values():
        callback.on_load_checkpoint(trainer, trainer.lightning_module, content)
        if state := content["callbacks"].get(callback.state_key):
            callback.load_state_dict(state)
