"""The reference for sampling and its gradients.

Each output point is interpolated from a few input pixels, which are called its taps. The functions
here loop over the taps, and process all points at once in each iteration.
"""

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
    """The input pixels ("taps") that each output point is interpolated from, and their weights.

    The indices and weights have shape (batch, 1, points), so that they broadcast over the channels.
    """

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
        self.undefined = torch.stack([axis.undefined for axis in self.axes]).any(0)

    def taps(self, batch: int, channels: int) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
        """Iterate over the neighboring input pixels that an output point is interpolated from.

        Each item describes one neighbor, such as the top-left one, for all output points at once.
        It holds that neighbor's flat spatial indices in the image, and a tuple that says which
        neighbor this is along each axis. Bilinear sampling in 2D yields four items, with the tuples
        (0, 0) to (1, 1).
        """
        for choice in itertools.product(range(len(self.axes[0].index)), repeat=len(self.axes)):
            index = self.axes[-1].index[choice[-1]]
            for a in reversed(range(len(choice) - 1)):
                index = index * self.sizes[a] + self.axes[a].index[choice[a]]
            yield index.expand(batch, channels, -1), choice

    def weight(self, choice: Sequence[int], along: int = -1) -> Tensor:
        """Return the interpolation weight of the neighboring pixel that `choice` selects.

        `choice` holds the neighbor's number along each axis. If `along` is 0 or more, return the
        weight's derivative along that axis instead.
        """
        return _product(
            [(t.slope if a == along else t.weight)[choice[a]] for a, t in enumerate(self.axes)]
        )

    def inside(self, along: int = -1) -> Tensor:
        """Return, for each point, the sum of the interpolation weights of pixels inside the image.

        If `along` is 0 or more, return the sum's derivative along that axis instead.
        """
        return _product(
            [t.inside_slope if a == along else t.inside for a, t in enumerate(self.axes)]
        )


def _product(factors: Sequence[Tensor]) -> Tensor:
    return math.prod(factors[1:], start=factors[0])


def _planes(image: Tensor, batch: int) -> Tensor:
    return image.flatten(2).expand(batch, -1, -1)


def sample(image: Tensor, source: Tensor, spec: Sampling) -> Tensor:
    """Interpolate the image at the points that `source`, a grid or a matrix, defines."""
    stencil = _Stencil(source, spec, image.shape[2:], image.dtype)
    batch = source.shape[0] if image.shape[0] == 1 else image.shape[0]
    taps = stencil.taps(batch, image.shape[1])
    shape = (batch, image.shape[1], *spec.size)

    if spec.mode == "nearest" and not image.is_floating_point():
        index, choice = next(taps)
        fill = torch.tensor(spec.fill, dtype=image.dtype, device=image.device)
        # torch cannot gather uint16, uint32 or uint64, so view their bits as signed integers.
        signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
        if image.dtype in signed:
            bits = signed[image.dtype]
            spec = spec._replace(fill=int(fill.view(bits)))
            return sample(image.view(bits), source, spec).view(image.dtype)
        found = _planes(image, batch).gather(2, index)
        return torch.where(stencil.weight(choice) != 0, found, fill).reshape(shape)

    planes = _planes(image.to(stencil.dtype), batch)
    fill = planes.new_full((), spec.fill)
    total = weigh(1 - stencil.inside(), fill)
    for index, choice in taps:
        total = total + weigh(stencil.weight(choice), planes.gather(2, index))
    if image.is_floating_point():
        total = total + torch.zeros_like(fill).masked_fill(stencil.undefined, math.nan)
    else:
        total = total.round().clamp(0, 255)
    return total.to(image.dtype).reshape(shape)


def image_grad(
    grad: Tensor, source: Tensor, image_size: Sequence[int], shared: bool, spec: Sampling
) -> Tensor:
    """Return the gradient of `sample` with respect to the image.

    `shared` means that one image was broadcast over the batch, so its gradient is summed.
    """
    stencil = _Stencil(source, spec, image_size, grad.dtype)
    batch, channels = grad.shape[:2]
    g = grad.flatten(2).to(stencil.dtype)
    total = g.new_zeros(batch, channels, math.prod(image_size))
    for index, choice in stencil.taps(batch, channels):
        total = total.scatter_add(2, index, weigh(stencil.weight(choice), g))
    if shared:
        total = total.sum(0, keepdim=True)
    return total.to(grad.dtype).unflatten(2, list(image_size))


def source_grad(grad: Tensor, image: Tensor, source: Tensor, spec: Sampling) -> Tensor:
    """Return the gradient of `sample` with respect to `source`, a grid or a matrix."""
    stencil = _Stencil(source, spec, image.shape[2:], image.dtype)
    batch, channels = grad.shape[:2]
    g = grad.flatten(2).to(stencil.dtype)
    planes = _planes(image.to(stencil.dtype), batch)
    axes = range(len(stencil.axes))

    slopes = [weigh(-stencil.inside(a), g.new_full((), spec.fill)) for a in axes]
    for index, choice in stencil.taps(batch, channels):
        value = planes.gather(2, index)
        slopes = [slopes[a] + weigh(stencil.weight(choice, a), value) for a in axes]

    grads = []
    for slope in slopes:
        total = weigh(slope.masked_fill(stencil.undefined, math.nan), g).sum(1)
        total = total.sum(0, keepdim=True) if source.shape[0] == 1 else total
        grads.append(total.unflatten(1, list(spec.size)))
    return pixels_grad(grads, stencil.source, spec, image.shape[2:]).to(source.dtype)
