"""Wrappers that help any 2D network to recognize objects at any angle of rotation."""

from __future__ import annotations

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from stn.geometry import Mapping, rotation
from stn.models._parts import Model
from stn.nn import AngleLocalizer, SpatialTransformer


class _Wrapper(Model):
    """A base class for wrappers that do not change the state dict keys of the wrapped `network`.

    Weights that were trained without a wrapper can therefore be loaded into a model with one, and
    vice versa.
    """

    def __init__(self, network: Model) -> None:
        super().__init__(network.in_channels, network.image_size)
        self.network, self.task = network, network.task
        self.register_state_dict_post_hook(_drop_prefix)
        self.register_load_state_dict_pre_hook(_add_prefix)

    def outputs_for_input(self, outputs: Tensor, mapping: Mapping) -> Tensor:
        return self.network.outputs_for_input(outputs, mapping)


def _drop_prefix(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    inner = f"{prefix}network."
    for key in [key for key in state if key.startswith(inner)]:
        state[prefix + key.removeprefix(inner)] = state.pop(key)


def _add_prefix(wrapper: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    own = tuple(f"{prefix}{name}." for name, _ in wrapper.named_children())
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(own)]:
        state[f"{prefix}network.{key.removeprefix(prefix)}"] = state.pop(key)


class Views(_Wrapper):
    """A wrapper that averages the network's outputs over `count` evenly spaced image rotations."""

    def __init__(self, network: Model, count: int) -> None:
        super().__init__(network)
        self.count = count

    def compute_outputs(self, images: Tensor) -> Tensor:
        step = math.tau / self.count
        # In training, each image gets only one rotation, chosen by its index in the batch. The
        # samples are shuffled, so this is as good as choosing the rotation at random.
        if self.training:
            views = torch.arange(images.shape[0], device=images.device) % self.count
            return self.network(rotation.rotate(images, views * step))
        rotated = (
            rotation.rotate(images, step * view) if view else images for view in range(self.count)
        )
        return torch.stack([self.network(each) for each in rotated]).mean(0)


class Upright(_Wrapper):
    """A wrapper that first rotates each image upright, by the angle from an `AngleLocalizer`."""

    def __init__(self, network: Model) -> None:
        super().__init__(network)
        localizer = AngleLocalizer(network.in_channels)
        self.upright = SpatialTransformer(localizer, "rigid", padding_mode="reflection")

    def compute_outputs(self, images: Tensor) -> Tensor:
        images, mapping = self.upright(images, return_mapping=True)
        # Rotating a square image cuts off its corners, by an amount that depends on the angle. Set
        # all pixels outside the inscribed circle to 0, so that the network sees the same region at
        # every angle.
        if self.image_size[0] == self.image_size[1]:
            images = images * rotation.inscribed_disk(images)
        return self.outputs_for_input(self.network(images), mapping)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not any(weight.requires_grad for weight in self.upright.parameters()):
            # `self.upright` is frozen. Keep it in eval mode, so that its batch norm statistics
            # don't change either.
            self.upright.eval()
        return self
