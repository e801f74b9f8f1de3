"""A model that learns prototypes, and warps each of them onto the image.

It follows Monnier et al. 2020, "Deep transformation-invariant clustering" (arXiv 2006.11132).
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stn.functional as SF
from stn._base.checks import SizeLike, check_count, check_counts, check_number
from stn.functional._ops.index import ValidIndex
from stn.geometry import ThinPlateSpline
from stn.geometry._numerics import at_least_float32, constant, full_precision, unflatten
from stn.geometry.coordinates import pixel_centers
from stn.models import _parts
from stn.models._own_parts import Options, Part, own_localizer
from stn.models._parts import Size
from stn.nn import MLPLocalizer, SpatialTransformer
from stn.nn._head import _projection

# Adam moves every weight by about the learning rate. The prototypes and the head's outputs are
# multiplied by these factors. So with one learning rate, the prototypes learn faster and the warps
# slower.
_PROTOTYPE_SCALE, _HEAD_SCALE = 6.0, 0.3
# The head predicts an affine matrix, then the tone curve's offset and log gain, and then the
# spline's shifts.
_AFFINE, _TONE = 6, 2
# The weight of one batch in the running means of each prototype's statistics.
_MOMENTUM = 0.02
# The phases of training, as fractions of its length. Warps are affine until `_DEFORM_FROM`, because
# a spline can deform a blurry prototype into an image of any class. Spare prototypes are removed
# between `_PRUNE_FROM` and `_PRUNE_UNTIL`, and small clusters are replaced until `_SPLIT_UNTIL`.
_DEFORM_FROM = 0.25
_PRUNE_FROM, _PRUNE_UNTIL = 0.2, 0.6
_SPLIT_UNTIL = 0.8
# Every `_SPLIT_INTERVAL` steps, the smallest cluster is replaced if its size is less than
# `_MIN_SIZE` times the average.
_SPLIT_INTERVAL, _MIN_SIZE = 50, 0.15


@_parts.traits(normalize=False, angle=False, views=False)
class Prototypes(_parts.Model):
    """A clustering model that returns each image's distance (N, count) to each prototype.

    For each prototype, a network predicts a thin-plate spline and a tone curve that make the
    prototype resemble the image. The distance is 1 minus the correlation of the two, so brightness
    and contrast don't affect it. Only the distance to the nearest prototype has a gradient.

    K-means gets stuck if two prototypes share one class while another prototype covers two classes.
    So training starts with `spares` extra prototypes, and `reorganize` removes the least useful
    ones. In training mode, the output also has a column for each spare, which is infinite once the
    spare has been removed. `count` defaults to `num_classes`, and `spares` to `count`.
    """

    task = "clustering"

    progress: Tensor  # The largest fraction of a training run that the model has completed.
    alive: Tensor  # The number of prototypes in use. They come first in every tensor.
    anchored: Tensor  # Whether the prototypes started as labeled examples.
    # The next three are running means, with one row per prototype.
    usage: Tensor  # The fraction of the images that are nearest to the prototype.
    utility: Tensor  # How much the mean log distance would rise without the prototype.
    mean_warp: Tensor  # The head's mean output for the images that are nearest to the prototype.

    def __init__(
        self,
        in_channels: int,
        size: Size,
        num_classes: int,
        *,
        count: int | None = None,
        spares: int | None = None,
        focus: float | None = 0.4,
        local_contrast: float | None = 0.07,
        control: int = 4,
        localizer: Part | None = None,
        localizer_options: Options = None,
        localizer_widths: Sequence[int] = (256, 128),
        localizer_size: SizeLike | None = None,
        bounds: float | None = None,
        penalties: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(in_channels, size)
        _parts.require_images("prototypes", size)
        self.count = check_count("count", num_classes if count is None else count)
        self.focus = None if focus is None else check_number("focus", focus, positive=True)
        self.local_contrast = local_contrast
        if local_contrast is not None:
            check_number("local_contrast", local_contrast, positive=True)
        self.control = check_count("control", control, minimum=2)
        total = self.count + check_count("spares", self.count if spares is None else spares, 0)
        outputs = _AFFINE + _TONE + 2 * control**2

        self.templates = nn.Parameter(torch.randn(total, in_channels, *size) / _PROTOTYPE_SCALE)
        if own := own_localizer(localizer, localizer_options, in_channels, size):
            network = own()
        else:
            widths = check_counts("localizer_widths", localizer_widths)
            small = _parts.localizer_size(size, localizer_size, max_side=16)
            network = MLPLocalizer(in_channels, widths, size=small)
        self.localizer = _Localizer(network, total * outputs)
        # The localizer runs once for all prototypes, outside the layer. So the layer gets the
        # control points as its `guide`, and its own localizer only passes them on.
        self.transformer = SpatialTransformer(
            nn.Identity(),
            ThinPlateSpline(control=control),
            head=False,
            bounds=bounds,
            penalties=penalties,
            padding_mode="border",
        )
        if self.transformer.penalties.equivariance:
            raise ValueError(
                "prototypes does not support the equivariance penalty; set "
                "penalties.equivariance to 0"
            )
        self.register_buffer("progress", torch.tensor(0.0))
        self.register_buffer("alive", torch.tensor(total))
        self.register_buffer("anchored", torch.tensor(False))
        self.register_buffer("usage", torch.full((total,), 1 / total))
        self.register_buffer("utility", torch.zeros(total))
        self.register_buffer("mean_warp", torch.zeros(total, outputs))

    @property
    def prototypes(self) -> Tensor:
        """The prototypes as images (count, C, H, W), each stretched to the range [0, 1]."""
        images = (_PROTOTYPE_SCALE * self.templates[: self.count].detach()).sigmoid()
        # The distance ignores each channel's offset, so choose offsets that make the median gray.
        images = images - images.flatten(2).median(2).values[..., None, None]
        images = images - images.amin((1, 2, 3), keepdim=True)
        return images / images.amax((1, 2, 3), keepdim=True).clamp(min=1e-6)

    def compute_outputs(self, images: Tensor) -> Tensor:
        with full_precision(images):
            images = self._normalize(at_least_float32(images))
        warps = self.localizer(images.to(self.templates.dtype))
        with full_precision(images):
            count = len(self.templates) if self.training else self.count
            warps = unflatten(warps, 1, (len(self.templates), -1))
            # Subtracting each cluster's mean warp keeps its prototype upright and centered: the
            # prototype can only match its members by taking their average pose.
            warps = (_HEAD_SCALE * warps - self.mean_warp)[:, :count]
            templates = _PROTOTYPE_SCALE * at_least_float32(self.templates)
            templates = torch.where(self._is_frozen, templates.detach(), templates)
            with torch.no_grad():
                distances = self._all_distances(images, templates, warps)
            # Warp the nearest prototype again, with gradients. That costs much less than a backward
            # pass through all of them.
            nearest = distances.argmin(1, keepdim=True)
            warp = warps.gather(1, nearest[..., None].expand(-1, 1, warps.shape[2]))
            warped = self.transformer(templates.index_select(0, nearest[:, 0]), self._points(warp))
            distance = self._distances(images, warped, warp, reuse=False)
            if self.training:
                # The subtraction above cancels any change of the mean warp, so the mean could grow
                # without limit. This term's value is 0, but its gradient moves the mean toward 0.
                drift = (warp - warp.detach()) * self.mean_warp[nearest]
                distance = distance + drift.sum(2)
                self._track(distances, nearest, warp[:, 0].detach())
            return distances.scatter(1, nearest, distance)

    @torch.no_grad()
    def start_from(self, images: Tensor) -> None:
        """Start each prototype as the mean of a few of `images`, which must be in random order."""
        total = len(self.templates)
        chosen = torch.arange(20 * total) % len(images)
        groups = self._normalize(images[chosen]).unflatten(0, (total, -1))
        self.templates.copy_(groups.mean(1) / _PROTOTYPE_SCALE)

    @torch.no_grad()
    def anchor_to(self, examples: Tensor) -> None:
        """Start the prototypes as `examples` (count, C, H, W), and never remove or replace them."""
        self.templates[: self.count] = self._normalize(examples) / _PROTOTYPE_SCALE
        for buffer in (self.progress, self.mean_warp, *self.localizer.head.parameters()):
            buffer.zero_()
        self.alive.fill_(self.count)
        self.anchored.fill_(True)

    @torch.no_grad()
    def reorganize(self, step: int, steps: int, optimizer: torch.optim.Optimizer) -> None:
        """Remove spare prototypes on schedule, and replace a prototype with too few members.

        Call this after each optimizer step. `step` is the number of finished steps, and `steps` is
        the run's total. The result depends only on the arguments and the state dict, so a resumed
        run repeats it exactly.
        """
        self.progress.clamp_(min=step / steps)
        wanted = self._planned_count(step / steps)
        may_prune = wanted != self._planned_count((step - 1) / steps) or step == steps
        may_split = step % _SPLIT_INTERVAL == 0 and step / steps < _SPLIT_UNTIL
        # Read the buffers only at these few steps, because reading them waits for the GPU.
        if not (may_prune or may_split) or self.anchored:
            return
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Each process has seen different images, but all must make the same decisions.
            for statistic in (self.usage, self.utility, self.mean_warp):
                torch.distributed.broadcast(statistic, 0)
        if (alive := int(self.alive)) > wanted:
            for last in reversed(range(wanted, alive)):
                self._copy(last, int(self.utility[: last + 1].argmin()), optimizer)
            self.alive.fill_(wanted)
        elif may_split and self.usage[:alive].min() < _MIN_SIZE / alive:
            largest, smallest = int(self.usage[:alive].argmax()), int(self.usage[:alive].argmin())
            # The two copies become different without added noise, because each image trains only
            # one of them.
            self.usage[largest] /= 2
            self.utility[largest] /= 2
            self._copy(largest, smallest, optimizer)

    @property
    def _is_frozen(self) -> Tensor:
        """Whether the prototypes must stay equal to the examples, while the warps are learned."""
        return self.anchored & (self.progress < _DEFORM_FROM)

    def _planned_count(self, progress: float) -> int:
        """Return how many prototypes should be left after this fraction of the run."""
        pruned = min(max((progress - _PRUNE_FROM) / (_PRUNE_UNTIL - _PRUNE_FROM), 0), 1)
        return len(self.templates) - math.ceil(pruned * (len(self.templates) - self.count))

    def _copy(self, source: int, target: int, optimizer: torch.optim.Optimizer) -> None:
        """Overwrite one prototype with another, including its warps and its optimizer state."""
        tensors = [self.usage, self.utility, self.mean_warp]
        for weight in (self.templates, *self.localizer.head.parameters()):
            state = optimizer.state.get(weight, {}).values()
            tensors += [weight, *(t for t in state if getattr(t, "shape", None) == weight.shape)]
        for tensor in tensors:
            rows = tensor.unflatten(0, (len(self.templates), -1))
            rows[target] = rows[source]

    def _normalize(self, images: Tensor) -> Tensor:
        """Normalize local contrast, and give each image a weighted mean of 0 and variance of 1."""
        weights = constant(_pixel_weights, self.image_size, self.focus, like=images)
        if self.local_contrast is not None:
            sigma = self.local_contrast * math.sqrt(math.prod(self.image_size))
            images = images - SF.gaussian_blur(images, sigma)
            energy = images.square().mean(1, keepdim=True)
            # The floor keeps noise in flat regions from being amplified to full contrast.
            floor = 0.1 * (energy.flatten(1) @ weights + 1e-8).sqrt().view(-1, 1, 1, 1)
            images = images / ((SF.gaussian_blur(energy, 1.5 * sigma) + 1e-8).sqrt() + floor)
        images = images - (images.flatten(2) @ weights)[..., None, None]
        variance = (images.square().flatten(2) @ weights).mean(1)
        return images * (variance + 1e-6).rsqrt().view(-1, 1, 1, 1)

    def _points(self, warps: Tensor) -> Tensor:
        """Convert the head's outputs (N, K, outputs) to control points (N * K, points, 2)."""
        warps = warps.flatten(0, 1)
        # A spline reproduces an affine map exactly, so one spline can do both parts of the warp.
        basis = constant(_affine_basis, self.control, like=warps)
        shifts = warps[:, :_AFFINE] @ basis
        shifts = shifts + (self.progress >= _DEFORM_FROM) * warps[:, _AFFINE + _TONE :]
        return unflatten(shifts, 1, (-1, 2)) + constant(_control_points, self.control, like=warps)

    def _all_distances(self, images: Tensor, templates: Tensor, warps: Tensor) -> Tensor:
        """Return the distances (N, K) to the first K prototypes, given their warps (N, K, ...)."""
        numbers = torch.arange(warps.shape[1], device=warps.device)
        index = ValidIndex(numbers.repeat(warps.shape[0]))
        mapping = self.transformer.locate(templates, self._points(warps))
        warped = mapping.sample(templates, index=index, padding_mode="border")  # type: ignore[arg-type]
        distances = self._distances(images, warped, warps, reuse=True)
        return distances.masked_fill(numbers >= self.alive, math.inf)

    def _distances(self, images: Tensor, warped: Tensor, warps: Tensor, reuse: bool) -> Tensor:
        """Compare normalized images with warped prototypes (N * K, C, H, W), and return (N, K).

        With `reuse`, `warped` is overwritten, because allocating that much memory again would take
        longer than the arithmetic.
        """
        weights = constant(_pixel_weights, self.image_size, self.focus, like=images)
        # The tone curve is a sigmoid. Its offset acts like a threshold, which makes strokes thicker
        # or thinner.
        offset, log_gain = warps[..., _AFFINE : _AFFINE + _TONE, None, None].unbind(2)
        warped = unflatten(warped.flatten(2), 0, warps.shape[:2])
        toned = warped if reuse else warped.clone()
        toned = toned.mul_(log_gain.exp()).add_(4 * offset).sigmoid_()
        weighted = (images.flatten(2) * weights).flatten(1)[:, None]
        covariance = (weighted @ toned.flatten(2).transpose(1, 2))[:, 0] / self.in_channels
        mean = toned @ weights
        squares = toned.mul_(toned) if reuse else toned.square()
        variance = (squares @ weights - mean.square()).mean(2)
        return 1 - covariance * (variance.clamp(min=0) + 1e-6).rsqrt()

    @torch.no_grad()
    def _track(self, distances: Tensor, nearest: Tensor, warp: Tensor) -> None:
        """Update the running means with one batch."""
        members = torch.zeros_like(distances).scatter_(1, nearest, 1.0)
        # Use logarithms, so that sharp images, whose distances are small, count more. A prototype
        # that captures a fine detail then has more utility than one that fits blurry images
        # slightly better.
        logs = (distances.clamp(0, 2) + 1e-3).log()
        gain = logs.masked_fill(members > 0, math.log(2)).amin(1) - logs.amin(1)
        self.usage += _MOMENTUM * (members.mean(0) - self.usage)
        self.utility += _MOMENTUM * (gain @ members / len(members) - self.utility)
        sizes = torch.maximum(members.sum(0), len(members) / self.alive)
        self.mean_warp += _MOMENTUM * ~self._is_frozen * (members.T @ warp) / sizes[:, None]


class _Localizer(nn.Module):
    """A network that returns features, followed by one linear head for all prototypes."""

    def __init__(self, network: nn.Module, outputs: int) -> None:
        super().__init__()
        self.network = network
        self.head = _projection(getattr(network, "out_features", None), outputs)

    def forward(self, images: Tensor) -> Tensor:
        features = self.network(images)
        features = features.flatten(2).mean(2) if features.dim() > 2 else features
        with full_precision(features):
            return at_least_float32(self.head(features.to(self.head.bias.dtype)))


def _pixel_weights(size: Size, focus: float | None) -> Tensor:
    """Return each pixel's weight (H * W,) in the distance. The weights add up to 1."""
    squared_radii = pixel_centers(size, False).square().sum(2).flatten()
    return (-squared_radii / (2 * (focus or math.inf) ** 2)).softmax(0)


def _control_points(control: int) -> Tensor:
    return pixel_centers((control, control), True).flatten(0, 1)


def _affine_basis(control: int) -> Tensor:
    """Return the control points' shifts (6, 2 * points) for each entry of an affine matrix."""
    points = F.pad(_control_points(control), (0, 1), value=1.0)
    return torch.kron(points.T.contiguous(), torch.eye(2, dtype=points.dtype))
