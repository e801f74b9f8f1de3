"""Converting settings to the plain types that a checkpoint can hold."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stn._base.errors import InputError


def to_builtins(value: Any) -> Any:
    """Convert `value` to the built-in types that `torch.load(weights_only=True)` can load."""
    if isinstance(value, Mapping):
        return {str(key): to_builtins(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_builtins(item) for item in value]
    raise InputError(f"a config can hold only numbers, text, lists and dicts, got {value!r}")
