"""Choosing the augmentation by short trials on held-out training images.

An augmentation helps if it leaves the labels true, and does great harm if it doesn't: a flip ruins
a label that says left or right. No look at the images can tell which, but training can.

A short trial favors weak augmentation, under which a network learns sooner. So the better of the
two strong candidates is trained further, and is then chosen unless it is clearly behind.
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

_FEWEST_RUN_STEPS = 200  # a shorter run can't tell the candidates apart, and gains little from them
_FIRST_ROUND, _SECOND_ROUND = 0.06, 0.18  # their lengths, as fractions of the real run's
_SMALL_SET = 1000  # training samples that a trial uses in full
_FITTED = 0.9  # with this accuracy on its own training samples, more steps change little


def choose_augmentation(settings: Train, data: TaskData) -> str:
    """Return the name of the candidate that suits this data and this model."""
    steps = steps_of_run(settings, data)
    if steps < _FEWEST_RUN_STEPS:
        return NONE
    # On a large set, both rounds together have as many epochs as the real run, on fewer samples.
    count = max(_SMALL_SET, round((_FIRST_ROUND + _SECOND_ROUND) * len(data.splits["train"])))
    try:
        trials = Trials(settings, data, most_samples=count)
    except TooFewSamples:
        return NONE
    log.info("Trying augmentations on %d held-out training images", len(trials.held_out))
    tried = _run_trials(trials, round(_FIRST_ROUND * steps), round(_SECOND_ROUND * steps))
    scores = {name: trial.score for name, trial in tried.items()}
    chosen = strongest_without_loss(scores)
    # If a trial has learned nothing, only the real run could show what its augmentation destroys.
    has_fitted = not trials.is_partial and tried[chosen].training_accuracy() >= _FITTED
    if not (has_fitted or _beats_guessing(scores[chosen], data)):
        chosen = NONE
    results = ", ".join(f"{name} {score.accuracy:.0%}" for name, score in scores.items())
    log.info("      %s; the choice is: %s", results, chosen)
    return chosen


def _run_trials(trials: Trials, first_steps: int, more_steps: int) -> dict[str, Trial]:
    """Return the finalists, from the weakest augmentation to the strongest."""
    plain = trials.start(CANDIDATES[NONE]).train(first_steps)
    if plain.score.accuracy == 1:  # no gain could be measured
        return {NONE: plain}
    mild, crops, rotation = (
        trials.start(CANDIDATES[name]).train(first_steps) for name in (MILD, CROPS, ROTATION)
    )
    # Where both are harmless, a whole run gains more from crops.
    rotates = crops.score.is_behind(rotation.score, standard_errors=2)
    name, strong = (ROTATION, rotation) if rotates else (CROPS, crops)
    if plain.training_accuracy() < _FITTED:  # or the longer trial would win by its length alone
        plain.train(more_steps)
    return {NONE: plain, MILD: mild, name: strong.train(more_steps)}


def strongest_without_loss(scores: dict[str, Score]) -> str:
    """The last candidate that is within one standard error of the most accurate one."""
    best = max(scores.values(), key=lambda score: score.accuracy)
    return [name for name, score in scores.items() if not score.is_behind(best)][-1]


def _beats_guessing(score: Score, data: TaskData) -> bool:
    """Whether it is clearly more accurate than always answering with the most common class."""
    commonest = max(Counter(data.targets[score.samples].tolist()).values())
    return wilson_interval(score.accuracy, len(score.samples))[0] > commonest / len(score.samples)
