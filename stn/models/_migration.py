"""Brings a bare state dict of an earlier release up to date.

Users load those with `load_state_dict`, so `stn._checkpoints.migration` never sees them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from stn.models._normalization import IMAGENET


def add_missing_normalization(
    _: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any
) -> None:
    """The first release's `st_backbone` stored no normalization, and always used ImageNet's."""
    if any(key.startswith(prefix + "backbone.") for key in state):
        for name, values in IMAGENET.items():
            state.setdefault(f"{prefix}standardize.{name}", torch.tensor(values))
