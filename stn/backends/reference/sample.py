"""The sampler and its gradients, by gathering and scattering one tap at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stn.backends._specs import TAPS, Sampling
from stn.backends.reference.coordinates import pixels, pixels_grad
from stn.backends.reference.taps import Taps, find_taps, weigh


class _Stencil:
    """Every point's taps. Tensors are (batch, 1, points), to broadcast over channels."""

    def __init__(
        self, source: Tensor, spec: Sampling, image_size: Sequence[int], dtype: torch.dtype
    ) -> None:
        double = spec.use_double(image_size, dtype, source.dtype)
        self.source = source.to(torch.float64 if double else torch.float32)
        self.dtype = self.source.dtype
        self.sizes = list(reversed(image_size))
        self.axes: list[Taps] = [
            find_taps(x.flatten(1).unsqueeze(1), size, padding, TAPS[spec.mode])
            for x, size, padding in zip(
                pixels(self.source, spec, image_size), self.sizes, spec.padding(), strict=True
            )
        ]
        self.poisoned = torch.stack([axis.poisoned for axis in self.axes]).any(0)

    def taps(self, batch: int, channels: int) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        """Each tap's place in a flattened plane, and which of every axis's taps it combines."""
        for choice in itertools.product(range(len(self.axes[0].index)), repeat=len(self.axes)):
            place = self.axes[-1].index[choice[-1]]
            for a in reversed(range(len(choice) - 1)):
                place = place * self.sizes[a] + self.axes[a].index[choice[a]]
            yield place.expand(batch, channels, -1), choice

    def weight(self, choice: Sequence[int], along: int = -1) -> Tensor:
        """A tap's weight, or its derivative along an axis."""
        return _product(
            [(t.slope if a == along else t.weight)[choice[a]] for a, t in enumerate(self.axes)]
        )

    def inside(self, along: int = -1) -> Tensor:
        """The weight that falls on the image, or its derivative along an axis."""
        return _product(
            [t.inside_slope if a == along else t.inside for a, t in enumerate(self.axes)]
        )


def _product(factors: Sequence[Tensor]) -> Tensor:
    return math.prod(factors[1:], start=factors[0])


def _planes(image: Tensor, batch: int) -> Tensor:
    return image.flatten(2).expand(batch, -1, -1)


def sample(image: Tensor, source: Tensor, spec: Sampling) -> Tensor:
    stencil = _Stencil(source, spec, image.shape[2:], image.dtype)
    batch = source.shape[0] if image.shape[0] == 1 else image.shape[0]
    taps = stencil.taps(batch, image.shape[1])
    shape = (batch, image.shape[1], *spec.size)

    if spec.mode == "nearest" and not image.is_floating_point():
        place, choice = next(taps)
        fill = torch.tensor(spec.fill, dtype=image.dtype, device=image.device)
        # torch can't gather wide unsigned integers, but it can their bits.
        signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
        if image.dtype in signed:
            bits = signed[image.dtype]
            spec = spec._replace(fill=int(fill.view(bits)))
            return sample(image.view(bits), source, spec).view(image.dtype)
        found = _planes(image, batch).gather(2, place)
        return torch.where(stencil.weight(choice) != 0, found, fill).reshape(shape)

    planes = _planes(image.to(stencil.dtype), batch)
    fill = planes.new_full((), spec.fill)
    total = weigh(1 - stencil.inside(), fill)
    for place, choice in taps:
        total = total + weigh(stencil.weight(choice), planes.gather(2, place))
    if image.is_floating_point():
        total = total + torch.zeros_like(fill).masked_fill(stencil.poisoned, math.nan)
    else:
        total = total.round().clamp(0, 255)
    return total.to(image.dtype).reshape(shape)


def image_grad(
    grad: Tensor, source: Tensor, image_size: Sequence[int], shared: bool, spec: Sampling
) -> Tensor:
    stencil = _Stencil(source, spec, image_size, grad.dtype)
    batch, channels = grad.shape[:2]
    g = grad.flatten(2).to(stencil.dtype)
    total = g.new_zeros(batch, channels, math.prod(image_size))
    for place, choice in stencil.taps(batch, channels):
        total = total.scatter_add(2, place, weigh(stencil.weight(choice), g))
    if shared:
        total = total.sum(0, keepdim=True)
    return total.to(grad.dtype).unflatten(2, list(image_size))


def source_grad(grad: Tensor, image: Tensor, source: Tensor, spec: Sampling) -> Tensor:
    stencil = _Stencil(source, spec, image.shape[2:], image.dtype)
    batch, channels = grad.shape[:2]
    g = grad.flatten(2).to(stencil.dtype)
    planes = _planes(image.to(stencil.dtype), batch)
    axes = range(len(stencil.axes))

    slopes = [weigh(-stencil.inside(a), g.new_full((), spec.fill)) for a in axes]
    for place, choice in stencil.taps(batch, channels):
        value = planes.gather(2, place)
        slopes = [slopes[a] + weigh(stencil.weight(choice, a), value) for a in axes]

    grads = []
    for slope in slopes:
        total = weigh(slope.masked_fill(stencil.poisoned, math.nan), g).sum(1)
        total = total.sum(0, keepdim=True) if source.shape[0] == 1 else total
        grads.append(total.unflatten(1, list(spec.size)))
    return pixels_grad(grads, stencil.source, spec, image.shape[2:]).to(source.dtype)
