"""A localizer that finds turns of any size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stn.functional as SF
from stn._base.checks import check_count, check_counts
from stn.geometry._numerics import constant, full_precision, widen
from stn.geometry.coordinates import aspect_of
from stn.geometry.turns import turning
from stn.nn import _blocks
from stn.nn.operators import CircularPad2d

_POINTS = 16  # along each ray
_NEAR_PEAK = 0.85  # a cosine: the angle is a mean round one peak, and never between two
_BATCH, _RATE, _SHARPNESS, _JITTER = 32, 5e-3, 30.0, 0.03  # of `learn_upright`


class AngleLocalizer(nn.Module):
    """Says how far images (N, C, H, W) are turned: angles (N,), anticlockwise, in radians.

    It samples rays from the center and convolves round the circle, so turning an image turns its
    answer alike, whatever its weights. Training only has to settle which way is up, which
    `learn_upright` does with no labels. A `SpatialTransformer` turns its input back by the angle,
    and then applies its own transform.

    Args:
        in_channels: of the input.
        widths: channels of each convolution. Each sees twice as far round the circle as the last.
        rays: how many. The angle is read between them.

    Examples:
        >>> from stn.nn import SpatialTransformer
        >>> upright_pictures = torch.rand(8, 3, 32, 32)
        >>> localizer = AngleLocalizer(3)
        >>> error = localizer.learn_upright(upright_pictures, steps=2)
        >>> SpatialTransformer(localizer, "rigid")(upright_pictures).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self, in_channels: int, widths: Sequence[int] = (16, 32, 32, 32), *, rays: int = 32
    ) -> None:
        super().__init__()
        self.rays = check_count("rays", rays, minimum=8)
        channels, points = check_count("in_channels", in_channels), _POINTS
        layers: list[nn.Module] = []
        for index, width in enumerate(check_counts("widths", widths)):
            gap, stride = min(2**index, rays // 4), 2 if index else 1
            options: dict[str, Any] = {
                "stride": (1, stride),
                "padding": (0, 1),
                "dilation": (gap, 1),
            }
            layers += [CircularPad2d((0, 0, gap, gap))]
            layers += [_blocks.convolution(2, channels, width, **options)]
            layers += _blocks.activation(2, width)
            channels, points = width, -(-points // stride)
        self.layers = nn.Sequential(*layers)
        self.out_features = channels * points
        self.score = nn.Linear(self.out_features, 1, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.find(images)[0]

    def find(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The angles, and features (N, `out_features`) that don't depend on them."""
        features, scores = self._along_rays(images)
        with full_precision(scores):
            directions = constant(_directions, self.rays, like=scores)
            peak = directions[scores.argmax(1)]
            near = torch.cos(directions - peak[:, None]) > _NEAR_PEAK
            weights = scores.masked_fill(~near, -1e30).softmax(1)
            sin, cos = ((weights * part).sum(1) for part in (directions.sin(), directions.cos()))
            return torch.atan2(sin, cos), (weights[..., None] * features).sum(1) / 4

    def _along_rays(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features (N, rays, F), and how much each ray looks like the one that points right."""
        if images.dim() != 4:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        size = tuple(images.shape[2:])
        shrink = max(1, min(size) // (2 * _POINTS))
        small = SF.adaptive_avg_pool2d(images, [side // shrink for side in size])
        grid = constant(_rays, self.rays, *size, like=widen(images[:0]))
        rays = SF.grid_sample(small, grid.expand(images.shape[0], -1, -1, -1))
        features = self.layers(rays).transpose(1, 2).flatten(2)
        return widen(features), widen(self.score(features)[..., 0])

    def learn_upright(self, images: Tensor, *, steps: int = 600, seed: int = 0) -> float:
        """Train it to take these images for upright, by turning them by known angles.

        Args:
            images: (N, C, H, W), as floats in [0, 1] or as bytes. A tenth is held out.
            steps: of 32 images each.
            seed: for the choice of images and angles.

        Returns:
            The median error on the held-out images, in degrees. Near 90, they have no upright.
            The localizer is left in eval mode.
        """
        if images.dim() != 4 or len(images) < 2:
            raise ValueError(f"images must be two or more of (C, H, W), got {tuple(images.shape)}")
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(images), generator=generator)
        held, used = order.tensor_split([max(1, len(images) // 10)])
        optimizer = torch.optim.AdamW(self.train().parameters())
        with torch.enable_grad():
            for step in range(check_count("steps", steps)):
                optimizer.param_groups[0]["lr"] = _RATE * min((step + 1) / 20, 1 - step / steps)
                turned, angles = self._turned_at_random(images, used, generator)
                apart = constant(_directions, self.rays, like=angles) - angles[:, None]
                wanted = (_SHARPNESS * apart.cos()).softmax(1)
                F.cross_entropy(self._along_rays(turned)[1], wanted).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.eval()
        with torch.no_grad():
            trials = [self._turned_at_random(images, held, generator) for _ in range(8)]
            errors = torch.cat([(self(turned) - angles).cos().acos() for turned, angles in trials])
        return math.degrees(errors.median())

    def _turned_at_random(
        self, images: Tensor, among: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        chosen = images[among[torch.randint(len(among), (_BATCH,), generator=generator)]]
        chosen = chosen.to(self.score.weight) / (255 if images.dtype == torch.uint8 else 1)
        angles = (math.tau * torch.rand(_BATCH, generator=generator)).to(chosen.device)
        theta = turning(angles, aspect_of(chosen.shape[2:])).theta
        theta[..., 2] = _JITTER * torch.randn(_BATCH, 2, generator=generator).to(theta)
        return SF.warp(chosen, theta, padding_mode="reflection"), angles


def _directions(rays: int) -> Tensor:
    return torch.arange(rays, dtype=torch.float64) * math.tau / rays


def _rays(rays: int, height: int, width: int) -> Tensor:
    """A grid (1, rays, points, 2) within the circle that no turn takes out of the image."""
    radii = torch.linspace(0.08, 0.92, _POINTS, dtype=torch.float64) * min(height, width)
    angles = _directions(rays)[:, None]
    return torch.stack([angles.cos() * radii / width, -angles.sin() * radii / height], -1)[None]
