"""The bundled MNIST digits as tensors, for quick experiments."""

from typing import Literal

import torch
from torch import Tensor

from stn._base.checks import check_name


def sample_digits(split: Literal["train", "test"] = "train") -> tuple[Tensor, Tensor]:
    """Load the sample of MNIST that is bundled with the package.

    Args:
        split: "train" for the first 10,000 training digits, or "test" for the first 2,000 test
            digits.

    Returns:
        The float32 images of shape (N, 1, 28, 28), with white digits (1) on black (0), and the
            int64 labels of shape (N,).

    Raises:
        ValueError: If `split` is neither "train" nor "test".

    Examples:
        >>> from stn.data import sample_digits
        >>> images, labels = sample_digits("test")
        >>> images.shape
        torch.Size([2000, 1, 28, 28])
        >>> labels[:4]
        tensor([7, 2, 1, 0])
    """
    # Imported here because the `sources` package is slow to import.
    from stn.data.sources.mnist import packaged_arrays

    check_name("split", split, ("train", "test"))
    images, labels = map(torch.tensor, packaged_arrays(split))
    return images[:, None] / 255, labels.long()
