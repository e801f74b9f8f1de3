"""The bundled digits as tensors, for trying things out."""

from typing import Literal

import torch
from torch import Tensor

from stn._base.checks import check_name


def sample_digits(split: Literal["train", "test"] = "train") -> tuple[Tensor, Tensor]:
    """The sample of MNIST that comes with the package.

    Args:
        split: "train" for the first 10,000 training digits, or "test" for the first 2,000 others.

    Returns:
        Images (N, 1, 28, 28), white on black from 0 to 1, and their labels (N,).
    """
    from stn.data.sources.mnist import packaged_arrays  # late: the sources are slow to import

    check_name("split", split, ("train", "test"))
    images, labels = map(torch.tensor, packaged_arrays(split))
    return images[:, None] / 255, labels.long()
