"""Similarity measures between two images. A higher value means that the images are more alike."""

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
    """Compute the local normalized cross-correlation (LNCC) of two images, from 0 to 1.

    Each pixel's score is `cov² / ((var(input) + eps) (var(target) + eps))`, computed over the part
    of the pixel's window that lies inside the image. The score is near 1 where one image is a
    linear function of the other, so uneven brightness does not affect it. It is 0 where either
    image is constant. Use `1 - lncc(...)` as a loss.

    Args:
        input: Floating-point images of shape (N, C, H, W) or (N, C, D, H, W). Each channel is
            compared separately.
        target: Images of the same shape. If `input` or `target` has a batch size of 1, it is
            broadcast.
        window: The window's side length in pixels: one odd number, or one per spatial axis.
        mask: The weight of each pixel's score, bool or floating-point. It has the images' shape,
            except that N and C may be 1. Where the weight is 0, NaN and infinite pixels count as 0.
        eps: A window whose variance is well below this value counts as constant. The default suits
            pixel values from 0 to 1.
        reduction: `"mean"` or `"none"`.

    Returns:
        With `"mean"`, the weighted mean score as a scalar. With `"none"`, each pixel's score times
        its weight, in a tensor of the images' shape.

    Raises:
        ValueError: If the shapes or devices do not match, an image is not floating-point, `window`
            is even, or `eps` is not positive.

    Examples:
        >>> import torch
        >>> from stn.functional import lncc
        >>> image = torch.rand(1, 1, 16, 16, generator=torch.Generator().manual_seed(0))
        >>> round(lncc(image, 5 - 3 * image).item(), 2)
        1.0
    """
    input, target, mask = _check_and_broadcast(input, target, mask, reduction, FLOATS)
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
    """Compute the mutual information between the pixel values of two images, in nats.

    Mutual information suits images with different contrasts, such as scans from two modalities. It
    is computed from a joint histogram. To make the result smooth, a cubic B-spline spreads each
    value over four bins along each axis of the histogram. Use the negative of the result as a loss.

    Args:
        input: Floating-point images of shape (N, C, H, W) or (N, C, D, H, W). Each channel is
            compared separately.
        target: Images of the same shape. If `input` or `target` has a batch size of 1, it is
            broadcast.
        bins: The number of bins along each axis of the joint histogram, from 4 to 1024.
        mask: The weight of each pixel, bool or floating-point. It has the images' shape, except
            that N and C may be 1.
        value_range: The lowest and highest pixel value of the histogram. Values outside this range
            are clamped. By default, each channel of each image uses its own minimum and maximum
            inside the mask.
        reduction: `"mean"` or `"none"`.

    Returns:
        With `"mean"`, the mean over images and channels as a scalar. With `"none"`, a tensor of
        shape (N, C).

    Raises:
        ValueError: If the shapes or devices do not match, an image is not floating-point, or `bins`
            or `value_range` is invalid.

    Examples:
        >>> import torch
        >>> from stn.functional import mutual_information
        >>> image, noise = torch.rand(2, 1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
        >>> related = mutual_information(image, (6 * image).sin())
        >>> bool(related > 10 * mutual_information(image, noise))
        True
    """
    input, target, mask = _check_and_broadcast(input, target, mask, reduction, FLOATS)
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
    """Compute the Dice overlap of two segmentations, from 0 to 1.

    Each channel is one region, whose score is `2 sum(input * target) / (sum(input) + sum(target))`.
    Use `1 - dice(...)` as a loss.

    Args:
        input: Masks of shape (N, C, H, W) or (N, C, D, H, W), either bool or floating-point from 0
            to 1. Integer label maps are not accepted. Convert them to one channel per label with
            `labels == numbers.view(1, -1, 1, 1)`, where `numbers` lists the labels.
        target: Masks of the same shape. If `input` or `target` has a batch size of 1, it is
            broadcast.
        mask: The weight of each pixel, bool or floating-point. It has the input's shape, except
            that N and C may be 1. Pixels of weight 0 are ignored, even if they are NaN.
        reduction: `"mean"` or `"none"`.

    Returns:
        With `"mean"`, a scalar: the mean score of the regions that are present in at least one of
        the two segmentations. With `"none"`, a tensor of shape (N, C), which is 0 for a region that
        is absent from both.

    Raises:
        ValueError: If the shapes or devices do not match, or `input` or `target` has an integer
            dtype.

    Examples:
        >>> import torch
        >>> from stn.functional import dice
        >>> left, wide = torch.tensor([[1, 0, 0, 0], [1, 1, 1, 0]]).bool().view(2, 1, 1, 2, 2)
        >>> dice(left, wide).item()
        0.5
    """
    input, target, mask = _check_and_broadcast(
        input, target, mask, reduction, (*FLOATS, torch.bool)
    )
    intersection, total = input * target, input + target
    if mask is not None:
        intersection, total = intersection * mask, total * mask
    sizes = total.flatten(2).sum(2)
    scores = _ratio(2 * intersection.flatten(2).sum(2), sizes)
    return _ratio(scores.sum(), (sizes != 0).sum()) if reduction == "mean" else scores


def _check_and_broadcast(
    input: Tensor,
    target: Tensor,
    mask: Tensor | None,
    reduction: str,
    dtypes: Sequence[torch.dtype],
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Validate the tensors, broadcast them to one shape, and convert them to float32 or float64."""
    arguments.require_choice("reduction", reduction, ("mean", "none"))
    for name, image in (("input", input), ("target", target)):
        arguments.require_tensor(name, image)
        check_image(name, image)
        arguments.require_dtype(name, image, dtypes)
    shape = (target.shape[0] if input.shape[0] == 1 else input.shape[0], *input.shape[1:])
    _require_broadcastable("target", target, input, shape, 1)
    dtype = torch.float64 if torch.float64 in (input.dtype, target.dtype) else torch.float32
    if mask is not None:
        arguments.require_tensor("mask", mask)
        _require_broadcastable("mask", mask, input, shape, 2)
        mask = mask.to(dtype).expand(shape)
        # Replace NaN and infinity with 0 where the mask is 0, because multiplying them by a weight
        # of 0 would still give NaN.
        counts = mask != 0
        input, target = (image.where(counts | image.isfinite(), 0) for image in (input, target))
    return input.to(dtype).expand(shape), target.to(dtype).expand(shape), mask


def _require_broadcastable(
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
    """Return part / whole, where 0 / 0 gives 0 and has a finite gradient."""
    return part / torch.where(whole == 0, 1, whole)


def _from_0_to_1(
    values: Tensor, weights: Tensor | None, value_range: tuple[float, float] | None
) -> Tensor:
    if value_range is not None:
        return (values - value_range[0]) / (value_range[1] - value_range[0])
    counted = values
    # Give the pixels outside the mask the value of a pixel inside it, so that they do not affect
    # the minimum and maximum.
    if weights is not None:
        counted = torch.where(weights > 0, values, values.gather(1, weights.argmax(1, True)))
    low, high = counted.amin(1, True), counted.amax(1, True)
    return _ratio(counted - low, high - low)


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + 1e-12).log()).sum(1)
