"""Modules that measure the similarity of two images. A higher value means more similar."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

import stn.functional as SF
from stn.nn.sampling import _Configured


class LNCC(_Configured):
    """A module for local normalized cross-correlation, computed by `stn.functional.lncc`.

    The score runs from 0 to 1. Use one minus the score as a loss.

    Args:
        window: The window's side length in pixels: one odd number, or one per spatial axis.
        eps: A constant added to the local variances. A window whose variance is far below it counts
            as flat, and scores 0. The default suits values from 0 to 1.
        reduction: "mean" returns the mean score, and "none" returns one score per pixel. In both
            cases, the scores are weighted by the `mask` that is passed to `forward`.

    Examples:
        >>> import torch
        >>> from stn.nn import LNCC
        >>> image = torch.linspace(0, 1, 256).view(1, 1, 16, 16)
        >>> round(LNCC()(image, 3 * image + 1).item(), 2)
        1.0
    """

    def __init__(
        self, window: int | Sequence[int] = 9, *, eps: float = 1e-5, reduction: str = "mean"
    ) -> None:
        super().__init__(window=window, eps=eps, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compare `input` with `target`, channel by channel.

        Args:
            input: A floating-point tensor of shape (N, C, H, W) or (N, C, D, H, W).
            target: A tensor of the same shape. If `input` or `target` has a batch size of 1, it is
                broadcast.
            mask: The weight of each pixel, as bools or floats. It has the shape of `input`, except
                that N and C may be 1.

        Returns:
            A scalar, or one score per pixel if `reduction` is "none".
        """
        return SF.lncc(input, target, mask=mask, **self.options)


class MutualInformation(_Configured):
    """A module for mutual information, computed by `stn.functional.mutual_information`.

    The score is in nats, and suits images with different contrasts. Use its negative as a loss.

    Args:
        bins: The number of bins along each axis of the joint histogram, from 4 to 1024.
        value_range: The lowest and highest value of the histogram. Values outside it are clamped.
            By default each channel of each image uses its own range within the mask.
        reduction: "mean" returns the mean score. "none" returns one score per sample and channel.

    Examples:
        >>> import torch
        >>> from stn.nn import MutualInformation
        >>> ramp = torch.linspace(0, 1, 32).expand(1, 1, 32, 32)
        >>> measure = MutualInformation()
        >>> bool(measure(ramp, 1 - ramp) > measure(ramp, ramp.mT))
        True
    """

    def __init__(
        self,
        bins: int = 32,
        *,
        value_range: tuple[float, float] | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(bins=bins, value_range=value_range, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compare `input` with `target`, channel by channel.

        Args:
            input: A floating-point tensor of shape (N, C, H, W) or (N, C, D, H, W).
            target: A tensor of the same shape. If `input` or `target` has a batch size of 1, it is
                broadcast.
            mask: The weight of each pixel, as bools or floats. It has the shape of `input`, except
                that N and C may be 1.

        Returns:
            The mutual information in nats: a scalar, or shape (N, C) if `reduction` is "none".
        """
        return SF.mutual_information(input, target, mask=mask, **self.options)


class Dice(_Configured):
    """A module for the Dice overlap of two segmentations, computed by `stn.functional.dice`.

    Each channel is one region. The score runs from 0 to 1. Use one minus the score as a loss.

    Args:
        reduction: "mean" averages over the regions that occur in at least one of the two
            segmentations. "none" returns one score per sample and region.

    Examples:
        >>> import torch
        >>> from stn.nn import Dice
        >>> small = torch.tensor([[[[1.0, 0.0], [0.0, 0.0]]]])
        >>> large = torch.tensor([[[[1.0, 1.0], [1.0, 0.0]]]])
        >>> Dice()(small, large).item()
        0.5
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compare the regions of `input` with those of `target`.

        Args:
            input: A tensor of shape (N, C, H, W) or (N, C, D, H, W) with one channel per region.
                Its values are bools, or floats from 0 to 1.
            target: A tensor of the same shape. If `input` or `target` has a batch size of 1, it is
                broadcast.
            mask: The weight of each pixel, as bools or floats. It has the shape of `input`, except
                that N and C may be 1.

        Returns:
            A scalar, or shape (N, C) if `reduction` is "none".
        """
        return SF.dice(input, target, mask=mask, **self.options)
