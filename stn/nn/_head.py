"""The output layer that converts a localizer's features to a transform's parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from stn._base.checks import check_number
from stn.geometry._numerics import (
    as_factor,
    at_least_float32,
    channels_to_end,
    constant,
    full_precision,
    unflatten,
)
from stn.geometry.coordinates import vector
from stn.geometry.transforms.base import Transform
from stn.geometry.transforms.fields import resize

SPATIAL_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}


class Projection(nn.Module):
    """A linear layer whose weight and bias are initialized to zero.

    This class is deliberately not an `nn.Linear`, and has no "Linear" in its name. User code that
    reinitializes all linear layers of a network therefore skips it, and the spatial transformer
    still starts as the identity.
    """

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = features, outputs
        self.weight = nn.Parameter(torch.zeros(outputs, features))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        # TF32 is too imprecise for coordinates, so `as_factor` converts to float64 if TF32 is on.
        # Skip that conversion if `input` is a feature map. The outputs are then small
        # displacements, so their rounding errors are small too.
        if input.dim() > 2:
            return nn.functional.linear(input, self.weight, self.bias)
        factors = as_factor(input), as_factor(self.weight), as_factor(self.bias)
        return nn.functional.linear(*factors).to(input.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class _LazyProjection(LazyModuleMixin, Projection):
    cls_to_become = Projection

    def __init__(self, outputs: int) -> None:
        super().__init__(0, outputs)
        self.weight = nn.UninitializedParameter()  # type: ignore[assignment]

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            super().reset_parameters()

    def initialize_parameters(self, input: Tensor) -> None:  # type: ignore[override]
        # Create the weight, unless a state dict that was loaded earlier has already provided it.
        if isinstance(self.weight, nn.UninitializedParameter):
            self.weight.materialize((self.out_features, input.shape[-1]))
            self.reset_parameters()
        self.in_features = self.weight.shape[1]


def _projection(features: int | None, outputs: int) -> Projection:
    return _LazyProjection(outputs) if features is None else Projection(features, outputs)


class ParameterHead(nn.Module):
    """A module that predicts a transform's parameters from features. Untrained, it predicts zeros.

    The features may be a vector or a feature map. Depending on the transform, the module has one or
    both of the following branches. The `linear` branch predicts a fixed number of parameters. If it
    receives a feature map, it first averages the map over its pixels. The `pointwise` branch is a
    1x1 convolution that predicts parameters per pixel. It treats a vector as a map of one pixel.

    If the module has both branches, their outputs are added. So the same weights exist, and all of
    them are used, whether the localizer returns a vector or a map.
    """

    def __init__(
        self,
        transform: Transform,
        features: int | None,
        glimpses: int,
        bounds: float | Sequence[float] | None,
    ) -> None:
        super().__init__()
        self.ndim, self.glimpses, self.name = transform.ndim, glimpses, type(transform).__name__
        self.shape = shape = transform.shape or ()
        channels = transform.channels
        self.linear = _projection(features, glimpses * math.prod(shape)) if shape else None
        self.pointwise = _projection(features, glimpses * channels) if channels else None
        self.bounds = check_bounds(bounds, channels or shape[0])

    def forward(self, features: Tensor) -> Tensor:
        """Convert features (N, F) or (N, F, *spatial) to parameters (N, glimpses, ...).

        `glimpses` is the number of crops that the spatial transformer takes from each image.
        """
        self._check(features)
        with full_precision(features):
            return apply_bounds(self._predict(features), self.bounds)

    def _predict(self, features: Tensor) -> Tensor:
        is_map = features.dim() > 2
        if self.linear is not None:
            coarse = _apply(self.linear, features.flatten(2).mean(2) if is_map else features)
            if self.pointwise is None:
                return unflatten(coarse, 1, (self.glimpses, *self.shape))
        assert self.pointwise is not None
        fine = _apply(self.pointwise, channels_to_end(features)).movedim(features.dim() - 1, 1)
        if self.linear is not None:
            coarse = unflatten(coarse, 1, (-1, *self.shape[1:]))
            if is_map:
                fine = fine + resize(coarse, tuple(fine.shape[2:]))
            else:
                fine = coarse + fine.view(*fine.shape, *[1] * self.ndim)
        return unflatten(fine, 1, (self.glimpses, -1))

    def _check(self, features: Tensor) -> None:
        if not isinstance(features, Tensor):
            raise TypeError(f"the localizer must return a tensor, got {type(features).__name__}")
        if features.dim() != self.ndim + 2 and (features.dim() != 2 or self.linear is None):
            as_map = f"a map (N, F, {SPATIAL_AXES[self.ndim]})"
            expected = as_map if self.linear is None else f"features (N, F) or {as_map}"
            raise ValueError(
                f"the localizer of a {self.name} transform must return {expected}, "
                f"got shape {tuple(features.shape)}; if these are already the transform's "
                "parameters, pass head=False"
            )
        first = self.pointwise if self.linear is None else self.linear
        if type(first) is Projection and features.shape[1] != first.weight.shape[1]:
            raise ValueError(
                f"the layer was built for features={first.weight.shape[1]}, but the localizer "
                f"returned shape {tuple(features.shape)}; set features={features.shape[1]}"
            )


def apply_bounds(parameters: Tensor, bounds: tuple[float, ...] | None) -> Tensor:
    """Limit each transform parameter p by replacing it with `bound * tanh(p / bound)`.

    `parameters` has the shape (N, crops per image, ...).

    The formula has a slope of 1 at p = 0 for any positive bound. A bound of 0 fixes p at 0.
    """
    if bounds is None:
        return parameters
    inverses, rank = tuple(1 / max(bound, 1e-12) for bound in bounds), parameters.dim() - 2
    squashed = torch.tanh(parameters * constant(_column, inverses, rank, like=parameters))
    return squashed * constant(_column, bounds, rank, like=parameters)


def _column(values: tuple[float, ...], rank: int) -> Tensor:
    return vector(*values).view(-1, *[1] * (rank - 1))


def _apply(linear: Projection, features: Tensor) -> Tensor:
    return at_least_float32(linear(features.to(linear.weight.dtype)))


def check_bounds(bounds: float | Sequence[float] | None, count: int) -> tuple[float, ...] | None:
    if bounds is None:
        return None
    if not isinstance(bounds, Sequence) or isinstance(bounds, str):
        return (check_number("bounds", bounds),)  # type: ignore[arg-type]
    if len(bounds) != count:
        raise ValueError(f"bounds must be one number or {count} of them, got {list(bounds)}")
    return tuple(check_number("each of bounds", bound) for bound in bounds)
