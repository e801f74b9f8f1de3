"""The bundled digits as tensors, for trying things out."""

import gzip
from pathlib import Path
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
    check_name("split", split, ("train", "test"))

    def read(name: str, header: int) -> Tensor:
        stem = "train" if split == "train" else "t10k"
        path = Path(__file__).with_name("mnist_sample") / f"{stem}-{name}-ubyte.gz"
        content = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()
