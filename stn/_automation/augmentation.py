"""Choosing the augmentation with short training runs (trials), scored on held-out images.

An augmentation helps if the labels are still correct for the augmented images. If they are not, the
augmentation does great harm. For example, a flip invalidates a label that means left or right. The
images alone don't show which case applies, but a training run does.

The candidates are no augmentation, a mild one, and two strong ones: "flips and crops" and "any
rotation". A short trial favors weak augmentation, because a network learns faster with less
augmentation. To correct for this, the trial of the better strong candidate gets extra steps. That
candidate is chosen unless it is clearly less accurate than a weaker candidate.
"""

import logging
from collections import Counter
from typing import Any

from stn._automation.trials import Score, TooFewSamples, Trial, Trials, steps_of_run
from stn._base.statistics import wilson_interval
from stn.training._config.schema import Train
from stn.training._loop.task_data import TaskData

log = logging.getLogger(__name__)


def _affine(**options: Any) -> dict[str, Any]:
    return {"name": "affine", **options, "padding_mode": "reflection"}


def _color(amount: float, **options: Any) -> dict[str, Any]:
    amounts = dict.fromkeys(("brightness", "contrast", "saturation"), amount)
    return {"name": "color", **amounts, **options}


NONE, MILD, CROPS, ROTATION = "none", "mild", "flips and crops", "any rotation"
CANDIDATES: dict[str, Any] = {
    NONE: None,
    MILD: [_affine(degrees=10, scale=[0.9, 1.1], shift=0.08), _color(0.2)],
    CROPS: [
        _affine(degrees=10, scale=[1, 1.8], shift=0.12, stretch=0.15),
        {"name": "flip"},
        _color(0.3),
    ],
    ROTATION: [
        _affine(degrees=180, scale=[1, 1], shift=0.08),
        {"name": "flip"},
        _color(0.3, tint=0.12),
    ],
}

# If the full training run has fewer steps than this, no trials are run. They would be too short to
# tell the augmentations apart, and augmentation would gain little.
_MIN_RUN_STEPS = 200
# A trial is a short training run with one augmentation. Some trials are continued in a second
# round. These are the steps of each round, as fractions of the steps of the full training run.
_FIRST_ROUND, _SECOND_ROUND = 0.06, 0.18
# On a large data set, the trials train on a subset. This is the minimum size of that subset.
_MIN_TRIAL_SAMPLES = 1000
_FITTED_ACCURACY = 0.9  # Once a trial reaches this training accuracy, more steps change little.


def choose_augmentation(settings: Train, data: TaskData) -> str:
    """Run short trials, and return the name of the best augmentation in `CANDIDATES`."""
    steps = steps_of_run(settings, data)
    if steps < _MIN_RUN_STEPS:
        return NONE
    # On a large data set, the trials use only a subset of the samples. A trial has up to two rounds
    # of training. The subset's size is chosen so that the two rounds together have as many epochs
    # as the full training run.
    count = max(
        _MIN_TRIAL_SAMPLES, round((_FIRST_ROUND + _SECOND_ROUND) * len(data.splits["train"]))
    )
    try:
        trials = Trials(settings, data, max_samples=count)
    except TooFewSamples:
        return NONE
    log.info("Trying augmentations on %d held-out training images", len(trials.held_out))
    tried = _run_trials(trials, round(_FIRST_ROUND * steps), round(_SECOND_ROUND * steps))
    scores = {name: trial.score for name, trial in tried.items()}
    chosen = strongest_harmless(scores)
    # If the chosen trial has learned nothing, it does not show that its augmentation is safe. In
    # that case, use no augmentation.
    has_fitted = not trials.is_partial and tried[chosen].training_accuracy() >= _FITTED_ACCURACY
    if not (has_fitted or _beats_guessing(scores[chosen], data)):
        chosen = NONE
    results = ", ".join(f"{name} {score.accuracy:.0%}" for name, score in scores.items())
    log.info("      %s; the choice is: %s", results, chosen)
    return chosen


def _run_trials(trials: Trials, first_steps: int, more_steps: int) -> dict[str, Trial]:
    """Train a model with each candidate augmentation, and return the trials to choose from.

    The result is ordered from the weakest augmentation to the strongest. Of the two strong
    augmentations, `CROPS` and `ROTATION`, the result includes only the better one.
    """
    baseline = trials.start(CANDIDATES[NONE]).train(first_steps)
    # Skip the other trials if the accuracy is already perfect, because they cannot improve on it.
    if baseline.score.accuracy == 1:
        return {NONE: baseline}
    mild, crops, rotation = (
        trials.start(CANDIDATES[name]).train(first_steps) for name in (MILD, CROPS, ROTATION)
    )
    # Prefer `CROPS` unless `ROTATION` is clearly better. On data whose labels stay valid under both
    # augmentations, `CROPS` gives the higher accuracy in a full-length training run.
    rotates = crops.score.is_behind(rotation.score, standard_errors=2)
    name, strong = (ROTATION, rotation) if rotates else (CROPS, crops)
    # `strong` is trained for another `more_steps` steps below. Train `baseline` equally long, so
    # that `strong` cannot win by extra steps alone. Skip this if `baseline` already fits its
    # training data.
    if baseline.training_accuracy() < _FITTED_ACCURACY:
        baseline.train(more_steps)
    return {NONE: baseline, MILD: mild, name: strong.train(more_steps)}


def strongest_harmless(scores: dict[str, Score]) -> str:
    """Return the strongest augmentation whose accuracy is within one standard error of the best.

    `scores` must be ordered from the weakest augmentation to the strongest.
    """
    best = max(scores.values(), key=lambda score: score.accuracy)
    return [name for name, score in scores.items() if not score.is_behind(best)][-1]


def _beats_guessing(score: Score, data: TaskData) -> bool:
    """Return whether the accuracy is clearly above that of always predicting the largest class."""
    largest_class = max(Counter(data.targets[score.samples].tolist()).values())
    return wilson_interval(score.accuracy, len(score.samples))[0] > largest_class / len(
        score.samples
    )
