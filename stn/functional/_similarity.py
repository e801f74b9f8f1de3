"""How alike two images are: lncc, mutual_information and dice. Higher is more alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stn.backends._specs import FLOATS
from stn.functional import _arguments as arguments
from stn.functional._ops.filters import LARGEST_RADIUS, check_image, lncc_op
from stn.functional._ops.histogram import joint_histogram_op

Reduction = Literal["mean", "none"]


def lncc(
    input: Tensor,
    target: Tensor,
    window: int | Sequence[int] = 9,
    *,
    mask: Tensor | None = None,
    eps: float = 1e-5,
    reduction: Reduction | str = "mean",
) -> Tensor:
    """Local normalized cross-correlation, from 0 to 1. As a loss, take `1 - lncc(...)`.

    Each pixel scores `cov² / ((var(input) + eps) (var(target) + eps))` over the part of its window
    that lies inside the image. It is near 1 where one image is a linear function of the other, so
    it ignores uneven brightness, and 0 where either is flat.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W), floating. Channels are compared one by one.
        target: Of the same shape. Either N may be 1.
        window: The window's side, an odd number, or one for each spatial axis.
        mask: The weight of each pixel's score, bool or floating. Its N and C may be 1.
        eps: A variance well below this counts as flat. The default suits values from 0 to 1.
        reduction: `"mean"` gives the weighted mean, and `"none"` each pixel's weighted score.

    Examples:
        >>> image = torch.rand(1, 1, 16, 16)
        >>> round(lncc(image, 5 - 3 * image).item(), 2)
        1.0
    """
    input, target, mask = _matched(input, target, mask, reduction, FLOATS)
    sides = arguments.per_axis("window", window, input.dim() - 2)
    if not all(side % 2 == 1 and 0 < side <= LARGEST_RADIUS for side in sides):
        arguments.refuse("window", f"be odd, and from 1 to {LARGEST_RADIUS}", window)
    scores = lncc_op(input, target, [s // 2 for s in sides], arguments.real("eps", eps), True)
    if mask is None:
        return scores.mean() if reduction == "mean" else scores
    scores = scores * mask
    return _ratio(scores.sum(), mask.sum()) if reduction == "mean" else scores


def mutual_information(
    input: Tensor,
    target: Tensor,
    bins: int = 32,
    *,
    mask: Tensor | None = None,
    value_range: tuple[float, float] | None = None,
    reduction: Reduction | str = "mean",
) -> Tensor:
    """How much one image's values say of the other's, in nats. As a loss, take its negative.

    It suits images of two contrasts. Each value is shared between four bins of a joint histogram
    by a cubic B-spline, which makes the result smooth.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W), floating. Channels are compared one by one.
        target: Of the same shape. Either N may be 1.
        bins: The histogram's side, from 4 to 1024.
        mask: The weight of each pixel, bool or floating. Its N and C may be 1.
        value_range: The lowest and highest value, to which others are clamped. By default each
            channel of each image has its own, taken inside the mask.
        reduction: `"mean"` gives one number, and `"none"` has shape (N, C).

    Examples:
        >>> image, noise = torch.rand(2, 1, 1, 64, 64)
        >>> related = mutual_information(image, (6 * image).sin())
        >>> bool(related > 10 * mutual_information(image, noise))
        True
    """
    input, target, mask = _matched(input, target, mask, reduction, FLOATS)
    if value_range is not None:
        ends = [arguments.real("value_range", end) for end in value_range]
        if len(ends) != 2 or not 0 < ends[1] - ends[0] < float("inf"):
            arguments.refuse("value_range", "be two finite numbers, the lower first", value_range)
    a, b = (image.flatten(2).flatten(0, 1) for image in (input, target))
    weights = None if mask is None else mask.flatten(2).flatten(0, 1)
    table = joint_histogram_op(
        _from_0_to_1(a, weights, value_range),
        _from_0_to_1(b, weights, value_range),
        a.new_ones(()).expand_as(a) if weights is None else weights,
        arguments.integer("bins", bins),
    )
    joint = _ratio(table, table.sum((1, 2), keepdim=True))
    scores = _entropy(joint.sum(1)) + _entropy(joint.sum(2)) - _entropy(joint.flatten(1))
    return scores.mean() if reduction == "mean" else scores.view(input.shape[:2])


def dice(
    input: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: Reduction | str = "mean",
) -> Tensor:
    """The overlap of two sets of regions, from 0 to 1. As a loss, take `1 - dice(...)`.

    Each channel is one region, and scores `2 sum(input * target) / (sum(input) + sum(target))`.

    Args:
        input: (N, C, H, W) or (N, C, D, H, W): bool, or floating from 0 to 1. A map of label
            numbers is refused: give each label a channel, as `labels == numbers.view(1, -1, 1, 1)`.
        target: Of the same shape. Either N may be 1.
        mask: The weight of each pixel, bool or floating. Its N and C may be 1.
        reduction: `"mean"` is over the regions that either image has. `"none"` has shape (N, C),
            with 0 for a region that neither has.

    Examples:
        >>> left, wide = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 0]]).bool().view(2, 1, 1, 2, 2)
        >>> dice(left, wide).item()
        0.5
    """
    input, target, mask = _matched(input, target, mask, reduction, (*FLOATS, torch.bool))
    both, each = input * target, input + target
    if mask is not None:
        both, each = both * mask, each * mask
    sizes = each.flatten(2).sum(2)
    scores = _ratio(2 * both.flatten(2).sum(2), sizes)
    return _ratio(scores.sum(), (sizes != 0).sum()) if reduction == "mean" else scores


def _matched(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    reduction: str,
    dtypes: Sequence[torch.dtype],
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The tensors, checked, with one shape and one dtype of at least 32 bits."""
    arguments.require_choice("reduction", reduction, ("mean", "none"))
    for name, image in (("input", input), ("target", target)):
        arguments.require_tensor(name, image)
        check_image(name, image)
        arguments.require_dtype(name, image, dtypes)
    shape = (target.shape[0] if input.shape[0] == 1 else input.shape[0], *input.shape[1:])
    _require_fit("target", target, input, shape, 1)
    dtype = torch.float64 if torch.float64 in (input.dtype, target.dtype) else torch.float32
    if mask is not None:
        arguments.require_tensor("mask", mask)
        _require_fit("mask", mask, input, shape, 2)
        mask = mask.to(dtype).expand(shape)
    return input.to(dtype).expand(shape), target.to(dtype).expand(shape), mask


def _require_fit(
    name: str, tensor: Tensor, input: Tensor, shape: Sequence[int], shared_dims: int
) -> None:
    if tensor.dim() != len(shape) or not all(
        n == shape[dim] or (dim < shared_dims and n == 1) for dim, n in enumerate(tensor.shape)
    ):
        leading = "N" if shared_dims == 1 else "N and C"
        expected = f"have shape {tuple(shape)}, in which {leading} may be 1"
        arguments.refuse(name, expected, tuple(tensor.shape))
    if tensor.device != input.device:
        arguments.refuse(name, f"be on the device of input, {input.device}", tensor.device)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    """0 of nothing is 0, with a finite gradient."""
    return part / torch.where(whole == 0, 1, whole)


def _from_0_to_1(
    values: Tensor, weights: Tensor | None, value_range: tuple[float, float] | None
) -> Tensor:
    if value_range is not None:
        return (values - value_range[0]) / (value_range[1] - value_range[0])
    counted = values
    if weights is not None:  # pixels outside the mask take the value of one inside
        counted = torch.where(weights > 0, values, values.gather(1, weights.argmax(1, True)))
    low, high = counted.amin(1, True), counted.amax(1, True)
    return _ratio(counted - low, high - low)


def _entropy(shares: Tensor) -> Tensor:
    return -(shares * (shares + 1e-12).log()).sum(1)
