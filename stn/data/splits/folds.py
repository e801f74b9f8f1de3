"""Assigning samples to folds for cross-validation."""

import re

import numpy as np
import torch
from torch import Tensor


def in_folds(names: list[str], classes: Tensor, groups: np.ndarray, count: int) -> Tensor:
    """Return each sample's fold number, from 0 to `count` - 1.

    Each class is sorted by sample name and divided into consecutive blocks. Each group stays in one
    fold. The folds are not random, because images with neighboring names were often taken in the
    same session. With random folds, a model could score well by memorizing the sessions.
    """

    def natural(index: int) -> list[str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), names[index]).split("/")

    order = torch.tensor(sorted(range(len(names)), key=natural))
    folds = torch.zeros(len(names), dtype=torch.int64)
    for label in classes.unique():
        members = order[classes[order] == label]
        folds[members] = torch.arange(len(members)) * count // len(members)
    _, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return folds[firsts[inverse]]
