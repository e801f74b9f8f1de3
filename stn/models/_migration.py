"""Migration of plain state dicts that an earlier release saved.

Users load such state dicts directly with `load_state_dict`, so `stn._checkpoints.migration` never
sees them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from stn.models._normalization import IMAGENET


def add_missing_normalization(
    _: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any
) -> None:
    """Add ImageNet's mean and standard deviation to a backbone's state dict that has none.

    The `st_backbone` model of the first release always used these values, and did not store them.
    """
    if any(key.startswith(prefix + "backbone.") for key in state):
        for name, values in IMAGENET.items():
            state.setdefault(f"{prefix}standardize.{name}", torch.tensor(values))
