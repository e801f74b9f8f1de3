"""Folds for cross-validation."""

import re

import numpy as np
import torch
from torch import Tensor


def in_folds(names: list[str], classes: Tensor, groups: np.ndarray, count: int) -> Tensor:
    """Each sample's fold. A group stays whole, and each class is cut into runs of its names.

    Pictures whose names are neighbors were often taken together, even where nobody has named
    groups. Folds that were drawn at random would score a model on its memory of the occasion.
    """

    def natural(index: int) -> list[str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), names[index]).split("/")

    order = torch.tensor(sorted(range(len(names)), key=natural))
    folds = torch.zeros(len(names), dtype=torch.int64)
    for label in classes.unique():
        own = order[classes[order] == label]
        folds[own] = torch.arange(len(own)) * count // len(own)
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    return folds[firsts[places]]
