"""Gaussian blur of images and volumes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from stn.backends._specs import FLOATS, accumulator
from stn.functional import _arguments as arguments
from stn.functional._ops.filters import LARGEST_RADIUS, blur_op, check_image
from stn.functional._ops.layout import as_channels_last, is_channels_last
from stn.functional._ops.replay import replayed

_PADDINGS = {"reflection": "symmetric", "zeros": "constant", "circular": "circular"}


@replayed
def gaussian_blur(
    input: Tensor,
    sigma: float | Sequence[float],
    *,
    padding_mode: Literal["reflection", "zeros", "circular"] | str = "reflection",
    truncate: float = 4.0,
) -> Tensor:
    """Blur each channel with a Gaussian, as `scipy.ndimage.gaussian_filter` does.

    Args:
        input: Floating-point images of shape (N, C, H, W) or (N, C, D, H, W).
        sigma: The standard deviation in pixels: one number, or one per spatial axis in tensor
            order. An axis with a sigma of 0 is not blurred.
        padding_mode: How to extend the image beyond its edges: `"reflection"`, `"zeros"` or
            `"circular"`. `"reflection"` mirrors the image at its edges, which preserves its mean.
        truncate: The filter's radius in standard deviations. The radius is rounded to whole pixels.

    Returns:
        The blurred images, with the input's shape, dtype and memory format.

    Raises:
        ValueError: If the input has an unsupported shape or dtype, `sigma` or `truncate` is out of
            range, or `padding_mode` is unknown.

    Examples:
        >>> import torch
        >>> from stn.functional import gaussian_blur
        >>> dot = torch.tensor([[[[0.0, 0.0, 1.0, 0.0, 0.0]]]])
        >>> [round(x, 2) for x in gaussian_blur(dot, 0.6).flatten().tolist()]
        [0.0, 0.17, 0.66, 0.17, 0.0]
    """
    arguments.require_tensor("input", input)
    check_image("input", input)
    arguments.require_dtype("input", input, FLOATS)
    arguments.require_choice("padding_mode", padding_mode, _PADDINGS)
    ndim = input.dim() - 2
    is_listed = isinstance(sigma, (tuple, list)) or getattr(sigma, "ndim", 0) == 1
    sigmas = [arguments.real("sigma", s) for s in (sigma if is_listed else [sigma] * ndim)]  # type: ignore[union-attr]
    radius_in_sigmas = arguments.real("truncate", truncate)
    if not 0 < radius_in_sigmas <= LARGEST_RADIUS:
        arguments.refuse("truncate", f"be above 0 and at most {LARGEST_RADIUS}", truncate)
    if len(sigmas) != ndim or not all(0 <= s * radius_in_sigmas <= LARGEST_RADIUS for s in sigmas):
        expected = f"be one number or {ndim} numbers, each from 0 to {LARGEST_RADIUS} / truncate"
        arguments.refuse("sigma", expected, sigma)
    radius = [int(s * radius_in_sigmas + 0.5) for s in sigmas]
    wide = input.to(accumulator(input.dtype))
    output = blur_op(wide, sigmas, radius, _PADDINGS[padding_mode]).to(input.dtype)
    return as_channels_last(output) if is_channels_last(input) else output
