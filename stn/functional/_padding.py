"""pad and flip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from stn.functional import _arguments as arguments
from stn.functional._ops.remap import flip_op, pad_op
from stn.functional._ops.replay import replayed

PadMode = Literal["constant", "reflect", "replicate", "circular", "symmetric"]


@replayed
def pad(
    input: Tensor, pad: Sequence[int], mode: PadMode | str = "constant", value: float | None = None
) -> Tensor:
    """Pad or crop the last ``len(pad) // 2`` dimensions of a tensor of any rank and dtype.

    It gives what `torch.nn.functional.pad` does, and takes more ranks, amounts and modes.

    Args:
        input: The tensor.
        pad: (before, after) for the last dimension, then for the one ahead of it, and so on.
            Negative amounts crop. Amounts may exceed the input's size, as in ``numpy.pad``.
        mode: ``"symmetric"`` mirrors like ``"reflect"``, but repeats the edge.
        value: The constant, by default 0. Integers are kept exactly.

    Examples:
        >>> import torch
        >>> pad(torch.tensor([1, 2, 3]), (0, 3), "reflect").tolist()
        [1, 2, 3, 2, 1, 2]
    """
    arguments.require_tensor("input", input)
    amounts = arguments.integers("pad", pad)
    if mode == "replicate" or (mode == "reflect" and len(amounts) < 6):
        input = arguments.single_under_cpu_autocast(input)
    return pad_op(input, amounts, mode, 0 if value is None else arguments.number("value", value))


@replayed
def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """Reverse a tensor along each of ``dims``, in one pass, as `torch.flip` does.

    Args:
        input: Of any rank and dtype.
        dims: The dimensions, each at most once. Negative ones count from the end.

    Returns:
        A new tensor of the same shape.

    Examples:
        >>> import torch
        >>> flip(torch.tensor([[1, 2], [3, 4]]), (0, -1)).tolist()
        [[4, 3], [2, 1]]
    """
    arguments.require_tensor("input", input)
    return flip_op(input, arguments.integers("dims", dims))
