"""Support for imbalanced classes: loss weights, and metrics that weight all classes equally."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stn._base.checks import check_number
from stn._base.errors import InputError, unknown
from stn.tasks._labels import class_indices_of

ClassWeights = str | Sequence[float] | Mapping[str, float] | None

_KEY = "task.class_weights"
_POWERS = {"equal": 1.0, "sqrt": 0.5}


def resolve_class_weights(
    given: ClassWeights, names: Sequence[str], counts: Sequence[int]
) -> tuple[float, ...]:
    """Return the loss weight of each class, from the `task.class_weights` setting `given`.

    `counts` has the number of training samples in each class, or is empty if that is unknown.
    """
    if isinstance(given, str):
        if given not in _POWERS:
            raise unknown(_KEY, given, _POWERS)
        if not counts:
            raise InputError(
                f"{_KEY}={given} needs the number of samples in each class, which is unknown for "
                "this data; give a numeric weight for each class instead"
            )
        return tuple((max(counts) / max(count, 1)) ** _POWERS[given] for count in counts)
    weights = given
    if isinstance(given, Mapping):
        weights = [1.0] * len(names)
        for name, index in zip(given, class_indices_of(list(map(str, given)), names), strict=True):
            if index is None:
                raise unknown(f"class in {_KEY}", name, names)
            weights[index] = given[name]
    if not isinstance(weights, Sequence) or len(weights) != len(names):
        raise InputError(f"{_KEY} needs a number for each of the {len(names)} classes, got {given}")
    try:
        # Require positive weights. If all samples in a batch had a weight of zero, their weighted
        # mean loss would be undefined.
        return tuple(check_number(f"each of {_KEY}", weight, positive=True) for weight in weights)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error


def count_per_class(targets: Tensor, predicted: Tensor, classes: int) -> Tensor:
    """For each class, count the targets, the predictions and the correct predictions.

    The result has shape (N, 3, classes), because a task must report each score with one row per
    sample. All N rows are equal, and hold the counts of the whole batch divided by N. Summing the
    rows therefore gives the counts of the batch.
    """
    true, got = targets.flatten().cpu(), predicted.flatten().cpu()
    known = true >= 0  # Skip the label -100, which cross-entropy ignores too.
    labels = true[known], got[known], true[true == got]
    counts = torch.stack([each.bincount(minlength=classes) for each in labels])
    return (counts.cpu().double() / len(targets)).expand(len(targets), -1, -1)


def balanced_metrics(tallies: Tensor) -> dict[str, Tensor]:
    """Compute the balanced accuracy and the macro F1 score as scikit-learn does.

    `tallies` has shape (3, classes), and holds three counts for each class: targets, predictions
    and correct predictions. Recall is averaged over the classes that occur as targets. F1 is
    averaged over the classes that occur as targets or predictions. If some classes never occur as
    targets, the metric "classes_left_out" is the number of those classes.
    """
    true, predicted, correct = tallies
    absent = (true == 0).sum()
    return {
        "balanced_accuracy": (correct / true)[true > 0].mean(),
        "macro_f1": (2 * correct / (true + predicted))[true + predicted > 0].mean(),
        **({"classes_left_out": absent} if absent else {}),
    }
