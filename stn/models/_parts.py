"""Base classes and building blocks that the built-in models share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from stn import geometry
from stn._base.checks import SizeLike, as_size, check_count, check_counts
from stn.geometry._numerics import unflatten
from stn.models._normalization import normalizer
from stn.models._own_parts import Options, OwnLocalizer, Part, make_transform, own_localizer
from stn.nn import ConvLocalizer, HeatmapLocalizer, SpatialTransformer, UNetLocalizer, _blocks

Size = tuple[int, ...]

# The spatial transformer's options, with their defaults. A model accepts these options if its
# signature ends in `**layer`, and passes them on to the function `transformer` below.
LAYER_OPTIONS: dict[str, Any] = {
    "head": None,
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
    """The options of `stn.models.create` that a model supports, and its number of spatial axes."""

    # Whether the model supports `normalize`. This is False for a model that normalizes its inputs
    # itself, and for a model that returns images.
    normalize: bool = True
    # Whether the model supports `localizer="angle"`, which rotates the input upright.
    angle: bool = True
    # Whether the model supports `views`, which averages the outputs over rotations of the image.
    # This is False for a model whose outputs rotate with the image.
    views: bool = True
    # The number of spatial axes to assume when `image_size` is a single number. None means 2.
    ndim: int | None = None


def traits(**values: Any) -> Callable[[Factory], Factory]:
    """Return a decorator that sets non-default `Traits` on a model's class or factory function."""

    def decorate(factory: Factory) -> Factory:
        factory.traits = Traits(**values)  # type: ignore[attr-defined]
        return factory

    return decorate


class Model(nn.Module):
    """The base class of the built-in models. It checks the shape and dtype of the input."""

    task = "classification"
    # The number of equal groups into which the input's channels are split. The model's localizer
    # and classifier see one group at a time.
    channel_groups = 1

    def __init__(self, in_channels: int, size: Size) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.image_size = size

    def forward(self, images: Tensor) -> Tensor:
        self.check(images)
        return self.compute_outputs(images)

    def compute_outputs(self, images: Tensor) -> Tensor:
        """Compute the model's outputs for `images`, which `forward` has already checked."""
        raise NotImplementedError

    def outputs_for_input(self, outputs: Tensor, mapping: geometry.Mapping) -> Tensor:
        """Convert the outputs for a warped image `mapping.sample(input)` to outputs for `input`.

        Logits stay the same. A model that returns positions overrides this method.
        """
        return outputs

    def check(self, images: Tensor, *, any_size: bool = False) -> None:
        """Raise a clear error if `images` has the wrong shape or dtype.

        Without this check, the user would see an obscure error from a layer deep inside the model.
        """
        fits = images.dim() == len(self.image_size) + 2 and images.shape[1] == self.in_channels
        if not fits or not (any_size or tuple(images.shape[2:]) == self.image_size):
            expected = ", ".join(map(str, (self.in_channels, *self.image_size)))
            raise ValueError(f"images must have shape (N, {expected}), got {tuple(images.shape)}")
        if not images.is_floating_point():
            raise TypeError(f"images must be floats in [0, 1], got {images.dtype}")

    def normalized_submodules(self) -> list[str]:
        """Return the dotted names of the submodules whose input images must be normalized."""
        layers = [name for name, m in self.named_modules() if isinstance(m, SpatialTransformer)]
        outer = [f"{name}.localizer" for name in layers if not name.startswith("classifier.")]
        return [*outer, "classifier"]

    def normalize_with(self, setting: Any) -> None:
        """Insert a normalization layer before each submodule in `normalized_submodules()`.

        `setting` is the value of the model's `normalize` option.
        """
        channels = self.in_channels // self.channel_groups
        for path in self.normalized_submodules():
            layers = normalizer(setting, channels, len(self.image_size)), self.get_submodule(path)
            self.set_submodule(path, nn.Sequential(*layers))


class Classifier(Model):
    """A model that applies an optional spatial transformer, and then a classifier network.

    If `steps` is set, the model predicts a sequence of that many labels in one pass, and returns
    logits of shape (N, steps, classes).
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

    def compute_outputs(self, images: Tensor) -> Tensor:
        logits = self.classifier(images if self.transformer is None else self.transformer(images))
        return logits if self.steps is None else unflatten(logits, 1, (self.steps, -1))


class EachGlimpse(nn.Module):
    """A module that applies one network to each glimpse in a tensor (N, glimpses, C, ...).

    A glimpse is one of the crops that a spatial transformer takes from an image. All glimpses go
    through the network together, as a single batch.
    """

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


def glimpse_size(size: Size, chosen: SizeLike | None, localizer: Part = "conv") -> Size:
    """Return the transformer's output size: `chosen` if it is given, or else a default.

    By default, each side of the image that is longer than 32 pixels is reduced to two thirds.

    With `localizer="heatmap"`, the transformer initially samples a region that is one third as wide
    and high as the image. The default is then the size of that region, scaled if necessary so that
    its longest side is 20 to 64 pixels. It is never larger than the image.
    """
    if chosen is not None:
        return as_size("glimpse_size", chosen, len(size))
    if localizer == "heatmap":
        longest = min(max(max(size) / 3, 20), 64, max(size))
        return tuple(max(round(side * longest / max(size)), 1) for side in size)
    return tuple(side if side <= 32 else round(side * 2 / 3) for side in size)


def localizer_size(size: Size, chosen: SizeLike | None, max_side: int = 32) -> Size:
    """Return the size to which a localizer resizes its input: `chosen`, or else a default.

    The default is the image size, halved repeatedly until no side is longer than `max_side`.
    """
    if chosen is not None:
        return as_size("localizer_size", chosen, len(size))
    while max(size) > max_side:
        size = tuple((side + 1) // 2 for side in size)
    return size


@dataclass(frozen=True)
class Localizer:
    """The settings of a model's localizer.

    A model's constructor or factory function can take an argument of this type. Users do not pass
    an instance, but five separate options, from which `stn.models.create` builds one. `KEYS` maps
    each option to its field in this class.
    """

    KEYS: ClassVar = {
        "localizer": "kind",
        "localizer_options": "options",
        "localizer_widths": "widths",
        "localizer_features": "features",
        "localizer_size": "input_size",
    }

    kind: Part = "conv"
    widths: Sequence[int] = (16, 32)
    features: int = 64
    input_size: SizeLike | None = None
    options: Options = None

    def for_refinement(self) -> Localizer:
        """Return the localizer settings for a second transformer, which refines the first.

        They equal these settings, except that the kind is always "conv", with no `options`.
        """
        return replace(self, kind="conv", options=None)

    def factory(
        self, channels: int, size: Size, batch_norm: bool = True
    ) -> Callable[[], nn.Module]:
        """Return a function that builds the localizer for inputs of shape (N, channels, *size)."""
        if own := own_localizer(self.kind, self.options, channels, size, ("conv", "heatmap")):
            return own
        check_counts("localizer_widths", self.widths)
        check_count("localizer_features", self.features)
        uses_heatmap = self.kind == "heatmap"
        input_size = localizer_size(
            size, self.input_size, 64 if uses_heatmap and len(size) == 2 else 32
        )
        options: dict[str, Any] = {"size": input_size, "ndim": len(size), "batch_norm": batch_norm}
        if uses_heatmap:
            return lambda: HeatmapLocalizer(channels, self.widths, **options)
        return lambda: ConvLocalizer(channels, self.widths, self.features, **options)


def refinement_options(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for a second spatial transformer, which refines the first one's warp.

    `layer` holds the first transformer's options. Those that apply only to the first transformer
    are None in the result.
    """
    return {**layer, "head": None, "start": None, "bounds": None, "transform_options": None}


def transformer(
    channels: int,
    size: Size,
    localizer: Callable[[], nn.Module],
    transform: Part,
    *,
    transform_options: Options = None,
    **layer: Any,
) -> SpatialTransformer:
    """Build a `SpatialTransformer` whose output has the given size.

    `localizer` is a function that builds the localizer network. Some transforms need the localizer
    to return a feature map instead of a feature vector. For those transforms, a built-in localizer
    is replaced by a U-Net. A localizer that the user supplied is never replaced.
    """
    transform_module = make_transform(transform, transform_options, channels, len(size))
    fits = transform_module.shape or isinstance(localizer, OwnLocalizer)
    network = localizer() if fits else UNetLocalizer(channels, ndim=len(size))
    return SpatialTransformer(network, transform_module, size, **layer)
