"""Modules for the measures of how alike two images are. Higher is more alike."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

import stn.functional as SF
from stn.nn.sampling import _Configured


class LNCC(_Configured):
    """`stn.functional.lncc`, called as `module(input, target, mask=None)`."""

    def __init__(
        self, window: int | Sequence[int] = 9, *, eps: float = 1e-5, reduction: str = "mean"
    ) -> None:
        super().__init__(window=window, eps=eps, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return SF.lncc(input, target, mask=mask, **self.options)


class MutualInformation(_Configured):
    """`stn.functional.mutual_information`, called as `module(input, target, mask=None)`."""

    def __init__(
        self,
        bins: int = 32,
        *,
        value_range: tuple[float, float] | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(bins=bins, value_range=value_range, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return SF.mutual_information(input, target, mask=mask, **self.options)


class Dice(_Configured):
    """`stn.functional.dice`, called as `module(input, target, mask=None)`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return SF.dice(input, target, mask=mask, **self.options)
