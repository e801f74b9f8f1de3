"""What the zoo's models have in common."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from stn import geometry
from stn._base.checks import SizeLike, as_size, check_count, check_counts, check_name
from stn.geometry._numerics import unflatten
from stn.models._normalization import normalizer
from stn.nn import ConvLocalizer, HeatmapLocalizer, SpatialTransformer, UNetLocalizer, _blocks

Size = tuple[int, ...]

# A model whose signature ends in `**layer` takes these too, and passes them to `transformer`.
LAYER_OPTIONS: dict[str, Any] = {
    "transform_options": None,
    "start": None,
    "bounds": None,
    "penalties": None,
    "mode": "bilinear",
    "padding_mode": "zeros",
    "antialias": False,
}


Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


class Traits(NamedTuple):
    """Which of the options that `create` adds to any model suit this one."""

    normalize: bool = True  # false if it scales its inputs itself, or returns images
    angle: bool = True  # whether its input may be rotated upright
    views: bool = True  # false if its outputs would rotate with the image
    ndim: int | None = None  # of its inputs, if one number as `image_size` doesn't mean 2D


def traits(**values: Any) -> Callable[[Factory], Factory]:
    """Decorate a model's class or function whose `Traits` are not the usual ones."""

    def decorate(factory: Factory) -> Factory:
        factory.traits = Traits(**values)  # type: ignore[attr-defined]
        return factory

    return decorate


class Model(nn.Module):
    """A zoo model, which knows the input that it was built for."""

    task = "classification"
    channel_groups = 1  # the readers see this many equal parts of the input's channels, one by one

    def __init__(self, in_channels: int, size: Size) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.image_size = size

    def forward(self, images: Tensor) -> Tensor:
        self.check(images)
        return self.answer(images)

    def answer(self, images: Tensor) -> Tensor:
        """The outputs for images that have been checked."""
        raise NotImplementedError

    def outputs_for_input(self, outputs: Tensor, mapping: geometry.Mapping) -> Tensor:
        """The outputs for an input, given those for `mapping.sample(input)`."""
        return outputs

    def check(self, images: Tensor, *, any_size: bool = False) -> None:
        """Name the cause here, rather than leave it to a matrix product deep inside."""
        fits = images.dim() == len(self.image_size) + 2 and images.shape[1] == self.in_channels
        if not fits or not (any_size or tuple(images.shape[2:]) == self.image_size):
            expected = ", ".join(map(str, (self.in_channels, *self.image_size)))
            raise ValueError(f"images must have shape (N, {expected}), got {tuple(images.shape)}")
        if not images.is_floating_point():
            raise TypeError(f"images must be floats in [0, 1], got {images.dtype}")

    def readers(self) -> list[str]:
        """The submodules that look at pixels, before each of which `normalize` goes."""
        layers = [name for name, m in self.named_modules() if isinstance(m, SpatialTransformer)]
        outer = [f"{name}.localizer" for name in layers if not name.startswith("classifier.")]
        return [*outer, "classifier"]

    def normalize_with(self, setting: Any) -> None:
        """Put the normalization that the option `normalize` describes in front of each reader."""
        channels = self.in_channels // self.channel_groups
        for path in self.readers():
            layers = normalizer(setting, channels, len(self.image_size)), self.get_submodule(path)
            self.set_submodule(path, nn.Sequential(*layers))


class Classifier(Model):
    """An optional transformer, then a network that reads its output.

    Args:
        steps: read a sequence of this many labels, all at once.
    """

    def __init__(
        self,
        in_channels: int,
        size: Size,
        transformer: nn.Module | None,
        classifier: nn.Module,
        steps: int | None = None,
    ) -> None:
        super().__init__(in_channels, size)
        self.transformer = transformer
        self.classifier = classifier
        self.steps = steps
        if steps is not None:
            self.task = "sequence"

    def answer(self, images: Tensor) -> Tensor:
        logits = self.classifier(images if self.transformer is None else self.transformer(images))
        return logits if self.steps is None else unflatten(logits, 1, (self.steps, -1))


class EachGlimpse(nn.Module):
    """Runs one network on every glimpse of (N, glimpses, C, ...), as a single batch."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, glimpses: Tensor) -> Tensor:
        return unflatten(self.network(glimpses.flatten(0, 1)), 0, glimpses.shape[:2])


def require_images(model: str, size: Size) -> None:
    if len(size) != 2:
        raise ValueError(f"{model} takes 2D images, so image_size must be (H, W), got {size}")


def logit_count(num_classes: int, steps: int | None) -> int:
    return num_classes if steps is None else num_classes * check_count("steps", steps)


def dense_classifier(
    features: int, hidden: Sequence[int], dropout: float, outputs: int
) -> list[nn.Module]:
    layers = _blocks.dense_layers(features, hidden)
    return [*layers, nn.Dropout(dropout), nn.Linear((features, *hidden)[-1], outputs)]


def fcn_classifier(
    channels: int, size: Size, outputs: int, widths: Sequence[int], dropout: float
) -> nn.Sequential:
    features = channels * math.prod(size)
    layers = dense_classifier(features, check_counts("widths", widths), dropout, outputs)
    return nn.Sequential(nn.Flatten(), *layers)


def cnn_classifier(
    channels: int,
    size: Size,
    outputs: int,
    widths: Sequence[int],
    depth: int,
    hidden: int,
    dropout: float,
    after: _blocks.AfterStage | None = None,
    average: bool = False,
) -> nn.Sequential:
    layers, features = _blocks.conv_features(
        channels,
        size,
        check_counts("widths", widths),
        check_count("depth", depth),
        after=after,
        average=average,
    )
    head = dense_classifier(features, [check_count("hidden", hidden)], dropout, outputs)
    return nn.Sequential(*layers, *head)


def glimpse(size: Size, chosen: SizeLike | None, localizer: str = "conv") -> Size:
    """The transformer's output size. By default a side over 32 shrinks by a third.

    A heat map's window is a third of the image, and gets about its pixels, from 20 to 64 a side.
    """
    if chosen is not None:
        return as_size("glimpse_size", chosen, len(size))
    if localizer == "heatmap":
        longest = min(max(max(size) / 3, 20), 64, max(size))
        return tuple(max(round(side * longest / max(size)), 1) for side in size)
    return tuple(side if side <= 32 else round(side * 2 / 3) for side in size)


def localizer_view(size: Size, chosen: SizeLike | None, most: int = 32) -> Size:
    """The size at which a localizer sees the image. By default it is halved until it fits."""
    if chosen is not None:
        return as_size("localizer_size", chosen, len(size))
    while max(size) > most:
        size = tuple((side + 1) // 2 for side in size)
    return size


@dataclass(frozen=True)
class Localizer:
    """A model's localizer. In a signature, it stands for the four options that `KEYS` names."""

    KEYS: ClassVar = {
        "localizer": "kind",
        "localizer_widths": "widths",
        "localizer_features": "features",
        "localizer_size": "view",
    }

    kind: str = "conv"
    widths: Sequence[int] = (16, 32)
    features: int = 64
    view: SizeLike | None = None

    def maker(self, channels: int, size: Size, batch_norm: bool = True) -> Callable[[], nn.Module]:
        """What builds it, for inputs with these channels and this size."""
        check_name("localizer", self.kind, ("conv", "heatmap", "angle"))  # `create` takes the last
        check_counts("localizer_widths", self.widths)
        check_count("localizer_features", self.features)
        finds = self.kind == "heatmap"
        view = localizer_view(size, self.view, 64 if finds and len(size) == 2 else 32)
        options: dict[str, Any] = {"size": view, "ndim": len(size), "batch_norm": batch_norm}
        if finds:
            return lambda: HeatmapLocalizer(channels, self.widths, **options)
        return lambda: ConvLocalizer(channels, self.widths, self.features, **options)


def later_layer(layer: Mapping[str, Any]) -> dict[str, Any]:
    """The layer options for a transformer that refines the first, less those particular to that."""
    return {**layer, "start": None, "bounds": None, "transform_options": None}


def transformer(
    channels: int,
    size: Size,
    localizer: Callable[[], nn.Module],
    transform: str,
    *,
    transform_options: Mapping[str, Any] | None = None,
    **layer: Any,
) -> SpatialTransformer:
    """A layer with output `size`, on `localizer()` unless the transform needs a map instead."""
    family = geometry.create(transform, len(size), **(transform_options or {}))
    network = localizer() if family.shape else UNetLocalizer(channels, ndim=len(size))
    return SpatialTransformer(network, family, size, **layer)
