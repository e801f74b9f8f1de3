"""How the pictures of a class vary among themselves, which shows what augmentation is harmless.

A change is harmless if a class holds such pictures already. Then it moves the features of each of
the class's pictures another way. If it moves them all alike, or moves two classes towards each
other, the class has a way round, or a size, and that may be what its label says.
"""

import math
import statistics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import stn.functional as SF
from stn.geometry.turns import disc, turn

SAMPLES_WANTED, MOST_CLASSES, LONGEST_SIDE = 800, 200, 64
_FEWEST_IN_A_CLASS = 8  # fewer can't show anything
_SIDE, _FILTERS, _PATCH = 32, 64, 5
_CLEAR = 4.0  # in standard errors
# The mean cosine between two pictures' moves. It was at most 0.22 where a change is harmless, on
# flowers, coins, insects and steel, and over 0.5 where it isn't, on letters, hands and X-rays.
_ALIKE = 0.3
# Turns that a class has only now and then are harmless too, but a short run learns less with them.
_ANY_WAY_ROUND = 0.12
# The detail in the corners over that in the middle. It was 0.45 for hands before a wall, and 0.8 or
# more for photographs of nature and of surfaces.
_FULL_CORNERS = 0.65
_MOST_CHANGE, _MOST_TINT = 0.3, 0.12


class Colours(NamedTuple):
    """The deviations of their logarithms within the classes."""

    brightness: float
    saturation: float
    tint: float


class Variation(NamedTuple):
    mirrors: bool
    turns: bool
    zooms: bool
    colours: Colours
    has_plain_ground: bool = True

    @property
    def is_scene(self) -> bool:
        """Whether the subject fills the frame, at no fixed size."""
        return self.zooms and not self.has_plain_ground

    def augmentation(self) -> list[dict[str, Any]]:
        """As `data.augment` takes it."""
        warp: dict[str, Any] = {
            "degrees": 180 if self.turns else 10,
            "scale": [0.9, 1.3] if self.zooms else [1, 1],
            "shift": 0.08,
        }
        if self.is_scene:
            # Any part of a scene is another scene, and a short run learns more from such crops
            # than from turns, which fill the corners with mirror images.
            warp = {"degrees": 10, "scale": [1, 1.8], "shift": 0.12, "stretch": 0.15}
        return [
            {"name": "affine", **warp, "padding_mode": "reflection"},
            *[{"name": "flip"}] * self.mirrors,
            {"name": "color", **self._colour_changes()},
        ]

    def _colour_changes(self) -> dict[str, float]:
        """Colours stay in the range that a class has already, since they may be the label."""
        # An object's colours vary with the light, and the next day's light may be any of those
        # seen. A scene's vary with what it holds, and nothing is gained by going that far.
        deviations = 1 if self.is_scene else 2
        brightness, saturation, tint = (
            round(min(_MOST_CHANGE, math.expm1(deviations * each)), 2) for each in self.colours
        )
        changes = {"brightness": brightness, "contrast": brightness, "saturation": saturation}
        return changes | ({"tint": min(tint, _MOST_TINT)} if tint and not self.is_scene else {})


def variation_of(images: Tensor, labels: Tensor, class_count: int) -> Variation:
    """From small pictures (N, C, H, W) in [0, 1], and their classes, of so many in all."""
    classes = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    grey = images.mean(1, keepdim=True)
    means = images.mean((2, 3))
    colours = Colours(
        _spread(_log(means.mean(1)), classes),
        _spread(_log((images - grey).abs().mean((1, 2, 3))), classes),
        _spread(_log(means) - _log(means).mean(1, keepdim=True), classes),
    )
    if min(map(len, classes)) < _FEWEST_IN_A_CLASS or len(classes) < class_count:
        return Variation(False, False, False, colours)
    describe = _Describer(grey)
    mirrors = max(_likeness(describe(grey), describe(SF.flip(grey, [3])), classes)) < _ALIKE
    # All are turned a little, so that blur doesn't show which were turned. An eighth of a turn
    # tells + from x, which a quarter would miss.
    turned = [
        describe(turn(grey, math.radians(d)) * disc(grey)) for d in (-22.5, 22.5, 67.5, 157.5)
    ]
    likeness = [each for other in turned[1:] for each in _likeness(turned[0], other, classes)]
    turns = max(likeness) < _ALIKE and statistics.fmean(likeness) < _ANY_WAY_ROUND
    zoomed = [describe(SF.warp(grey, side * torch.eye(2, 3)[None])) for side in (0.98, 0.85)]
    zooms = max(_likeness(zoomed[0], zoomed[1], classes)) < _ALIKE
    return Variation(mirrors, turns, zooms, colours, _has_plain_ground(grey))


def _has_plain_ground(grey: Tensor) -> bool:
    small = SF.adaptive_avg_pool2d(grey, (_SIDE, _SIDE))  # which evens out noise
    detail = small.diff(dim=2)[..., 1:].abs() + small.diff(dim=3)[:, :, 1:].abs()
    is_middle = disc(detail) > 0.5
    return bool(detail[..., ~is_middle].mean() <= _FULL_CORNERS * detail[..., is_middle].mean())


def _log(values: Tensor) -> Tensor:
    return (values + 0.02).log()  # or the noise of black pictures would count most


def _spread(values: Tensor, classes: list[Tensor]) -> float:
    apart = torch.cat([values[own] - values[own].mean(0) for own in classes])
    return float(apart.square().mean().sqrt())


class _Describer:
    """How much each part of a picture, and the whole, holds of some patches from the pictures."""

    def __init__(self, grey: Tensor) -> None:
        patches = F.unfold(self._shrunk(grey[:: max(1, len(grey) // 64)]), _PATCH, stride=3)
        patches = patches.transpose(1, 2).flatten(0, 1)
        patches = patches - patches.mean(1, keepdim=True)
        generator = torch.Generator().manual_seed(0)
        chosen = torch.multinomial(patches.norm(dim=1) + 1e-9, _FILTERS, True, generator=generator)
        self._filters = F.normalize(patches[chosen]).view(_FILTERS, 1, _PATCH, _PATCH)

    def _shrunk(self, grey: Tensor) -> Tensor:
        return SF.adaptive_avg_pool2d(grey, (_SIDE, _SIDE))

    def __call__(self, grey: Tensor) -> list[Tensor]:
        by_part, strongest = [], []
        for batch in self._shrunk(grey).split(64):
            matches = F.conv2d(batch, self._filters).relu_()
            by_part.append(SF.adaptive_avg_pool2d(matches, 4).flatten(1))
            strongest.append(matches.amax((2, 3)))  # of an object that may be anywhere
        return [F.normalize(torch.cat(features)) for features in (by_part, strongest)]


def _likeness(before: list[Tensor], after: list[Tensor], classes: list[Tensor]) -> list[float]:
    """For each kind of feature, how alike the moves are in the class where they are most so."""
    found = []
    for first, second in zip(before, after, strict=True):
        moves = F.normalize(first - second, eps=1e-3)  # a symmetric picture moves by rounding alone
        # Sums over pairs of different pictures, for each two classes.
        members = torch.stack([torch.zeros(len(moves)).index_fill_(0, own, 1) for own in classes])
        cosines = (moves @ moves.T).fill_diagonal_(0)
        total, squares = (members @ each @ members.T for each in (cosines, cosines.square()))
        counts = members.sum(1)
        mean = total / (counts[:, None] * counts - counts.diag())
        is_clear = total.abs() > _CLEAR * (2 * squares).sqrt() + 0.01
        own = mean.diagonal().clamp(min=0)
        are_opposed = mean < -0.5 * (own[:, None] * own).sqrt().clamp(min=0.2)
        alike = float((own * is_clear.diag()).max())
        found.append(1.0 if (is_clear & are_opposed).any() else alike)
    return found
