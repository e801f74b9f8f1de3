"""Support for localizers that output the transform itself, instead of features.

The localizers in most published code work this way.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stn.geometry import Affine, Projective, ThinPlateSpline, Transform
from stn.geometry._numerics import at_least_float32, constant, unflatten
from stn.geometry.coordinates import vector
from stn.nn._head import SPATIAL_AXES, apply_bounds, check_bounds

# In a localizer, these modules may follow the layer that computes the transform's parameters.
# `_last_layer` therefore skips them.
_AFTER_PARAMETERS = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Tanh, nn.Hardtanh, nn.Sigmoid)
_ADVICE = (
    "Pass head=False to use the localizer's output as the transform, or head=True if that output "
    "is meant to be features."
)


def _published_form(transform: Transform) -> tuple[list[tuple[int, ...]], tuple[float, ...] | None]:
    """Describe the output of a localizer that predicts `transform` directly, as in published code.

    Returns two values. The first lists the shapes that one sample's output may have. The second is
    the flattened output that represents the identity transform, with one value per parameter. It is
    None if the identity is represented by all zeros.
    """
    ndim, side = transform.ndim, transform.ndim + 1
    matrix = tuple(float(row == column) for row in range(side) for column in range(side))
    if isinstance(transform, Affine):
        return [(ndim, side)], matrix[:-side]
    if isinstance(transform, Projective):
        return [(side, side), (side * side - 1,)], matrix[:-1]
    if isinstance(transform, ThinPlateSpline):
        points = transform._spline.points
        return [tuple(points.shape)], tuple(points.flatten().tolist())
    return [transform.shape] if transform.shape else [], None


class DirectHead(nn.Module):
    """The module that a `SpatialTransformer` with `head=False` uses instead of a `ParameterHead`.

    It has no weights. The localizer outputs a matrix or control points directly, but a transform
    expects parameters that are 0 for the identity. This module therefore subtracts the identity.
    """

    def __init__(
        self, transform: Transform, glimpses: int, bounds: float | Sequence[float] | None
    ) -> None:
        super().__init__()
        self.ndim, self.glimpses, self.name = transform.ndim, glimpses, type(transform).__name__
        self.shape, self.channels = transform.shape or (), transform.channels
        self.bounds = check_bounds(bounds, self.channels or self.shape[0])
        shapes, self.identity = _published_form(transform)
        self.accepted: list[tuple[int, ...]] = []
        for shape in shapes:
            count = glimpses * math.prod(shape)
            self.accepted += [shape] if glimpses == 1 else []
            self.accepted += [(count,), (count, *[1] * self.ndim)]
            self.accepted += [(glimpses, *shape), (glimpses, math.prod(shape))]

    def forward(self, output: Tensor) -> Tensor:
        """Convert the localizer's output to parameters (N, glimpses, ...).

        `glimpses` is the number of crops that the spatial transformer takes from each image.
        """
        if not isinstance(output, Tensor):
            raise TypeError(f"the localizer must return a tensor, got {type(output).__name__}")
        output = at_least_float32(output)
        is_map = output.dim() == self.ndim + 2
        if is_map and self.channels and output.shape[1] == self.glimpses * self.channels:
            return apply_bounds(unflatten(output, 1, (self.glimpses, self.channels)), self.bounds)
        self._check(output)
        values = unflatten(output.flatten(1), 1, (self.glimpses, -1))
        if self.identity is None:
            return apply_bounds(unflatten(values, 2, self.shape), self.bounds)
        if values.shape[2] > len(self.identity):
            # Divide the projective matrix by its last entry, and drop that entry, which is now 1.
            # The division does not change the mapping.
            last = values[..., -1:]
            values = values[..., :-1] / last.masked_fill(last == 0, 1e-12)
        return apply_bounds(values - constant(vector, *self.identity, like=values), self.bounds)

    def _check(self, output: Tensor) -> None:
        if tuple(output.shape[1:]) in self.accepted:
            return
        forms = [", ".join(map(str, shape)) for shape in self.accepted[:2] if 1 not in shape[1:]]
        if self.channels:
            forms.append(f"{self.glimpses * self.channels}, {SPATIAL_AXES[self.ndim]}")
        expected = " or ".join(f"(N, {form})" for form in dict.fromkeys(forms))
        raise ValueError(
            f"with head=False, the localizer of a {self.name} transform must return shape "
            f"{expected}, got {tuple(output.shape)}"
        )


def _last_layer(module: nn.Module) -> nn.Module:
    """Return the layer that probably computes the output of `module`.

    Only a `Sequential` states the order of its layers. In any other module, we take the children
    that have weights, and assume that they run in the order of their definition.
    """
    if isinstance(module, nn.Sequential):
        children = [child for child in module if not isinstance(child, _AFTER_PARAMETERS)]
    elif isinstance(module, nn.Linear):
        children = []
    else:
        children = [child for child in module.children() if list(child.parameters())]
    return _last_layer(children[-1]) if children else module


def warn_if_ends_in_parameters(localizer: nn.Module, transform: Transform, glimpses: int) -> bool:
    """Warn and return True if the localizer seems to predict the transform's parameters itself.

    That is the case if its last layer has exactly one output per parameter, for each of the
    `glimpses` crops of an image. This is only a warning, because those outputs could also be
    features.
    """
    last = _last_layer(localizer)
    counts = [math.prod(shape) for shape in _published_form(transform)[0]]
    if isinstance(last, nn.Linear):
        outputs = last.out_features
    elif isinstance(last, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        outputs, counts = last.out_channels, [*counts, transform.channels or 0]
    else:
        return False
    if outputs not in [glimpses * count for count in counts]:
        return False
    warnings.warn(
        f"The localizer ends in {last}, whose {outputs} outputs look like the parameters of the "
        f"{type(transform).__name__} transform. The SpatialTransformer treats them as features, "
        "and predicts the parameters with its own output layer (the head). Until that head is "
        f"trained, the transform is the identity. {_ADVICE}",
        stacklevel=3,
    )
    return True


def refuse_identity_bias(localizer: nn.Module, transform: Transform, head: nn.Module) -> None:
    """Raise an error if the localizer seems to predict the transform and `head` has zero weights.

    A head with zero weights would discard the predicted matrices or control points. A localizer
    that predicts them is recognized by the bias of its last layer. Published code initializes that
    bias to the identity transform, and training changes it little. So the test is whether the
    distance from the bias to the identity is less than half of the identity's norm. A bias with
    torch's default initialization is farther away.
    """
    bias, identity = getattr(_last_layer(localizer), "bias", None), _published_form(transform)[1]
    if bias is None or identity is None or any(weight.any() for weight in head.parameters()):
        return
    expected = torch.tensor(identity, device="cpu")
    first = bias.detach().cpu()[: len(identity)]
    if first.shape == expected.shape and (first - expected).norm() < expected.norm() / 2:
        raise ValueError(
            f"The localizer already predicts the {type(transform).__name__} transform: its last "
            "bias is near the identity. The SpatialTransformer's untrained head would discard that "
            f"prediction. {_ADVICE}"
        )
