"""A localizer that estimates rotations of any angle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stn.functional as SF
from stn._base.checks import check_count, check_counts
from stn.geometry._numerics import at_least_float32, constant, full_precision
from stn.geometry.coordinates import aspect_of
from stn.geometry.rotation import rotation_mapping
from stn.nn import _blocks
from stn.nn.operators import CircularPad2d

_POINTS_PER_RAY = 16
# The estimated angle is a weighted mean over the rays near the best-scoring ray. A ray is near if
# the cosine of its angle to that ray exceeds this value. A mean over all rays could fall between
# two peaks of the scores.
_MIN_COSINE_TO_PEAK = 0.85
# The training settings of `AngleLocalizer.learn_upright`.
_BATCH_SIZE, _LEARNING_RATE, _TARGET_SHARPNESS, _SHIFT_STD = 32, 5e-3, 30.0, 0.03


class AngleLocalizer(nn.Module):
    """A localizer that estimates by how much each 2D image is rotated.

    The network samples the image along rays from its center, and applies circular convolutions
    across the rays. It is therefore rotation equivariant for any weights: rotating the image
    changes the estimate by the same angle. Training only has to decide which orientation is
    upright, and `learn_upright` does that without labels.

    A `SpatialTransformer` with this localizer first rotates its input back by the estimated angle,
    and then applies its own transform.

    Args:
        in_channels: The number of channels of the input.
        widths: The number of output channels of each convolution. The dilation across the rays
            doubles with each convolution, up to a quarter of the circle.
        rays: The number of rays, at least 8. The angle is interpolated between the rays.

    Examples:
        >>> import torch
        >>> from stn.nn import AngleLocalizer, SpatialTransformer
        >>> upright_images = torch.rand(8, 3, 32, 32)
        >>> localizer = AngleLocalizer(3)
        >>> error = localizer.learn_upright(upright_images, steps=2)
        >>> SpatialTransformer(localizer, "rigid")(upright_images).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self, in_channels: int, widths: Sequence[int] = (16, 32, 32, 32), *, rays: int = 32
    ) -> None:
        super().__init__()
        self.rays = check_count("rays", rays, minimum=8)
        channels, points = check_count("in_channels", in_channels), _POINTS_PER_RAY
        layers: list[nn.Module] = []
        for index, width in enumerate(check_counts("widths", widths)):
            dilation, stride = min(2**index, rays // 4), 2 if index else 1
            options: dict[str, Any] = {
                "stride": (1, stride),
                "padding": (0, 1),
                "dilation": (dilation, 1),
            }
            layers += [CircularPad2d((0, 0, dilation, dilation))]
            layers += [_blocks.convolution(2, channels, width, **options)]
            layers += _blocks.batch_norm_relu(2, width)
            channels, points = width, -(-points // stride)
        self.layers = nn.Sequential(*layers)
        self.out_features = channels * points
        self.score = nn.Linear(self.out_features, 1, bias=False)

    def forward(
        self, images: Tensor, *, return_features: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Estimate the rotation of each image.

        Args:
            images: A tensor of shape (N, C, H, W).
            return_features: Whether to return the features too. A `SpatialTransformer` asks for
                them, so a forward hook on its localizer receives both tensors.

        Returns:
            The counterclockwise angles in radians, of shape (N,). With `return_features`, the
            angles and the features, as `find` returns them.
        """
        angles, features = self.find(images)
        return (angles, features) if return_features else angles

    def find(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the rotation of each image, and compute rotation-invariant features.

        Args:
            images: A tensor of shape (N, C, H, W).

        Returns:
            The counterclockwise angles (N,) in radians, and the features (N, `out_features`).
        """
        features, scores = self._score_rays(images)
        with full_precision(scores):
            directions = constant(_ray_angles, self.rays, like=scores)
            peak = directions[scores.argmax(1)]
            near = torch.cos(directions - peak[:, None]) > _MIN_COSINE_TO_PEAK
            weights = scores.masked_fill(~near, -1e30).softmax(1)
            sin, cos = ((weights * part).sum(1) for part in (directions.sin(), directions.cos()))
            return torch.atan2(sin, cos), (weights[..., None] * features).sum(1) / 4

    def _score_rays(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (N, rays, F) and the scores (N, rays) of the rays.

        Each ray is a line of samples from the image's center outward. A high score means that the
        ray would probably point to the right (along +x) if the image were rotated upright.
        """
        if images.dim() != 4:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        size = tuple(images.shape[2:])
        shrink = max(1, min(size) // (2 * _POINTS_PER_RAY))
        small = SF.adaptive_avg_pool2d(images, [side // shrink for side in size])
        grid = constant(_ray_grid, self.rays, *size, like=at_least_float32(images[:0]))
        rays = SF.grid_sample(small, grid.expand(images.shape[0], -1, -1, -1))
        features = self.layers(rays).transpose(1, 2).flatten(2)
        return at_least_float32(features), at_least_float32(self.score(features)[..., 0])

    def learn_upright(self, images: Tensor, *, steps: int = 600, seed: int = 0) -> float:
        """Train the localizer to treat the given images as upright. No labels are needed.

        The method rotates the images by random angles, and trains the localizer to recover those
        angles. It leaves the localizer in eval mode.

        Args:
            images: At least two upright images, of shape (N, C, H, W), as floats in [0, 1] or as
                uint8. One tenth of them is held out to measure the error.
            steps: The number of training steps. Each step uses 32 images.
            seed: The random seed for choosing images and angles.

        Returns:
            The median angle error on the held-out images, in degrees. An error near 90 means that
            the images have no recognizable upright orientation.

        Raises:
            ValueError: If `images` has another shape, or holds fewer than two images.
        """
        if images.dim() != 4 or len(images) < 2:
            raise ValueError(
                f"images must have shape (N, C, H, W) with N >= 2, got {tuple(images.shape)}"
            )
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(images), generator=generator)
        held_out, training = order.tensor_split([max(1, len(images) // 10)])
        optimizer = torch.optim.AdamW(self.train().parameters())
        with torch.enable_grad():
            for step in range(check_count("steps", steps)):
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
                    (step + 1) / 20, 1 - step / steps
                )
                rotated, angles = self._random_rotations(images, training, generator)
                differences = constant(_ray_angles, self.rays, like=angles) - angles[:, None]
                targets = (_TARGET_SHARPNESS * differences.cos()).softmax(1)
                F.cross_entropy(self._score_rays(rotated)[1], targets).backward()
                optimizer.step()
                optimizer.zero_grad()
        self.eval()
        with torch.no_grad():
            trials = [self._random_rotations(images, held_out, generator) for _ in range(8)]
            errors = torch.cat(
                [(self(rotated) - angles).cos().acos() for rotated, angles in trials]
            )
        return math.degrees(errors.median())

    def _random_rotations(
        self, images: Tensor, indices: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Draw a batch from `images[indices]`, and return it randomly rotated, with the angles."""
        chosen = images[indices[torch.randint(len(indices), (_BATCH_SIZE,), generator=generator)]]
        chosen = chosen.to(self.score.weight) / (255 if images.dtype == torch.uint8 else 1)
        angles = (math.tau * torch.rand(_BATCH_SIZE, generator=generator)).to(chosen.device)
        theta = rotation_mapping(angles, aspect_of(chosen.shape[2:])).theta
        theta[..., 2] = _SHIFT_STD * torch.randn(_BATCH_SIZE, 2, generator=generator).to(theta)
        return SF.warp(chosen, theta, padding_mode="reflection"), angles


def _ray_angles(rays: int) -> Tensor:
    return torch.arange(rays, dtype=torch.float64) * math.tau / rays


def _ray_grid(rays: int, height: int, width: int) -> Tensor:
    """Return a sampling grid (1, rays, points, 2) of rays that start near the image's center.

    The rays stay within the inscribed circle, which remains inside the image under any rotation.
    """
    radii = torch.linspace(0.08, 0.92, _POINTS_PER_RAY, dtype=torch.float64) * min(height, width)
    angles = _ray_angles(rays)[:, None]
    return torch.stack([angles.cos() * radii / width, -angles.sin() * radii / height], -1)[None]
