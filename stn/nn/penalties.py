"""Penalties that keep a transformer's mappings sensible."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping as Table

from torch import Tensor

from stn.geometry import Deformation, Mapping
from stn.geometry._checks import SizeLike, check_number, check_options


@dataclasses.dataclass(frozen=True)
class Penalties:
    """Weights of the terms that :func:`stn.nn.penalty` adds up. Each is zero at the identity.

    Attributes:
        identity: against any movement.
        scale: against zooming in or out, along any axis.
        bending: against anything that is not affine.
        folding: against mirroring the image or a part of it.
        smoothness: against differences between neighbouring shifts.
    """

    identity: float = 0.0
    scale: float = 0.0
    bending: float = 0.0
    folding: float = 0.0
    smoothness: float = 0.0

    def __post_init__(self) -> None:
        for name, weight in dataclasses.asdict(self).items():
            check_number(f"the {name} penalty", weight)

    def __call__(self, mapping: Mapping, image_size: SizeLike = 1) -> Tensor | float:
        """The weighted sum, averaged over the batch; a plain 0.0 if every weight is zero."""
        terms = [
            (self.identity, Deformation.identity),
            (self.scale, Deformation.stretch),
            (self.bending, Deformation.bending),
            (self.folding, Deformation.folding),
            (self.smoothness, Deformation.smoothness),
        ]
        terms = [(weight, measure) for weight, measure in terms if weight]
        if not terms:
            return 0.0
        deformation = Deformation(mapping, image_size)
        return sum(weight * measure(deformation).mean() for weight, measure in terms)


def as_penalties(weights: Penalties | Table[str, float] | None) -> Penalties:
    if isinstance(weights, Penalties):
        return weights
    if weights is not None and not isinstance(weights, Table):
        raise TypeError(f"penalties must be a dict such as {{'scale': 0.1}}, got {weights!r}")
    check_options("penalties", weights or (), [f.name for f in dataclasses.fields(Penalties)])
    return Penalties(**(weights or {}))
