"""The spatial transformer layer, and chains of such layers."""

from __future__ import annotations

import threading
from collections.abc import Mapping as Table
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stn import geometry
from stn._base.checks import SizeLike, as_size, check_count, check_name, check_number
from stn._base.sizes import are_constant
from stn._base.torch_private import inside_autograd_function
from stn.functional._ops.index import ValidIndex
from stn.functional._ops.operator import is_plain_eager
from stn.geometry import Mapping, MatrixMapping, Transform
from stn.geometry._numerics import constant, full_precision, precise_matmul, unflatten
from stn.geometry._sampler import grid_sample, warp
from stn.geometry.coordinates import aspect_of, identity_theta, vector
from stn.geometry.rotation import rotation_mapping
from stn.geometry.transforms.matrices import translation_mapping
from stn.nn._angle import AngleLocalizer
from stn.nn._finder import PeakFinder
from stn.nn._head import SPATIAL_AXES, ParameterHead
from stn.nn._headless import DirectHead, refuse_identity_bias, warn_if_ends_in_parameters
from stn.nn.localizers import HeatmapLocalizer
from stn.nn.penalties import Penalties, UnusedPenaltyCheck, as_penalties, rotated_half_batch

Start = float | Tensor | Sequence[Any]


class Step(NamedTuple):
    """The record of one glimpse (one warped view) that a `SpatialTransformer` produced.

    `stn.nn.record` collects these records.

    Attributes:
        layer: The layer that produced the glimpse.
        input: The tensor that the layer warped, of shape (N, C, *spatial).
        mapping: The complete mapping from positions in `output` to positions in `input`.
        update: The part of `mapping` that this layer predicted. It excludes the initial crop that
            the layer's `start` sets, and the mappings of earlier layers.
        output: The warped tensor, of shape (N, C, *size).
        guide: The tensor that the localizer received.
        glimpse: The index of the glimpse within the layer, counted from 0.
    """

    layer: SpatialTransformer
    input: Tensor
    mapping: Mapping
    update: Mapping
    output: Tensor
    guide: Tensor
    glimpse: int


class EquivarianceStep(Step):
    """A `Step` record that also holds the mapping predicted for rotated copies of the images.

    The equivariance penalty compares that mapping with `update`, the mapping that the layer
    predicted for the original images.
    """

    rotated_update: Mapping


class UntrackedStep(Step):
    """A `Step` that has no autograd graph, because it was recorded inside an autograd function.

    A reentrant `torch.utils.checkpoint` is one such function.
    """

    is_untracked = True


class Recorder(NamedTuple):
    """A collector of the `Step` records that layers produce in one thread.

    `thread` is a thread-local object. Its attribute `is_recording` is set only in the thread that
    started the recording.

    The equivariance penalty needs the localizer's outputs for rotated copies of the images. If
    `wants_penalties` is true, a layer appends those copies to the localizer's batch. This saves a
    second pass through the localizer, but the copies then also affect its batch norm statistics.
    """

    steps: list[Step]
    thread: threading.local
    wants_penalties: bool


class SpatialTransformer(nn.Module):
    """A layer that predicts a geometric transform from its input, and warps the input with it.

    The localizer computes features from the input, and the layer's own linear head converts them to
    the parameters of the transform. The head is initialized to zero, so an untrained layer applies
    the identity. The region of the input that the layer samples is called its window, and the
    warped result is called a glimpse.

    Args:
        localizer: An `nn.Module` that maps the input to a feature vector (N, F) or a feature map
            (N, F, *spatial). The "displacement" and "polar" transforms need a feature map. The
            matrix transforms and "tps" average a feature map over its positions. With a
            `HeatmapLocalizer`, the window also moves to the object that the localizer finds. With
            an `AngleLocalizer`, the layer first undoes the rotation that the localizer estimates.
        transform: One of the names in `stn.geometry.names()`, or a `stn.geometry.Transform`.
        size: The output size in pixels, (H, W) or (D, H, W). One number means equal sides. The
            default is the size of the input.
        ndim: 1 for signals, 2 for images and 2D feature maps, 3 for volumes. If `transform` is a
            `Transform` object, its own `ndim` is used.
        head: Whether the layer adds its linear head. Pass False if the localizer predicts the
            transform itself, as in most published code. For "affine" and "projective", the
            localizer must then return the matrix. For "tps", it must return the control points'
            positions in the input. For any other transform, it must return the parameters.
            True adds the head. The default, None, also adds the head, but checks for signs that the
            localizer already has one. If the localizer's last layer has one output per transform
            parameter, the constructor warns. If, in addition, that last layer's bias is close to
            the identity matrix or to the control points' positions, calling the untrained
            transformer raises an error.
        features: The number of features F that the localizer returns. The default is
            `localizer.out_features`. If that attribute is missing, F is inferred at the first call.
        glimpses: The number of glimpses to take from each input. If it is set, the output has shape
            (N, glimpses, C, *size).
        start: The window of the untrained layer. A number selects a central window, and gives its
            side as a fraction of the input's side. An affine matrix (ndim, ndim + 1) in normalized
            coordinates, or one matrix per glimpse, selects any window. The transform, its bounds
            and its penalties are relative to this window. The default is the whole input. With a
            `HeatmapLocalizer`, the default is 1/3.
        bounds: A limit on the absolute value of the transform's parameters, applied smoothly with
            tanh. Give one number, or one per parameter (one per channel, if the parameters are a
            map).
        penalties: The weights of the regularization terms, as `Penalties` or as a dict such as
            `{"scale": 0.1}`. They take effect only if you add `stn.nn.penalty` to the loss.
        mode: The interpolation: "bilinear", "nearest" or "bicubic".
        padding_mode: How to fill positions outside the input: "zeros", "border", "reflection" or
            "circular". A sequence gives one mode per axis, starting with x.
        align_corners: Whether -1 and 1 are the centers of the outermost pixels instead of their
            outer edges.
        fill: The value that "zeros" padding uses instead of 0.
        antialias: Whether to read from a mipmap where the transform shrinks the image. This option
            requires the "bilinear" mode.

    Raises:
        TypeError: If `localizer` is not an `nn.Module`.
        ValueError: If a name is unknown, or an argument has an invalid value or shape.

    Examples:
        >>> import torch
        >>> from stn.nn import ConvLocalizer, SpatialTransformer
        >>> layer = SpatialTransformer(ConvLocalizer(3), "similarity", size=32)
        >>> output, mapping = layer(torch.rand(8, 3, 48, 64), return_mapping=True)
        >>> output.shape
        torch.Size([8, 3, 32, 32])
        >>> mapping.theta.shape
        torch.Size([8, 2, 3])
    """

    def __init__(
        self,
        localizer: nn.Module,
        transform: str | Transform = "affine",
        size: SizeLike | None = None,
        *,
        ndim: int = 2,
        head: bool | None = None,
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
        _check_head(head, localizer, features)
        if features is None and head is not False:
            features = getattr(localizer, "out_features", None)
        check_name("mode", mode, ("bilinear", "nearest", "bicubic"))
        for axis_mode in [padding_mode] if isinstance(padding_mode, str) else padding_mode:
            check_name("padding_mode", axis_mode, ("zeros", "border", "reflection", "circular"))

        self.ndim = transform.ndim
        self.size = None if size is None else as_size("size", size, self.ndim)
        self.glimpses = None if glimpses is None else check_count("glimpses", glimpses)
        self.localizer = localizer
        self._estimates_angle = isinstance(localizer, AngleLocalizer)
        if self._estimates_angle and self.ndim != 2:
            raise ValueError(
                f"an AngleLocalizer takes 2D images, so ndim must be 2, got {self.ndim}"
            )
        uses_heatmap = isinstance(localizer, HeatmapLocalizer) and transform.shape is not None
        start = 1 / 3 if uses_heatmap and start is None else start
        self._windows = [_Window(theta) for theta in _start_thetas(start, self.ndim, glimpses or 1)]
        features = None if features is None else check_count("features", features)
        self.finder = None
        if uses_heatmap and features is not None:
            self.finder = PeakFinder(
                features, [w.aspect((1.0,) * self.ndim) for w in self._windows]
            )
            features *= glimpses or 1
        self.head: ParameterHead | DirectHead
        if head is False:
            self.head = DirectHead(transform, glimpses or 1, bounds)
        else:
            self.head = ParameterHead(transform, features, glimpses or 1, bounds)
        self._is_head_in_doubt = head is None and not (uses_heatmap or self._estimates_angle)
        if self._is_head_in_doubt:
            self._is_head_in_doubt = warn_if_ends_in_parameters(localizer, transform, glimpses or 1)
        self.transform = transform
        self.penalties = as_penalties(penalties)
        if self.ndim == 1 and self.penalties.equivariance:
            raise ValueError("the equivariance penalty rotates the input, so it needs ndim=2 or 3")
        self.align_corners = align_corners
        self.sampling: dict[str, Any] = {
            "mode": mode,
            "padding_mode": padding_mode if isinstance(padding_mode, str) else tuple(padding_mode),
            "fill": fill,
            "antialias": antialias,
        }
        self._recorders: tuple[Recorder, ...] = ()
        self._penalty_check = UnusedPenaltyCheck()

    def forward(
        self,
        input: Tensor,
        guide: Tensor | None = None,
        # The next arguments cannot be keyword-only, because the tracing ONNX exporter passes all
        # default values by position.
        after: Mapping | None = None,
        return_mapping: bool = False,
    ) -> Any:
        """Predict a transform, and warp `input` with it.

        Args:
            input: The tensor to warp, of shape (N, C, *spatial).
            guide: The tensor to pass to the localizer. The default is `input`.
            after: An earlier mapping for this layer to refine. The two mappings are composed, so
                `input` is interpolated only once.
            return_mapping: Whether to return the mapping as well as the output.

        Returns:
            The warped tensor (N, C, *size). If `return_mapping` is true, the result is the pair
            (output, mapping). If the layer's `glimpses` option is set, the layer takes that many
            warped views of each input. The output then has shape (N, glimpses, C, *size), and
            `mapping` is a tuple with one `Mapping` per view.

        Raises:
            ValueError: If `input` or the output of the localizer has the wrong shape.
        """
        guide = input if guide is None else guide
        updates, rotated_updates = self._predict_updates(input, guide)
        mappings = self._complete(updates, after)
        if self.glimpses is None:
            output = self.sample(input, mappings[0])
        else:
            output = self._sample_glimpses(input, mappings)
        if self._recorders:
            for glimpse, (mapping, update) in enumerate(zip(mappings, updates, strict=True)):
                warped = output if self.glimpses is None else output[:, glimpse]
                self._record(
                    (self, input, mapping, update, warped, guide, glimpse), rotated_updates
                )
        if self.training and not torch.compiler.is_compiling() and self._penalty_check.is_active:
            self._penalty_check.count_pass(self.penalties != Penalties())
        return (output, self._one_or_all(mappings)) if return_mapping else output

    def locate(
        self, input: Tensor, guide: Tensor | None = None, after: Mapping | None = None
    ) -> Any:
        """Predict the mapping that `forward` would use, without warping the input.

        Args:
            input: A tensor of shape (N, C, *spatial).
            guide: The tensor to pass to the localizer. The default is `input`.
            after: An earlier mapping for this layer to refine, as in `forward`.

        Returns:
            A `Mapping`. If the layer's `glimpses` option is set, the layer takes that many warped
            views, and the result is a tuple with one `Mapping` per view.
        """
        updates = self._build_updates(
            input, *self._localize(input, input if guide is None else guide)
        )
        return self._one_or_all(self._complete(updates, after))

    def heatmaps(self, guide: Tensor) -> Tensor:
        """Return the heat maps that show where a `HeatmapLocalizer` finds the object.

        Args:
            guide: The tensor to pass to the localizer, of shape (N, C, *spatial).

        Returns:
            A tensor of shape (N, K, *spatial), with the spatial size of the localizer's feature
            map. K is the value of the `glimpses` option, or 1 if that option is not set. Each heat
            map covers the whole input, and sums to 1.

        Raises:
            ValueError: If the layer does not use a `HeatmapLocalizer` to find the region to sample.
        """
        if self.finder is None:
            raise ValueError(
                "this layer has no heat maps; they require a HeatmapLocalizer and a transform "
                "other than displacement or polar"
            )
        return self.finder(self.localizer(guide)).heatmaps

    def sample(self, input: Tensor, mapping: Mapping) -> Tensor:
        """Warp another tensor, such as a mask, with this layer's output size and sampling options.

        Args:
            input: The tensor to warp, of shape (N, C, *spatial).
            mapping: The mapping to apply, usually one that `forward` or `locate` returned.

        Returns:
            The warped tensor, of shape (N, C, *size).
        """
        return mapping.sample(input, self.size, align_corners=self.align_corners, **self.sampling)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows."""
        return f"size={self.size}, glimpses={self.glimpses}"

    def _sample_glimpses(self, input: Tensor, mappings: list[Mapping]) -> Tensor:
        """Warp `input` with all `mappings` in one call. Return (N, len(mappings), C, *size)."""
        size = self.size or tuple(input.shape[2:])
        thetas = [m.theta for m in mappings if isinstance(m, MatrixMapping)]
        sources = torch.stack(thetas or [m.grid(size, self.align_corners) for m in mappings], dim=1)
        # Either `input` or the mappings may have a batch size of 1. Adding zeros broadcasts the
        # image indices to the common batch size.
        images = torch.arange(input.shape[0], device=input.device)[:, None]
        images = images + images.new_zeros(sources.shape[:2])
        sources = sources.expand(images.shape[0], *sources.shape[1:])
        index = ValidIndex(images.flatten())
        options: dict[str, Any] = dict(self.sampling, align_corners=self.align_corners, index=index)
        if thetas:
            output = warp(input, sources.flatten(0, 1), size, **options)
        else:
            output = grid_sample(input, sources.flatten(0, 1), **options)
        return unflatten(output, 0, sources.shape[:2])

    def _record(self, fields: tuple[Any, ...], rotated_updates: list[Mapping] | None) -> None:
        step = Step(*fields)
        if (
            not (torch.is_grad_enabled() or torch.compiler.is_compiling())
            and inside_autograd_function()
        ):
            step = UntrackedStep(*fields)
        elif rotated_updates:
            step = EquivarianceStep(*fields)
            step.rotated_update = rotated_updates[step.glimpse]
        for recorder in self._recorders:
            # Normally, record only in the thread that started the recording. A `DataParallel`
            # replica runs in a thread of its own, so always record for a replica.
            if getattr(recorder.thread, "is_recording", False) or getattr(
                self, "_is_replica", False
            ):
                recorder.steps.append(step)

    def _one_or_all(self, mappings: list[Mapping]) -> Mapping | tuple[Mapping, ...]:
        return mappings[0] if self.glimpses is None else tuple(mappings)

    def _predict_updates(
        self, input: Tensor, guide: Tensor
    ) -> tuple[list[Mapping], list[Mapping] | None]:
        """Return the predicted mappings for `guide`, and those for rotated copies of `guide`.

        Each list has one mapping per glimpse (warped view). The second list is for the equivariance
        penalty, which rotates only the first half of the batch. It is computed only if that
        penalty's weight is nonzero and one of the layer's `Recorder` objects has `wants_penalties`
        set. Otherwise, None is returned in its place.
        """
        wanted = self.penalties.equivariance and any(r.wants_penalties for r in self._recorders)
        if not (wanted and guide.dim() == self.ndim + 2):
            return self._build_updates(input, *self._localize(input, guide)), None
        rotated = rotated_half_batch(guide)
        both = self._localize(input, torch.cat([guide, rotated]))
        original_outputs, rotated_outputs = zip(
            *(part.split([len(guide), len(rotated)]) for part in both), strict=True
        )
        return self._build_updates(input, *original_outputs), self._build_updates(
            input, *rotated_outputs
        )

    def _localize(self, input: Tensor, guide: Tensor) -> tuple[Tensor, ...]:
        """Run the localizer and the head on `guide`, and return a tuple of their outputs.

        The first item is the transform's parameters. With a `HeatmapLocalizer`, a second item holds
        the centers of the regions to sample. With an `AngleLocalizer`, the second item holds the
        estimated rotation angles.
        """
        if input.dim() != self.ndim + 2:
            raise ValueError(
                f"input must have shape (N, C, {SPATIAL_AXES[self.ndim]}) "
                f"for a layer with ndim={self.ndim}, got {tuple(input.shape)}"
            )
        if self._estimates_angle:
            angles, features = self.localizer(guide, return_features=True)
            return self.head(features), angles
        if self.finder is None:
            parameters = self.head(self.localizer(guide))
            if self._is_head_in_doubt and is_plain_eager(parameters) and not parameters.is_meta:
                refuse_identity_bias(self.localizer, self.transform, self.head)
                self._is_head_in_doubt = False
            return (parameters,)
        peaks = self.finder(self.localizer(guide))
        return self.head(peaks.features), peaks.centers

    def _build_updates(
        self, input: Tensor, parameters: Tensor, placement: Tensor | None = None
    ) -> list[Mapping]:
        """Convert the outputs of `_localize` to one mapping per glimpse (warped view).

        Each mapping is relative to the region that the untrained layer samples for that glimpse.
        The layer's `start` option sets this region.
        """
        aspect = aspect_of(tuple(input.shape[2:]), self.align_corners)
        aspects = [window.aspect(aspect) for window in self._windows] or [aspect] * (
            self.glimpses or 1
        )
        updates = [self.transform(parameters[:, index], a) for index, a in enumerate(aspects)]
        if placement is None:
            return updates
        if self._estimates_angle:
            return [
                rotation_mapping(-placement, a).then(u)
                for a, u in zip(aspects, updates, strict=True)
            ]
        return [w.move(placement[:, i]).then(updates[i]) for i, w in enumerate(self._windows)]

    def _complete(self, updates: list[Mapping], after: Mapping | None) -> list[Mapping]:
        """Return the full mapping of each glimpse (each warped view that the layer takes).

        The full mapping composes three mappings: `after` if it is given, the initial crop that the
        `start` option sets, and the glimpse's predicted mapping in `updates`.
        """
        mappings = [self._from_start(update, glimpse) for glimpse, update in enumerate(updates)]
        return mappings if after is None else [after.then(mapping) for mapping in mappings]

    def _from_start(self, update: Mapping, glimpse: int) -> Mapping:
        if not self._windows:
            return update
        return self._windows[glimpse].mapping(update.coefficients).then(update)


def _check_head(head: bool | None, localizer: nn.Module, features: int | None) -> None:
    if head is not None and not isinstance(head, bool):
        raise TypeError(f"head must be True, False or None, got {head!r}")
    if head is False and isinstance(localizer, (HeatmapLocalizer, AngleLocalizer)):
        raise ValueError(
            f"{type(localizer).__name__} returns features and not parameters, so it can't be used "
            "with head=False"
        )
    if head is False and features is not None:
        raise ValueError(
            f"features={features} sets the head's input size, so leave it out with head=False"
        )


class _Window:
    """The input region that an untrained layer samples for one output view, as an affine matrix.

    The rows of the matrix are stored as Python floats, so that `layer.half()` cannot round them.
    """

    def __init__(self, rows: list[list[float]]) -> None:
        self.rows = rows
        inverse = torch.tensor(rows, dtype=torch.float64, device="cpu")[:, :-1].inverse()
        self.inverse_columns = inverse.T.tolist()

    def aspect(self, image: tuple[float, ...]) -> tuple[float, ...]:
        """Return the side lengths of this region, given the side lengths of the whole image."""
        # If the side lengths are symbolic, convert them to tensors, because torch cannot export the
        # square root of a symbolic number.
        if not are_constant(*image):
            image = vector(*image).unbind()  # type: ignore[assignment]
        return tuple(
            sum((row[axis] * image[i]) ** 2 for i, row in enumerate(self.rows)) ** 0.5
            for axis in range(len(image))
        )

    def mapping(self, like: Tensor) -> Mapping:
        return MatrixMapping(constant(_theta, *map(tuple, self.rows), like=like))

    def move(self, shift: Tensor) -> Mapping:
        """Return the translation that moves the sampled region of the input image by `shift`.

        `shift` has shape (N, ndim), and is in the normalized coordinates of the whole input. The
        returned mapping is in the normalized coordinates of the region.
        """
        inverse = constant(_theta, *map(tuple, self.inverse_columns), like=shift)[0]
        with full_precision(shift):
            return translation_mapping(precise_matmul(shift, inverse), len(self.rows))


def _theta(*rows: tuple[float, ...]) -> Tensor:
    return torch.tensor([rows], dtype=torch.float64)


def _start_thetas(start: Start | None, ndim: int, glimpses: int) -> list[list[list[float]]]:
    """Check `start`, and return one affine matrix per glimpse (warped view) as nested lists.

    If `start` is None, return an empty list.
    """
    if start is None:
        return []
    # Create these tensors on the CPU. They need actual data, even if the model is being built on
    # the meta device.
    with torch.device("cpu"):
        if isinstance(start, (int, float)):
            thetas = check_number("start", start, positive=True) * identity_theta(ndim)
        else:
            try:
                thetas = torch.as_tensor(start, dtype=torch.float64)
            except (TypeError, ValueError):
                thetas = torch.empty(0)
    theta_shape = (ndim, ndim + 1)
    if (
        thetas.shape not in (theta_shape, (1, *theta_shape), (glimpses, *theta_shape))
        or not thetas.isfinite().all()
    ):
        raise ValueError(
            f"start must be a number, a finite affine matrix of shape {theta_shape}, or one such "
            f"matrix for each of the {glimpses} glimpses, got {start!r}"
        )
    if (torch.linalg.det(thetas[..., :ndim]) == 0).any():
        raise ValueError(f"start must not be singular, got {start!r}")
    return thetas.expand(glimpses, *theta_shape).tolist()


class TransformerChain(nn.Module):
    """A sequence of spatial transformers whose mappings are composed.

    Each localizer sees the input as the earlier layers have warped it. However, each output is
    sampled directly from the original input. The image is therefore interpolated only once, and a
    later layer can recover content that an earlier layer moved out of view. The last layer
    determines the chain's output size and sampling options.

    Args:
        *layers: One or more spatial transformers. Only the last one may use the `glimpses` option
            (several warped views per input), and only if `repeats` is 1.
        repeats: How many times to apply the whole sequence. A value above 1 gives an inverse
            compositional spatial transformer network.

    Raises:
        TypeError: If there is no layer, or a layer is not a `SpatialTransformer`.
        ValueError: If a layer that sets `glimpses` would run before the end of the chain.

    Examples:
        >>> import torch
        >>> from stn.nn import ConvLocalizer, SpatialTransformer, TransformerChain
        >>> chain = TransformerChain(
        ...     SpatialTransformer(ConvLocalizer(3), "affine"),
        ...     SpatialTransformer(ConvLocalizer(3), "tps", size=32),
        ... )
        >>> chain(torch.rand(2, 3, 48, 64)).shape
        torch.Size([2, 3, 32, 32])
    """

    def __init__(self, *layers: SpatialTransformer, repeats: int = 1) -> None:
        super().__init__()
        if not layers or not all(isinstance(layer, SpatialTransformer) for layer in layers):
            kinds = [type(layer).__name__ for layer in layers]
            raise TypeError(f"layers must be one or more SpatialTransformers, got {kinds}")
        self.repeats = check_count("repeats", repeats)
        if any(layer.glimpses is not None for layer in (layers * repeats)[:-1]):
            raise ValueError(
                "only the last layer of a chain may set glimpses, and only with repeats=1; got "
                f"glimpses={[layer.glimpses for layer in layers]} with repeats={repeats}"
            )
        self.layers = nn.ModuleList(layers)

    def forward(
        self, input: Tensor, context: Tensor | None = None, return_mapping: bool = False
    ) -> Any:
        """Run each layer in turn, and warp `input` with the composition of their mappings.

        Args:
            input: The tensor to warp, of shape (N, C, *spatial).
            context: Extra channels (N, C2, *spatial) that are not warped, such as the fixed image
                in registration. Each localizer receives them after the channels of the warped
                input.
            return_mapping: Whether to return the composed mapping as well as the output.

        Returns:
            The output of the last layer, or the pair (output, mapping) with `return_mapping`.
        """
        output, mapping = input, None
        for _ in range(self.repeats):
            for layer in self.layers:
                guide = _with_context(output, context)
                output, mapping = layer(input, guide, after=mapping, return_mapping=True)
        return (output, mapping) if return_mapping else output

    def locate(self, input: Tensor, context: Tensor | None = None) -> Any:
        """Predict the composed mapping that `forward` would use, without the last layer's warp.

        The earlier layers still warp the input, because the next localizer looks at their result.

        Args:
            input: A tensor of shape (N, C, *spatial).
            context: Extra channels for the localizers, as in `forward`.

        Returns:
            A `Mapping`. If the last layer's `glimpses` option is set, that layer takes several
            warped views, and the result is a tuple with one `Mapping` per view.
        """
        layers: list[Any] = list(self.layers) * self.repeats
        output, mapping = input, None
        for layer in layers[:-1]:
            mapping = layer.locate(input, _with_context(output, context), mapping)
            output = layer.sample(input, mapping)
        return layers[-1].locate(input, _with_context(output, context), mapping)


def _with_context(images: Tensor, context: Tensor | None) -> Tensor:
    return images if context is None else torch.cat([images, context], dim=1)
