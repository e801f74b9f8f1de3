"""A faster input gradient for convolutions of one-channel images on the CPU.

Behind a transformer, the first convolution must pass a gradient back to its input. oneDNN
vectorises that over input channels, so with one channel it idles all lanes but one, and takes
longer than any other part of a small network's step. Here one strided convolution computes each
4x4 tile of the gradient as 16 channels instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stn.functional as SF

_TILE = 4


def suits(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(layer) is nn.Conv2d
        and (layer.in_channels, layer.stride, layer.dilation) == (1, (1, 1), (1, 1))
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and "forward" not in vars(layer)
        and layer.weight.is_cpu
    )


@contextmanager
def faster_gradient(layer: nn.Conv2d) -> Iterator[None]:
    """Hides the input from the layer's own backward pass, and gives it its gradient instead."""
    hidden: list[Tensor] = []

    def before(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        tracked = len(inputs) == 1 and inputs[0].requires_grad and inputs[0].ndim == 4
        if not tracked or torch.is_autocast_enabled("cpu"):
            return None
        hidden.append(inputs[0])
        return (inputs[0].detach(),)

    def after(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if not hidden:
            return output
        return _ThinGradient.apply(output, hidden.pop(), layer.weight.detach(), layer.padding)

    with layer.register_forward_pre_hook(before), layer.register_forward_hook(after, prepend=True):
        yield


class _ThinGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, input: Tensor, weight: Tensor, padding: tuple[int, int]
    ) -> Tensor:
        ctx.mark_dirty(output)  # or it would come back as a view, which can't be changed in place
        ctx.save_for_backward(weight)
        ctx.padding, ctx.size = padding, input.shape[2:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (top, left), (height, width) = ctx.padding, ctx.size
        padded = _input_gradient(grad, ctx.saved_tensors[0][:, 0])
        return grad, padded[..., top : top + height, left : left + width], None, None


def _input_gradient(grad: Tensor, kernels: Tensor) -> Tensor:
    """The full convolution of `grad` (N, C, H, W) with `kernels` (C, h, w), up to whole tiles."""
    reach = [side - 1 for side in kernels.shape[1:]]
    # Each pixel of a tile gets the flipped kernel, shifted to its place in a common window.
    windows = SF.pad(kernels, [_TILE - 1] * 4)
    windows = windows.unfold(1, reach[0] + _TILE, 1).unfold(2, reach[1] + _TILE, 1)
    filters = SF.flip(windows.flatten(1, 2).transpose(0, 1), (2, 3))
    down, across = (
        -(side + more) % _TILE for side, more in zip(grad.shape[2:], reach, strict=True)
    )
    if down or across:
        grad = SF.pad(grad, [0, across, 0, down])
    return F.pixel_shuffle(F.conv2d(grad, filters, stride=_TILE, padding=reach), _TILE)
