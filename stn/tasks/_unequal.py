"""Classes of unequal size: weights for the loss, and metrics in which each class counts alike."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stn._base.checks import check_number
from stn._base.errors import InputError, unknown
from stn.tasks._labels import places_of

ClassWeights = str | Sequence[float] | Mapping[str, float] | None

_KEY = "task.class_weights"
_POWERS = {"equal": 1.0, "sqrt": 0.5}


def weights_of(
    given: ClassWeights, names: Sequence[str], counts: Sequence[int]
) -> tuple[float, ...]:
    """`counts` are those of the training samples, if they are known."""
    if isinstance(given, str):
        if given not in _POWERS:
            raise unknown(_KEY, given, _POWERS)
        if not counts:
            raise InputError(f"{_KEY}={given} needs the classes' sizes, unknown here; give numbers")
        return tuple((max(counts) / max(count, 1)) ** _POWERS[given] for count in counts)
    weights = given
    if isinstance(given, Mapping):
        weights = [1.0] * len(names)
        for name, place in zip(given, places_of(list(map(str, given)), names), strict=True):
            if place is None:
                raise unknown(f"class in {_KEY}", name, names)
            weights[place] = given[name]
    if not isinstance(weights, Sequence) or len(weights) != len(names):
        raise InputError(f"{_KEY} needs a number for each of the {len(names)} classes, got {given}")
    try:
        # A batch of weightless samples alone would have no mean.
        return tuple(check_number(f"each of {_KEY}", weight, positive=True) for weight in weights)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error


def tally(targets: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """(N, 3, classes): how often each class is true, predicted, and both.

    Every sample gets the batch's mean, which takes no memory and adds up to the same.
    """
    true, got = targets.flatten().cpu(), predicted.flatten().cpu()
    known = true >= 0  # cross-entropy passes over the label -100
    labels = true[known], got[known], true[true == got]
    counts = torch.stack([each.bincount(minlength=classes) for each in labels])
    return (counts.cpu().double() / len(targets)).expand(len(targets), -1, -1)


def over_classes(tallies: Tensor) -> dict[str, Tensor]:
    """As in scikit-learn: recall of the classes that occur, and F1 also of those predicted.

    If some classes don't occur, their number is a metric too, so that it is shown with the others.
    """
    true, got, right = tallies
    absent = (true == 0).sum()
    return {
        "balanced_accuracy": (right / true)[true > 0].mean(),
        "macro_f1": (2 * right / (true + got))[true + got > 0].mean(),
        **({"classes_left_out": absent} if absent else {}),
    }
