"""A spatial transformer in front of a torchvision or timm backbone.

The design follows the bird classification experiment of Jaderberg et al.
"""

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
from stn.models._own_parts import Part
from stn.models._parts import Localizer, Size
from stn.nn import accelerate

# These torchvision networks can't be used as backbones. Each one either returns auxiliary outputs
# during training or does not end in a linear layer.
_UNSUPPORTED = ("googlenet", "inception_v3", "squeezenet1_0", "squeezenet1_1")


class _HeadlessNetwork(NamedTuple):
    """A classifier without its last layer, and the input normalization that its weights expect."""

    network: nn.Module
    features: int
    mean: Sequence[float]
    std: Sequence[float]


@_parts.traits(normalize=False)
class GlimpseBackbone(_parts.Model):
    """A model that extracts glimpses (warped crops) from an image, and classifies their features.

    One backbone computes the features of all glimpses. With `glimpses=0` there is no spatial
    transformer and the backbone sees the whole image, which gives a baseline. With `earlier_maps`,
    the features also include the spatial means of intermediate feature maps of the backbone.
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
        transform: Part = "attention",
        glimpse_size: SizeLike | None = None,
        localizer: Localizer = Localizer(),
        hidden: int | None = None,
        dropout: float = 0.0,
        **layer: Any,
    ) -> None:
        super().__init__(in_channels, size)
        _parts.require_images("st_backbone", size)
        self.transformer, crop_size = None, size
        if check_count("glimpses", glimpses, minimum=0):
            make_localizer = localizer.factory(in_channels, size)
            crop_size = _parts.glimpse_size(size, glimpse_size, localizer.kind)
            self.transformer = _parts.transformer(
                in_channels, crop_size, make_localizer, transform, glimpses=glimpses, **layer
            )
        # A grayscale image needs no conversion, because `Standardize` broadcasts it to three
        # channels.
        self.to_rgb = nn.Identity() if in_channels in (1, 3) else nn.Conv2d(in_channels, 3, 1)
        switches = {"keep_statistics": keep_statistics, "earlier_maps": earlier_maps}
        for name, value in (switches | {"pretrained": pretrained}).items():
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be true or false, got {value!r}")
        if str(backbone).startswith("timm/"):
            network, features, mean, std = _timm_backbone(
                backbone.removeprefix("timm/"), pretrained, crop_size
            )
        else:
            network, features, mean, std = _torchvision_backbone(backbone, pretrained, crop_size)
        self.earlier_maps = earlier_maps
        if earlier_maps:
            features = _count_features_with_maps(backbone, network, crop_size)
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
        # Put the backbone back in eval mode if its batch norm statistics must not change.
        if self._stays_in_eval:
            self.backbone.eval()
        return self

    def describe(self, images: Tensor) -> Tensor:
        """Return the backbone's features of all glimpses (warped crops), concatenated: (N, F)."""
        views = images[:, None] if self.transformer is None else self.transformer(images)
        standardized = self.standardize(self.to_rgb(views.flatten(0, 1)))
        network = self.backbone
        features = (
            _features_with_maps(network, standardized)
            if self.earlier_maps
            else network(standardized)
        )
        return unflatten(features, 0, views.shape[:2]).flatten(1)

    def compute_outputs(self, images: Tensor) -> Tensor:
        return self.classifier(self.describe(images))


def _features_with_maps(network: Any, images: Tensor) -> Tensor:
    """Return a timm network's final features, followed by the means of intermediate feature maps.

    The final features specialize in the classes of the pretraining data. Earlier feature maps keep
    more information about texture and size.
    """
    last, maps = network.forward_intermediates(images, indices=3, norm=True)
    # In a ViT, all maps have the same size. Use only the last map, whose patch tokens add
    # information that the class token lacks. In a CNN, use the two maps before the last one.
    maps = maps[-1:] if maps[0].shape[1:] == maps[-1].shape[1:] else maps[:-1]
    return torch.cat([network.forward_head(last), *(each.mean((2, 3)) for each in maps)], 1)


def _count_features_with_maps(name: str, network: nn.Module, size: Size) -> int:
    try:
        with torch.no_grad():
            return _features_with_maps(network.eval(), torch.zeros(1, 3, *size)).shape[1]
    except (AttributeError, AssertionError, TypeError, IndexError, RuntimeError) as error:
        raise ValueError(
            f"the backbone {name} does not provide intermediate feature maps; "
            "set earlier_maps=false"
        ) from error


def _timm_backbone(name: str, pretrained: bool, size: Size) -> _HeadlessNetwork:
    if importlib.util.find_spec("timm") is None:
        raise ValueError(f"backbone=timm/{name} needs the timm package: pip install timm")
    import timm

    # Accept only names that timm itself lists, so that a name stored in a checkpoint cannot make
    # timm load from an arbitrary hub repository or local folder.
    if ":" in name or not timm.is_model(name):
        check_name("backbone", f"timm/{name}", [f"timm/{known}" for known in timm.list_models()])
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # The tag in the name "architecture.tag" is unknown.
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise ValueError(
            f"timm has no weights named {name}; the weights for this architecture are: {tags}"
        ) from error
    options: dict[str, Any] = {"img_size": size} if config and config.fixed_input_size else {}
    try:
        network: Any = timm.create_model(name, pretrained, num_classes=0, **options)
    except Exception as error:  # A failed download can raise many types of exceptions.
        if not pretrained:
            raise
        raise OSError(
            f"Could not get the pretrained weights of timm/{name} ({first_line(error)}). "
            "Put them in Hugging Face's cache, or set pretrained=false."
        ) from error
    scaling = network.pretrained_cfg if pretrained else IMAGENET
    features = getattr(network, "head_hidden_size", network.num_features)
    return _HeadlessNetwork(network, features, scaling["mean"], scaling["std"])


def _torchvision_backbone(name: str, pretrained: bool, size: Size) -> _HeadlessNetwork:
    from torchvision import models

    check_name("backbone", name, [n for n in models.list_models(models) if n not in _UNSUPPORTED])
    weights = models.get_model_weights(name).DEFAULT if pretrained else None
    # Pass the image size to a vision transformer (ViT), because it is built for one input size.
    # That size must match its weights, whether they are downloaded here or come from a checkpoint.
    options = {"image_size": size[0]} if name.startswith("vit_") else {}
    if options and weights is not None and size != (needed := tuple(weights.meta["min_size"])):
        raise ValueError(f"the pretrained {name} takes input images of size {needed}, got {size}")
    try:
        network = models.get_model(name, weights=weights, **options)
    except Exception as error:  # A failed download can raise many types of exceptions.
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
    return _HeadlessNetwork(network, last.in_features, scaling["mean"], scaling["std"])
