"""Glimpses into a torchvision or timm classifier, as in Jaderberg et al.'s work on birds."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from stn._base.checks import SizeLike, check_count, check_name
from stn._base.errors import first_line
from stn.geometry._numerics import unflatten
from stn.models import _parts
from stn.models._migration import add_missing_normalization
from stn.models._normalization import IMAGENET, Standardize
from stn.models._parts import Localizer, Size
from stn.nn import accelerate

# These have extra outputs while training, or don't end in a linear layer.
_UNSUITED = ("googlenet", "inception_v3", "squeezenet1_0", "squeezenet1_1")


class _Headless(NamedTuple):
    """A classifier without its last layer, and the normalization that its weights expect."""

    network: nn.Module
    features: int
    mean: Sequence[float]
    std: Sequence[float]


@_parts.traits(normalize=False)
class GlimpseBackbone(_parts.Model):
    """One backbone describes each glimpse, and a linear layer reads the descriptions.

    With `glimpses=0` the backbone sees the whole image, which gives a baseline. With
    `earlier_maps`, a description also has the means of feature maps from before the backbone's end.
    """

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        backbone: str = "resnet18",
        pretrained: bool = False,
        freeze: bool | None = None,
        keep_statistics: bool = False,
        earlier_maps: bool = False,
        glimpses: int = 1,
        transform: str = "attention",
        glimpse_size: SizeLike | None = None,
        localizer: Localizer = Localizer(),
        hidden: int | None = None,
        dropout: float = 0.0,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        _parts.require_images("st_backbone", size)
        self.transformer, view = None, size
        if check_count("glimpses", glimpses, minimum=0):
            finder = localizer.maker(in_channels, size)
            view = _parts.glimpse(size, glimpse_size, localizer.kind)
            self.transformer = _parts.transformer(
                in_channels, view, finder, transform, glimpses=glimpses, **layer
            )
        # Gray images broadcast to three channels when they are standardized.
        self.to_rgb = nn.Identity() if in_channels in (1, 3) else nn.Conv2d(in_channels, 3, 1)
        switches = {"keep_statistics": keep_statistics, "earlier_maps": earlier_maps}
        for name, value in (switches | {"pretrained": pretrained}).items():
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be true or false, got {value!r}")
        if str(backbone).startswith("timm/"):
            network, features, mean, std = _of_timm(
                backbone.removeprefix("timm/"), pretrained, view
            )
        else:
            network, features, mean, std = _of_torchvision(backbone, pretrained, view)
        self.earlier_maps = earlier_maps
        if earlier_maps:
            features = _width_with_maps(backbone, network, view)
        self.standardize = Standardize(mean, std)
        self.register_load_state_dict_pre_hook(add_missing_normalization)
        self._stays_in_eval = bool(freeze) or keep_statistics
        self.backbone = accelerate(network).requires_grad_(not freeze)
        self.backbone.train(not self._stays_in_eval)
        features *= max(glimpses, 1)
        dense = [] if hidden is None else [check_count("hidden", hidden)]
        self.classifier = nn.Sequential(
            *_parts.dense_classifier(features, dense, dropout, num_classes)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._stays_in_eval:  # its batch statistics are weights too
            self.backbone.eval()
        return self

    def describe(self, images: Tensor) -> Tensor:
        """What the backbone makes of the glimpses: the input (N, F) of `classifier`."""
        views = images[:, None] if self.transformer is None else self.transformer(images)
        standard = self.standardize(self.to_rgb(views.flatten(0, 1)))
        network = self.backbone
        found = _with_maps(network, standard) if self.earlier_maps else network(standard)
        return unflatten(found, 0, views.shape[:2]).flatten(1)

    def answer(self, images: Tensor) -> Tensor:
        return self.classifier(self.describe(images))


def _with_maps(network: Any, images: Tensor) -> Tensor:
    """A backbone's end knows what it was trained to name. Textures and sizes show before it."""
    last, maps = network.forward_intermediates(images, indices=3, norm=True)
    # A ViT's maps have one size, and its last holds the patches, which its class token leaves out.
    maps = maps[-1:] if maps[0].shape[1:] == maps[-1].shape[1:] else maps[:-1]
    return torch.cat([network.forward_head(last), *(each.mean((2, 3)) for each in maps)], 1)


def _width_with_maps(name: str, network: nn.Module, size: Size) -> int:
    try:
        with torch.no_grad():
            return _with_maps(network.eval(), torch.zeros(1, 3, *size)).shape[1]
    except (AttributeError, AssertionError, TypeError, IndexError, RuntimeError) as error:
        raise ValueError(f"{name} doesn't give its maps, so set earlier_maps=false") from error


def _of_timm(name: str, pretrained: bool, size: Size) -> _Headless:
    if importlib.util.find_spec("timm") is None:
        raise ValueError(f"backbone=timm/{name} needs that extra: pip install timm")
    import timm

    # Its own names only, so that a checkpoint can't send it to a hub or a folder.
    if ":" in name or not timm.is_model(name):
        check_name("backbone", f"timm/{name}", [f"timm/{known}" for known in timm.list_models()])
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # the part after the dot names no weights of that architecture
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise ValueError(
            f"timm has no weights {name}; those of that network are: {tags}"
        ) from error
    options: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    try:
        network: Any = timm.create_model(name, pretrained, num_classes=0, **options)
    except Exception as error:  # a download fails with errors of many libraries
        if not pretrained:
            raise
        raise OSError(
            f"Could not get the pretrained weights of timm/{name} ({first_line(error)}). "
            "Put them in Hugging Face's cache, or set pretrained=false."
        ) from error
    scaling = network.pretrained_cfg if pretrained else IMAGENET
    features = getattr(network, "head_hidden_size", network.num_features)
    return _Headless(network, features, scaling["mean"], scaling["std"])


def _of_torchvision(name: str, pretrained: bool, size: Size) -> _Headless:
    from torchvision import models

    check_name("backbone", name, [n for n in models.list_models(models) if n not in _UNSUITED])
    weights = models.get_model_weights(name).DEFAULT if pretrained else None
    # A ViT is built for one size: that of its weights, and the same when a checkpoint has them.
    options = {"image_size": size[0]} if name.startswith("vit_") else {}
    if options and weights is not None and size != (needed := tuple(weights.meta["min_size"])):
        raise ValueError(f"the pretrained {name} takes glimpses of size {needed}, got {size}")
    try:
        network = models.get_model(name, weights=weights, **options)
    except Exception as error:  # a download fails with errors of many libraries
        if weights is None:
            raise
        folder = os.path.join(torch.hub.get_dir(), "checkpoints")
        raise OSError(
            f"Could not get the pretrained weights of {name} ({first_line(error)}). "
            f"Download {weights.url} into {folder}, or set pretrained=false."
        ) from error
    path, last = [item for item in network.named_modules() if isinstance(item[1], nn.Linear)][-1]
    network.set_submodule(path, nn.Identity())
    scaling = IMAGENET if weights is None else vars(weights.transforms())
    return _Headless(network, last.in_features, scaling["mean"], scaling["std"])
