"""Padding and flipping of tensors."""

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
    """Pad or crop the last ``len(pad) // 2`` dimensions of a tensor.

    The result equals that of `torch.nn.functional.pad`, but this function also accepts any number
    of dimensions, padding that is longer than the input, and the mode ``"symmetric"``.

    Args:
        input: A tensor of any shape and dtype.
        pad: The numbers of elements to add: (before, after) for the last dimension, then for the
            second to last, and so on. Negative amounts crop. Amounts may exceed the input's size,
            as in ``numpy.pad``.
        mode: ``"constant"``, ``"reflect"``, ``"replicate"``, ``"circular"`` or ``"symmetric"``.
            ``"symmetric"`` mirrors the input like ``"reflect"``, but repeats the edge element.
        value: The fill value in constant mode, by default 0. Large integers are stored exactly.

    Returns:
        A new tensor, in which each padded dimension is longer by ``before + after``.

    Raises:
        ValueError: If `pad` has an odd length or crops more than the input's size, `mode` is
            unknown, or `value` is outside the range of the input's dtype.

    Examples:
        >>> import torch
        >>> from stn.functional import pad
        >>> pad(torch.tensor([1, 2, 3]), (0, 3), "reflect").tolist()
        [1, 2, 3, 2, 1, 2]
    """
    arguments.require_tensor("input", input)
    amounts = arguments.integers("pad", pad)
    if mode == "replicate" or (mode == "reflect" and len(amounts) < 6):
        input = arguments.float32_under_cpu_autocast(input)
    return pad_op(input, amounts, mode, 0 if value is None else arguments.number("value", value))


@replayed
def flip(input: Tensor, dims: Sequence[int]) -> Tensor:
    """Reverse a tensor along each of ``dims`` like `torch.flip`, but in a single pass.

    Args:
        input: A tensor of any shape and dtype.
        dims: The dimensions to reverse. Negative numbers count from the last dimension.

    Returns:
        A new tensor of the same shape.

    Raises:
        IndexError: If a dimension is out of range.
        ValueError: If a dimension is listed twice.

    Examples:
        >>> import torch
        >>> from stn.functional import flip
        >>> flip(torch.tensor([[1, 2], [3, 4]]), (0, -1)).tolist()
        [[4, 3], [2, 1]]
    """
    arguments.require_tensor("input", input)
    return flip_op(input, arguments.integers("dims", dims))
