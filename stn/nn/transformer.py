"""The spatial transformer layer, and chains of them."""

from __future__ import annotations

import threading
from collections.abc import Mapping as Table
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stn import geometry
from stn._base.checks import SizeLike, as_size, check_count, check_name, check_number
from stn._base.sizes import are_fixed
from stn._base.torch_private import inside_function
from stn.geometry import Mapping, MatrixMapping, Transform
from stn.geometry._numerics import constant, full_precision, product
from stn.geometry.coordinates import aspect_of, identity_theta, vector
from stn.geometry.transforms.matrices import shifted
from stn.geometry.turns import turning
from stn.nn._angle import AngleLocalizer
from stn.nn._finder import Finder
from stn.nn._head import Head
from stn.nn.localizers import HeatmapLocalizer
from stn.nn.penalties import Collection, Penalties, as_penalties, turned_half

Start = float | Tensor | Sequence[Any]


class Step(NamedTuple):
    """One glimpse taken by one transformer.

    Attributes:
        mapping: the whole mapping from `output` to `input`.
        update: the part that the layer predicted, without its `start` and earlier layers.
        guide: what the localizer looked at.
        glimpse: which of the layer's glimpses this is.
    """

    layer: SpatialTransformer
    input: Tensor
    mapping: Mapping
    update: Mapping
    output: Tensor
    guide: Tensor
    glimpse: int


class TurnedStep(Step):
    """A step that also has the update for the equivariance penalty's turned images."""

    turned: Mapping


class UntrackedStep(Step):
    """A step taken inside an autograd function, such as a reentrant checkpoint, with no graph."""

    is_untracked = True


class Recorder(NamedTuple):
    """Takes the steps of the thread for which `thread.is_recording` is set.

    With `wants_penalties`, the equivariance penalty's turned images go in the same batch, whose
    statistics they then share. That saves a pass through the localizer.
    """

    steps: list[Step]
    thread: threading.local
    wants_penalties: bool


class SpatialTransformer(nn.Module):
    """Predicts a transform from its input, and warps the input with it.

    The layer owns the last linear map, which starts at zero, so it begins as the identity.

    Args:
        localizer: maps the input to features (N, F) or to a map (N, F, *spatial).
            `displacement` and `polar` need a map; matrices and `tps` take a map's mean.
            With a `HeatmapLocalizer`, the window also moves to what that finds. With an
            `AngleLocalizer`, it is first turned back by the angle.
        transform: one of `stn.geometry.names()`, or a `Transform`.
        size: the output's spatial size; by default the input's.
        ndim: 2 for images and feature maps, 3 for volumes. A `Transform` brings its own.
        features: F. By default the localizer's `out_features`, or else found at the first call.
        glimpses: take this many views of the one input, and return (N, glimpses, C, *size).
        start: where to look before any training, if not at the whole input: the side of a
            central window as a share of the input's, an affine theta, or one theta per glimpse.
            The transform, its bounds and its penalties then work within that window.
        bounds: keep the parameters within plus or minus this, smoothly. One number, or one per
            parameter (per channel, for maps).
        penalties: weights by name, see `Penalties`; `penalty` adds them up.
        mode, padding_mode, align_corners, fill, antialias: as in `stn.functional.warp`.

    Examples:
        >>> from stn.nn import ConvLocalizer
        >>> layer = SpatialTransformer(ConvLocalizer(3), "similarity", size=32)
        >>> layer(torch.rand(8, 3, 48, 64)).shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self,
        localizer: nn.Module,
        transform: str | Transform = "affine",
        size: SizeLike | None = None,
        *,
        ndim: int = 2,
        features: int | None = None,
        glimpses: int | None = None,
        start: Start | None = None,
        bounds: float | Sequence[float] | None = None,
        penalties: Penalties | Table[str, float] | None = None,
        mode: str = "bilinear",
        padding_mode: str | Sequence[str] = "zeros",
        align_corners: bool = False,
        fill: float = 0.0,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(localizer, nn.Module):
            raise TypeError(f"localizer must be an nn.Module, got {type(localizer).__name__}")
        if not isinstance(transform, Transform):
            transform = geometry.create(transform, ndim)
        elif ndim not in (2, transform.ndim):
            raise ValueError(f"ndim={ndim!r} doesn't match the transform's ndim={transform.ndim}")
        if features is None:
            features = getattr(localizer, "out_features", None)
        check_name("mode", mode, ("bilinear", "nearest", "bicubic"))
        for axis_mode in [padding_mode] if isinstance(padding_mode, str) else padding_mode:
            check_name("padding_mode", axis_mode, ("zeros", "border", "reflection", "circular"))

        self.ndim = transform.ndim
        self.size = None if size is None else as_size("size", size, self.ndim)
        self.glimpses = None if glimpses is None else check_count("glimpses", glimpses)
        self.localizer = localizer
        self._turns = isinstance(localizer, AngleLocalizer)
        if self._turns and self.ndim != 2:
            raise ValueError("an AngleLocalizer takes 2D images, so ndim must be 2")
        finds = isinstance(localizer, HeatmapLocalizer) and transform.shape is not None
        start = 1 / 3 if finds and start is None else start
        self._windows = [_Window(theta) for theta in _start_thetas(start, self.ndim, glimpses or 1)]
        features = None if features is None else check_count("features", features)
        self.finder = None
        if finds and features is not None:
            self.finder = Finder(features, [w.aspect((1.0,) * self.ndim) for w in self._windows])
            features *= glimpses or 1
        self.head = Head(transform, features, glimpses or 1, bounds)
        self.transform = transform
        self.penalties = as_penalties(penalties)
        self.align_corners = align_corners
        self.sampling: dict[str, Any] = {
            "mode": mode,
            "padding_mode": padding_mode if isinstance(padding_mode, str) else tuple(padding_mode),
            "fill": fill,
            "antialias": antialias,
        }
        self._recorders: tuple[Recorder, ...] = ()
        self._collection = Collection()

    def forward(
        self,
        input: Tensor,
        guide: Tensor | None = None,
        # Not keyword-only, as the tracing ONNX exporter passes every default by position.
        after: Mapping | None = None,
        return_mapping: bool = False,
    ) -> Any:
        """Warp `input` (N, C, *spatial).

        Args:
            guide: what the localizer looks at, if not `input`.
            after: a mapping found earlier, which this layer refines. `input` is sampled once,
                through both.
            return_mapping: return (output, mapping), with a tuple of mappings for glimpses.
        """
        outputs, mappings = [], []
        guide = input if guide is None else guide
        updates, turned = self._predict_both(input, guide)
        for glimpse, update in enumerate(updates):
            mapping = self._from_start(update, glimpse)
            mapping = mapping if after is None else after.then(mapping)
            output = self.sample(input, mapping)
            if self._recorders:
                self._record((self, input, mapping, update, output, guide, glimpse), turned)
            outputs.append(output)
            mappings.append(mapping)
        if self.training and not torch.compiler.is_compiling() and self._collection.is_in_doubt:
            self._collection.count_pass(self.penalties != Penalties())
        output = outputs[0] if self.glimpses is None else torch.stack(outputs, dim=1)
        return (output, self._one_or_all(mappings)) if return_mapping else output

    def locate(self, input: Tensor, guide: Tensor | None = None) -> Any:
        """The mapping that `forward` would use, or a tuple of them for glimpses. No sampling."""
        updates = self._updates(input, *self._read(input, input if guide is None else guide))
        return self._one_or_all([self._from_start(u, index) for index, u in enumerate(updates)])

    def heatmaps(self, guide: Tensor) -> Tensor:
        """Where a `HeatmapLocalizer` sees the object: (N, glimpses or 1, *spatial).

        Each map covers the whole input, and adds up to 1.
        """
        if self.finder is None:
            raise ValueError("only a layer whose window a HeatmapLocalizer moves has heat maps")
        return self.finder(self.localizer(guide)).heatmaps

    def sample(self, input: Tensor, mapping: Mapping) -> Tensor:
        """Warp any tensor, such as a mask, with this layer's size and sampling options."""
        return mapping.sample(input, self.size, align_corners=self.align_corners, **self.sampling)

    def extra_repr(self) -> str:
        return f"size={self.size}, glimpses={self.glimpses}"

    def _record(self, fields: tuple[Any, ...], turned: list[Mapping] | None) -> None:
        step = Step(*fields)
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()) and inside_function():
            step = UntrackedStep(*fields)
        elif turned:
            step = TurnedStep(*fields)
            step.turned = turned[step.glimpse]
        for recorder in self._recorders:
            # DataParallel runs its replicas on threads of its own.
            if getattr(recorder.thread, "is_recording", False) or getattr(
                self, "_is_replica", False
            ):
                recorder.steps.append(step)

    def _one_or_all(self, mappings: list[Mapping]) -> Mapping | tuple[Mapping, ...]:
        return mappings[0] if self.glimpses is None else tuple(mappings)

    def _predict_both(
        self, input: Tensor, guide: Tensor
    ) -> tuple[list[Mapping], list[Mapping] | None]:
        """The updates for the guide, and for its turned half if those are sure to be wanted."""
        wanted = self.penalties.equivariance and any(r.wants_penalties for r in self._recorders)
        if not (wanted and guide.dim() == self.ndim + 2):
            return self._updates(input, *self._read(input, guide)), None
        turned = turned_half(guide)
        both = self._read(input, torch.cat([guide, turned]))
        own, other = zip(*(part.split([len(guide), len(turned)]) for part in both), strict=True)
        return self._updates(input, *own), self._updates(input, *other)

    def _read(self, input: Tensor, guide: Tensor) -> tuple[Tensor, ...]:
        """The transform's parameters, and any centers from a heat map, or angles."""
        if input.dim() != self.ndim + 2:
            raise ValueError(
                f"input must have shape {'(N, C, H, W)' if self.ndim == 2 else '(N, C, D, H, W)'} "
                f"for a layer with ndim={self.ndim}, got {tuple(input.shape)}"
            )
        if self._turns:
            angles, features = self.localizer.find(guide)  # type: ignore[operator]
            return self.head(features), angles
        if self.finder is None:
            return (self.head(self.localizer(guide)),)
        found = self.finder(self.localizer(guide))
        return self.head(found.features), found.centers

    def _updates(
        self, input: Tensor, parameters: Tensor, found: Tensor | None = None
    ) -> list[Mapping]:
        aspect = aspect_of(tuple(input.shape[2:]), self.align_corners)
        aspects = [window.aspect(aspect) for window in self._windows] or [aspect] * (
            self.glimpses or 1
        )
        updates = [self.transform(parameters[:, index], a) for index, a in enumerate(aspects)]
        if found is None:
            return updates
        if self._turns:
            return [turning(-found, a).then(u) for a, u in zip(aspects, updates, strict=True)]
        return [w.move(found[:, i]).then(updates[i]) for i, w in enumerate(self._windows)]

    def _from_start(self, update: Mapping, glimpse: int) -> Mapping:
        if not self._windows:
            return update
        return self._windows[glimpse].mapping(update.coefficients).then(update)


class _Window:
    """A glimpse's starting theta, in plain numbers so that `layer.half()` can't round it."""

    def __init__(self, rows: list[list[float]]) -> None:
        self.rows = rows
        inverse = torch.tensor(rows, dtype=torch.float64, device="cpu")[:, :-1].inverse()
        self.inverse_columns = inverse.T.tolist()

    def aspect(self, image: tuple[float, ...]) -> tuple[float, ...]:
        if not are_fixed(*image):  # torch can't export the root of a symbolic number
            image = vector(*image).unbind()  # type: ignore[assignment]
        return tuple(
            sum((row[axis] * image[i]) ** 2 for i, row in enumerate(self.rows)) ** 0.5
            for axis in range(len(image))
        )

    def mapping(self, like: Tensor) -> Mapping:
        return MatrixMapping(constant(_theta, *map(tuple, self.rows), like=like))

    def move(self, shift: Tensor) -> Mapping:
        """The mapping, within the window, that moves it by `shift` of the input's units."""
        inverse = constant(_theta, *map(tuple, self.inverse_columns), like=shift)[0]
        with full_precision(shift):
            return shifted(product(shift, inverse), len(self.rows))


def _theta(*rows: tuple[float, ...]) -> Tensor:
    return torch.tensor([rows], dtype=torch.float64)


def _start_thetas(start: Start | None, ndim: int, glimpses: int) -> list[list[list[float]]]:
    if start is None:
        return []
    with torch.device("cpu"):  # also while a model is built on the meta device
        if isinstance(start, (int, float)):
            thetas = check_number("start", start, positive=True) * identity_theta(ndim)
        else:
            try:
                thetas = torch.as_tensor(start, dtype=torch.float64)
            except (TypeError, ValueError):
                thetas = torch.empty(0)
    one = (ndim, ndim + 1)
    if thetas.shape not in (one, (1, *one), (glimpses, *one)) or not thetas.isfinite().all():
        raise ValueError(
            f"start must be a number, a finite theta of shape {one}, or {glimpses} of those, "
            f"got {start!r}"
        )
    if (torch.linalg.det(thetas[..., :ndim]) == 0).any():
        raise ValueError(f"start must not be singular, got {start!r}")
    return thetas.expand(glimpses, *one).tolist()


class TransformerChain(nn.Module):
    """Transformers in sequence, whose mappings are composed so that no border is lost.

    Each localizer sees the input as warped so far, but every output is sampled from the
    original, once. The last layer's size and sampling options are the chain's.

    Args:
        layers: spatial transformers. Only the last may take several glimpses.
        repeats: how often to go through them; above 1 this is an inverse compositional STN.
    """

    def __init__(self, *layers: SpatialTransformer, repeats: int = 1) -> None:
        super().__init__()
        if not layers or not all(isinstance(layer, SpatialTransformer) for layer in layers):
            kinds = [type(layer).__name__ for layer in layers]
            raise TypeError(f"layers must be one or more SpatialTransformers, got {kinds}")
        self.repeats = check_count("repeats", repeats)
        if any(layer.glimpses is not None for layer in (layers * repeats)[:-1]):
            raise ValueError("only the last step of a chain may take glimpses")
        self.layers = nn.ModuleList(layers)

    def forward(
        self, input: Tensor, context: Tensor | None = None, return_mapping: bool = False
    ) -> Any:
        """Warp `input`.

        Args:
            context: channels that every localizer sees after the input's, and that stay
                unwarped, such as the image to align to.
            return_mapping: return (output, mapping).
        """
        output, mapping = input, None
        for _ in range(self.repeats):
            for layer in self.layers:
                guide = output if context is None else torch.cat([output, context], dim=1)
                output, mapping = layer(input, guide, after=mapping, return_mapping=True)
        return (output, mapping) if return_mapping else output
