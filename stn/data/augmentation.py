"""The `data.augment` pipeline, which applies random augmentations to training batches in order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stn import geometry
from stn._base.errors import InputError, first_line, list_briefly
from stn._base.registry import Registry, import_callable
from stn.data import distortions
from stn.data.batches import derive_seed
from stn.data.distortions import _augmenting_warps as warps
from stn.data.distortions import _pixels as pixels
from stn.data.distortions._base import Distortion, Draws, Size, Warp, WarpTargets
from stn.data.seeding import seeded

Setting = str | Mapping[str, Any] | None

AUGMENTATIONS = Registry[Distortion](
    "augmentation",
    {
        "affine": warps.RandomAffine,
        "perspective": warps.RandomPerspective,
        "elastic": warps.RandomElastic,
        "flip": warps.RandomFlip,
        "color": pixels.Color,
        "blur": pixels.RandomBlur,
        "noise": pixels.Noise,
        "erase": pixels.Erase,
        **distortions._DISTORTIONS.members,
    },
)


def make_distortion(
    key: str, setting: Setting, registry: Registry[Distortion] = distortions._DISTORTIONS
) -> Distortion | None:
    """Build the distortion or augmentation that a config entry describes.

    Return None if the entry's name is "none" or is not set.

    `setting` is a name, or a mapping with `name` and options. `key` is the entry's config key,
    which error messages show.
    """
    options = dict(setting) if isinstance(setting, Mapping) else {"name": setting}
    name = options.pop("name", None)
    if name in (None, "none"):
        if options and name is None:
            raise InputError(
                f"{key} has the options {list_briefly(list(options))} but no name; set {key}.name "
                "too"
            )
        return None
    try:
        if registry is AUGMENTATIONS and "." in str(name):
            return UserAugmentation(key, name, options)
        return registry.create(name, **options)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: {first_line(error)}") from error


class UserAugmentation(pixels.PixelAugmentation):
    """An augmentation that calls the user's own `nn.Module` or function on a batch of images.

    The user's code must not move the image content, because the targets are not transformed.
    """

    def __init__(self, key: str, name: str, options: dict[str, Any]) -> None:
        super().__init__(1)
        self.name, make = f"{key}: {name}", import_callable(key, name)
        self.call = (
            make(**options) if isinstance(make, type) else functools.partial(make, **options)
        )

    def _changed(self, images: Tensor, draws: Draws) -> Tensor:
        if isinstance(self.call, nn.Module):
            self.call.to(images.device)
        seed = derive_seed(torch.randint(2**62, (), generator=draws.generator).item())
        with seeded(seed, images.device), torch.no_grad():
            try:
                changed = self.call(images.clone())
            except TypeError as error:
                raise InputError(f"{self.name}: {first_line(error)}") from error
        if not (torch.is_tensor(changed) and changed.is_floating_point()):
            got = changed.dtype if torch.is_tensor(changed) else type(changed).__name__
            raise InputError(f"{self.name} must return a tensor of floats, got {got}")
        if changed.shape != images.shape:
            raise InputError(
                f"{self.name} must keep the shape {list(images.shape)} of its input batch, got "
                f"{list(changed.shape)}"
            )
        return changed


class _ComposedWarp(Warp):
    """Consecutive warps, composed into one mapping.

    The image is resampled only once, so that no warp blurs or crops the input of the next.
    """

    def __init__(self, parts: Sequence[Warp]) -> None:
        self.parts = parts
        self._source_ndims = min((part._source_ndims for part in parts), key=len)
        modes = {part.padding_mode for part in parts} - {"zeros"}
        if len(modes) > 1:
            raise InputError(
                "data.augment: consecutive warps must use the same padding_mode, because they "
                f"are applied together; got {list_briefly(sorted(modes))}"
            )
        self.padding_mode = modes.pop() if modes else "zeros"

    def _mapping(self, images: Tensor, size: Size, draws: Draws) -> geometry.Mapping:
        mappings = [part._mapping(images, size, draws) for part in self.parts]
        return functools.reduce(lambda first, second: first.then(second), mappings)


def _is_warp(step: Distortion) -> bool:
    return isinstance(step, Warp)


class Augmentation:
    """The augmentations that `data.augment` lists. They all use the same random generator.

    Attributes:
        steps: A dict from a config key, such as "data.augment[0]", to its augmentation.
    """

    def __init__(self, setting: Setting | Sequence[Setting]) -> None:
        listed = {"data.augment": setting}
        if isinstance(setting, Sequence) and not isinstance(setting, str):
            listed = {f"data.augment[{i}]": entry for i, entry in enumerate(setting)}
        made = {key: make_distortion(key, entry, AUGMENTATIONS) for key, entry in listed.items()}  # type: ignore[arg-type]
        self.steps = {key: step for key, step in made.items() if step is not None}
        self._stages: list[Distortion] = []
        for are_warps, group in itertools.groupby(self.steps.values(), _is_warp):
            steps: list[Any] = list(group)
            self._stages += [_ComposedWarp(steps)] if are_warps else steps

    @property
    def has_user_step(self) -> bool:
        """Whether any of the augmentations is the user's own `nn.Module` or function."""
        return any(isinstance(step, UserAugmentation) for step in self.steps.values())

    def __call__(
        self,
        images: Tensor,
        targets: Tensor,
        generator: torch.Generator,
        follow: WarpTargets | None,
    ) -> tuple[Tensor, Tensor]:
        """Augment a batch. `follow` is an optional function that applies a warp to the targets."""
        for stage in self._stages:
            images, targets = stage(images, targets, generator, follow)
        return images, targets
