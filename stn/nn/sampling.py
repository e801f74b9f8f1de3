"""Modules for the operators that torch has only as functions, or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import stn.functional as SF


class _Configured(nn.Module):
    """Holds an operator's keyword arguments; the operator checks them."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class GridSample(_Configured):
    """`stn.functional.grid_sample`, called as `module(input, grid)`."""

    def __init__(
        self,
        mode: str = "bilinear",
        padding_mode: str | tuple[str, ...] = "zeros",
        align_corners: bool | None = None,
        *,
        fill: float = 0.0,
        coords: str = "normalized",
        antialias: bool = False,
    ) -> None:
        super().__init__(
            mode=mode,
            padding_mode=padding_mode,
            align_corners=align_corners,
            fill=fill,
            coords=coords,
            antialias=antialias,
        )

    def forward(self, input: Tensor, grid: Tensor) -> Tensor:
        return SF.grid_sample(input, grid, **self.options)


class Warp(_Configured):
    """`stn.functional.warp`, called as `module(input, theta)`."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        *,
        mode: str = "bilinear",
        padding_mode: str | tuple[str, ...] = "zeros",
        align_corners: bool = False,
        fill: float = 0.0,
        antialias: bool = False,
    ) -> None:
        super().__init__(
            size=size,
            mode=mode,
            padding_mode=padding_mode,
            align_corners=align_corners,
            fill=fill,
            antialias=antialias,
        )

    def forward(self, input: Tensor, theta: Tensor) -> Tensor:
        return SF.warp(input, theta, **self.options)


class AffineGrid(_Configured):
    """`stn.functional.affine_grid`, called as `module(theta)`.

    `size` is the spatial size, (H, W) or (D, H, W); the batch size is theta's.
    """

    def __init__(self, size: Sequence[int], align_corners: bool | None = None) -> None:
        if not isinstance(size, Sequence) or len(size) not in (2, 3):
            raise ValueError(f"size must be (H, W) or (D, H, W), got {size!r}")
        super().__init__(size=tuple(size), align_corners=align_corners)

    def forward(self, theta: Tensor) -> Tensor:
        size = (theta.shape[0], 1, *self.options["size"])
        return SF.affine_grid(theta, size, self.options["align_corners"])


class Flip(_Configured):
    """`stn.functional.flip` along `dims`."""

    def __init__(self, dims: int | Sequence[int]) -> None:
        super().__init__(dims=(dims,) if isinstance(dims, int) else tuple(dims))

    def forward(self, input: Tensor) -> Tensor:
        return SF.flip(input, **self.options)


class GaussianBlur(_Configured):
    """`stn.functional.gaussian_blur`."""

    def __init__(
        self,
        sigma: float | Sequence[float],
        *,
        padding_mode: str = "reflection",
        truncate: float = 4.0,
    ) -> None:
        super().__init__(sigma=sigma, padding_mode=padding_mode, truncate=truncate)

    def forward(self, input: Tensor) -> Tensor:
        return SF.gaussian_blur(input, **self.options)
