"""`nn.Module` versions of the operators for which torch has no module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

import stn.functional as SF


class _Configured(nn.Module):
    """A base class that stores an operator's keyword arguments.

    The arguments are not checked until the operator is called.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class GridSample(_Configured):
    """A module that samples its input at the positions in a grid.

    It calls `stn.functional.grid_sample`.

    Args:
        mode: The interpolation: "bilinear", "nearest" or "bicubic".
        padding_mode: How to fill positions outside the input: "zeros", "border", "reflection" or
            "circular". A tuple gives one mode per axis, starting with x.
        align_corners: Whether -1 and 1 are the centers of the outermost pixels instead of their
            outer edges. None means false.
        fill: The value that "zeros" padding uses instead of 0.
        coords: The units of the grid. "normalized" positions run from -1 to 1, and "pixel"
            positions start at 0 at the first pixel's center. With "offset" (in pixels) or
            "normalized_offset", the grid holds displacements from each output pixel's own position.
        antialias: Whether to read from a mipmap where the grid shrinks the image. This option
            requires the "bilinear" mode.

    Examples:
        >>> import torch
        >>> from stn.nn import GridSample
        >>> row, grid = torch.tensor([[[[0.0, 10.0]]]]), torch.tensor([[[[0.25, 0.0]]]])
        >>> GridSample(coords="pixel")(row, grid).item()
        2.5
    """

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
        """Sample `input` at the positions in `grid`.

        Args:
            input: A tensor of shape (N, C, H, W) or (N, C, D, H, W).
            grid: Positions (x, y[, z]) in the units that `coords` selects, of shape
                (N, *size, ndim).

        Returns:
            A tensor of shape (N, C, *size).
        """
        return SF.grid_sample(input, grid, **self.options)


class Warp(_Configured):
    """A module that warps its input with affine or projective matrices, with `stn.functional.warp`.

    Args:
        size: The output size in pixels, (H, W) or (D, H, W). The default is the input's size.
        mode: The interpolation: "bilinear", "nearest" or "bicubic".
        padding_mode: How to fill positions outside the input: "zeros", "border", "reflection" or
            "circular". A tuple gives one mode per axis, starting with x.
        align_corners: Whether -1 and 1 are the centers of the outermost pixels instead of their
            outer edges.
        fill: The value that "zeros" padding uses instead of 0.
        antialias: Whether to read from a mipmap where the warp shrinks the image. This option
            requires the "bilinear" mode.

    Examples:
        >>> import torch
        >>> from stn.nn import Warp
        >>> mirror = torch.tensor([[[-1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]])
        >>> Warp()(torch.tensor([[[[1.0, 2.0, 3.0]]]]), mirror).flatten().tolist()
        [3.0, 2.0, 1.0]
    """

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
        """Warp `input` with the matrices `theta`.

        Args:
            input: A tensor of shape (N, C, H, W) or (N, C, D, H, W).
            theta: Matrices that map output to input positions in normalized coordinates. Affine
                matrices have shape (N, 2, 3) or (N, 3, 4). Projective matrices have shape (N, 3, 3)
                or (N, 4, 4).

        Returns:
            A tensor of shape (N, C, *size).
        """
        return SF.warp(input, theta, **self.options)


class AffineGrid(_Configured):
    """A module that builds sampling grids from affine matrices, with `stn.functional.affine_grid`.

    Args:
        size: The spatial size of the grid, (H, W) or (D, H, W). Unlike the function's `size`, it
            has no batch or channel dimension.
        align_corners: Whether -1 and 1 are the centers of the outermost pixels instead of their
            outer edges. None means false.

    Raises:
        ValueError: If `size` is not a sequence of two or three numbers.

    Examples:
        >>> import torch
        >>> from stn.nn import AffineGrid
        >>> AffineGrid((1, 2))(torch.eye(2, 3)[None]).tolist()
        [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """

    def __init__(self, size: Sequence[int], align_corners: bool | None = None) -> None:
        if not isinstance(size, Sequence) or len(size) not in (2, 3):
            raise ValueError(f"size must be (H, W) or (D, H, W), got {size!r}")
        super().__init__(size=tuple(size), align_corners=align_corners)

    def forward(self, theta: Tensor) -> Tensor:
        """Build the sampling grid of each matrix in `theta`.

        Args:
            theta: Affine matrices of shape (N, 2, 3) or (N, 3, 4), which map output to input
                positions in normalized coordinates.

        Returns:
            Normalized input positions, of shape (N, H, W, 2) or (N, D, H, W, 3).
        """
        size = (theta.shape[0], 1, *self.options["size"])
        return SF.affine_grid(theta, size, self.options["align_corners"])


class Flip(_Configured):
    """A module that reverses its input along some dimensions, with `stn.functional.flip`.

    Args:
        dims: The dimension or dimensions to reverse. Negative numbers count from the end.

    Examples:
        >>> import torch
        >>> from stn.nn import Flip
        >>> Flip(-1)(torch.tensor([[1, 2, 3]])).tolist()
        [[3, 2, 1]]
    """

    def __init__(self, dims: int | Sequence[int]) -> None:
        super().__init__(dims=(dims,) if isinstance(dims, int) else tuple(dims))

    def forward(self, input: Tensor) -> Tensor:
        """Return a copy of `input`, which may have any shape, reversed along `dims`."""
        return SF.flip(input, **self.options)


class GaussianBlur(_Configured):
    """A module that blurs each channel with a Gaussian, with `stn.functional.gaussian_blur`.

    Args:
        sigma: The standard deviation in pixels: one number, or one per spatial axis in the order
            (H, W) or (D, H, W). An axis whose sigma is 0 is not blurred.
        padding_mode: How to extend the image beyond its edges. "reflection" mirrors the image,
            which preserves its mean.
        truncate: The radius of the filter in standard deviations. It is rounded to whole pixels.

    Examples:
        >>> import torch
        >>> from stn.nn import GaussianBlur
        >>> dot = torch.tensor([[[[0.0, 0.0, 1.0, 0.0, 0.0]]]])
        >>> [round(value, 2) for value in GaussianBlur(0.6)(dot).flatten().tolist()]
        [0.0, 0.17, 0.66, 0.17, 0.0]
    """

    def __init__(
        self,
        sigma: float | Sequence[float],
        *,
        padding_mode: str = "reflection",
        truncate: float = 4.0,
    ) -> None:
        super().__init__(sigma=sigma, padding_mode=padding_mode, truncate=truncate)

    def forward(self, input: Tensor) -> Tensor:
        """Blur `input`, of shape (N, C, H, W) or (N, C, D, H, W). The result has the same shape."""
        return SF.gaussian_blur(input, **self.options)
