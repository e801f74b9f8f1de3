"""`stn choose`, which tries a fixed list of models on the user's images and trains the best one."""

import json
import logging
import math
import re
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stn._automation import backbones, trials
from stn._automation.augmentation import CANDIDATES, ROTATION, choose_augmentation
from stn._automation.findings import inspect_data
from stn._automation.train import train
from stn._automation.trials import Score
from stn._base.builtins import to_builtins
from stn._base.devices import is_out_of_memory
from stn._base.errors import InputError, first_line
from stn._base.files import write_text
from stn._base.logs import logging_at
from stn._checkpoints.format import LAST
from stn.training._config.compose import compose
from stn.training._config.resolve import AUTO, resolve
from stn.training._config.schema import PATH_KEYS, Choose, Config, Train
from stn.training._config.stored import inputs_of
from stn.training._loop.task_data import TaskData
from stn.training._loop.trainer import make_trainer, quiet_lightning
from stn.training._run import folder as folders
from stn.training._run.summary import format_percentage

log = logging.getLogger(__name__)

CHOICE_FILE = "choice.json"
_SMALL_SIDE = 112
_VIEWS = 8
_BACKBONE_WITHOUT_TIMM = "resnet18"
# The models that extend `cnn`, such as `st_cnn`, are tried only if `cnn` does well. They are
# skipped if (best accuracy so far - accuracy of `cnn`) is greater than this value.
_MAX_ACCURACY_GAP = 0.03


def choose(config: Mapping[str, Any]) -> dict[str, Any]:
    """Try several models, and train the best one as an ordinary run in `output_dir`.

    The trials use only the training split. Each result is saved when its trial ends, so repeating
    an interrupted call continues the search.

    Args:
        config: The config that `compose(overrides, command="choose")` returns.

    Returns:
        The content of the final run's `summary.json`.

    Raises:
        InputError: If the task is not the classification of image files, if every trial fails, or
            if `output_dir` holds trials for other data or settings.

    Examples:
        >>> from stn.training import choose, compose
        >>> config = compose(["data.root=photos", "output_dir=run"], command="choose")
        >>> summary = choose(config)  # doctest: +SKIP
    """
    with quiet_lightning(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        search = _ModelSearch(Choose.parse(to_builtins(config)))
        if (search.folder / LAST).exists():
            winner = compose([f"resume={search.folder}", *search.device_overrides])
        else:
            winner = search.run() | {"output_dir": str(search.folder)}
    with search.downloads.for_model(winner["model"]):
        summary = train(winner)
    final_folder = folders.final_path(search.folder)
    log.info("To repeat the run: stn train --config-dir %s --config-name config", final_folder)
    return summary


@dataclass
class _TrialResult:
    config: Config
    score: Score
    seconds: float


class _ModelSearch:
    def __init__(self, settings: Choose) -> None:
        self._settings, self._started = settings, time.monotonic()
        self._trials: dict[str, _TrialResult] = {}
        self._problems: dict[str, str] = {}
        self.downloads = backbones.Downloads()
        self.device_overrides = _device_overrides(settings.device)
        given = Path(settings.output_dir).expanduser() if settings.output_dir else None
        resumes = given is not None and (given / CHOICE_FILE).exists() and not settings.overwrite
        network = self._config({"name": "cnn"})
        make_trainer(resolve(network).trainer)  # Report a missing device before any work.
        if given is not None and not resumes:
            folders.check_run_folder(given, settings.overwrite, inputs_of(resolve(network)))
        self._cnn, self._data = _settings_and_data(network)
        # `_state` is saved as choice.json. "request" identifies the settings and the data that the
        # trials depend on, and "scores" holds the results so far. No training config or import path
        # is ever taken from this file.
        self._state: dict[str, Any] = {"request": self._request(), "scores": {}}
        if given is not None and resumes:
            self.folder, self._state = given, self._read(given / CHOICE_FILE)
        else:
            self.folder = folders.make_folder(settings.output_dir, settings.overwrite, "choose")

    def run(self) -> Config:
        """Run the trials, and return the config of the best model."""
        log.info("Trying models on %s images", f"{len(self._data.splits['train']):,}")
        best_backbone = self._try_backbones()
        augment = self._augmentation()
        has_any_rotation = augment == CANDIDATES[ROTATION]
        if best_backbone and has_any_rotation:
            self._try_backbone(best_backbone, _SMALL_SIDE, _VIEWS)
        self._try_from_scratch("cnn", {"name": "cnn"}, augment)
        if "cnn" in self._trials and self._accuracy_gap("cnn") <= _MAX_ACCURACY_GAP:
            self._try_from_scratch("st_cnn", {"name": "st_cnn"}, augment)
            key, value = ("views", _VIEWS) if has_any_rotation else ("localizer", "angle")
            self._try_from_scratch(f"cnn, {key}={value}", {"name": "cnn", key: value}, augment)
        if not self._trials:
            problems = "; ".join(f"{name}: {problem}" for name, problem in self._problems.items())
            raise InputError(f"no model could be tried, because every trial failed ({problems})")
        self._state["best"] = self._best()
        self._save()
        self._log_results()
        return self._trials[self._best()].config

    def _try_backbones(self) -> str | None:
        """Try each backbone on small images, then try the best one again at its default image size.

        Return the name of the best backbone, or None if no backbone could be tried.
        """
        tried = {self._try_backbone(name, _SMALL_SIDE): name for name in self._settings.backbones}
        if self._settings.backbones and not backbones.has_timm() and not self._trials:
            tried[self._try_backbone(_BACKBONE_WITHOUT_TIMM, _SMALL_SIDE)] = _BACKBONE_WITHOUT_TIMM
        if not self._trials:
            return None
        best = tried[self._best()]
        self._try_backbone(best, backbones.default_side(best))
        return best

    def _try_backbone(self, backbone: str, side: int, views: int = 1) -> str:
        """Score a frozen pretrained backbone with a linear head, and return the trial's name."""
        size = self._settings.data.get("image_size", AUTO)
        if size == AUTO:
            size = (
                side
                if backbones.accepts_side(backbone, side)
                else backbones.pretraining_side(backbone)
            )
        model = {"name": "st_backbone", "backbone": backbone, "pretrained": True, "freeze": True}
        config = self._config(model | {"views": views}, image_size=size)

        def score() -> Score:
            with self.downloads.for_model(model):
                return trials.score_frozen_backbone(*_settings_and_data(config))

        name = f"{backbone} at {size} px" + (f", views={views}" if views > 1 else "")
        self._attempt(name, config, score)
        return name

    def _augmentation(self) -> Any:
        """Return the augmentation for all networks that are trained from scratch.

        This is the user's `data.augment` if it is set. Otherwise, it is chosen by trials with the
        `cnn` model.
        """
        if (given := self._settings.data.get("augment", AUTO)) != AUTO:
            return given
        if self._state.get("augmentation") not in CANDIDATES:
            self._state["augmentation"] = choose_augmentation(self._cnn, self._data)
            self._save()
        return CANDIDATES[self._state["augmentation"]]

    def _try_from_scratch(self, name: str, model: Config, augment: Any) -> None:
        config = self._config(model, augment=augment)

        def score() -> Score:
            settings, data = _settings_and_data(config)
            # Use 75% of the steps of a full training run. A trial trains on only 75% of the
            # training samples, so this gives the same number of epochs.
            steps = math.ceil(0.75 * trials.steps_of_run(settings, data))
            return trials.Trials(settings, data).start(augment).train(steps).score

        self._attempt(name, config, score)

    def _attempt(self, name: str, config: Config, score: Callable[[], Score]) -> None:
        """Run one trial and save its score, or reuse the score that an earlier search saved."""
        if name in self._trials:
            return
        if saved := self._state["scores"].get(name):
            self._trials[name] = _TrialResult(config, Score(**saved["score"]), saved["seconds"])
            return
        start, minutes = time.monotonic(), self._settings.minutes
        try:
            if minutes and self._trials and start - self._started > 60 * minutes:
                raise TimeoutError(f"the time ran out (minutes={minutes})")
            log.info("Trying %s", name)
            with logging_at(logging.ERROR, "stn.data", "stn.tasks"):
                self._trials[name] = trial = _TrialResult(config, score(), time.monotonic() - start)
        # Skip this trial if a download fails, an optional package is missing, or time or memory
        # runs out.
        except (OSError, ValueError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            self._problems[name] = first_line(error)
            log.info("Skipping %s: %s", name, first_line(error))
            return
        self._state["scores"][name] = {"score": asdict(trial.score), "seconds": trial.seconds}
        self._save()

    def _config(self, model: Config, **data: Any) -> Config:
        """Return a `stn train` config for `model`, with the user's data and task settings."""
        config = compose(
            ["data=image_folder", f"seed={self._settings.seed}", *self.device_overrides]
        )
        config["data"] |= self._settings.data | data
        return config | {"model": model, "task": config["task"] | self._settings.task}

    def _best(self) -> str:
        """Return the name of the best trial.

        Different trials may have been scored on different samples. Each trial is therefore compared
        with the best trial so far, using only the samples that the two have in common.
        """
        best, *others = self._trials
        for name in others:
            own, theirs = self._paired(name, best)
            if own.samples and (own.accuracy, -own.loss) > (theirs.accuracy, -theirs.loss):
                best = name
        return best

    def _accuracy_gap(self, name: str) -> float:
        """Return how far the accuracy of the trial `name` is below that of the best trial."""
        own, best = self._paired(name, self._best())
        return best.accuracy - own.accuracy if own.samples else 0.0

    def _paired(self, first: str, second: str) -> tuple[Score, Score]:
        """Return the scores of two trials on the samples that both were scored on."""
        scores = self._trials[first].score, self._trials[second].score
        return scores[0].shared_with(scores[1]), scores[1].shared_with(scores[0])

    def _log_results(self) -> None:
        rows = [("Model", "Accuracy on held-out training images", "Time")]
        for name, trial in self._trials.items():
            score = format_percentage(
                trial.score.accuracy, len(trial.score.samples), with_interval=True
            )
            rows.append((name, score, f"{trial.seconds:.0f} s"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            log.info("%s", "  ".join(map(str.ljust, row, widths)).rstrip())
        log.info(
            "The best model is %s. Models were compared in pairs, each pair on the held-out images "
            "that both models were scored on",
            self._best(),
        )

    def _request(self) -> Config:
        """Return what the trials depend on: the user's settings and a fingerprint of the data.

        Saved trial scores are reused only if they were saved with the same return value of this
        method. The data is identified by its content and not by its path.
        """
        path_keys = {key.removeprefix("data.") for key in PATH_KEYS}
        collection = self._data.collection
        return {
            "data": {key: v for key, v in self._settings.data.items() if key not in path_keys},
            "task": self._settings.task,
            "seed": self._settings.seed,
            "samples": collection.fingerprint(self._data.targets, self._data.task.class_names),
        }

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            saved = json.loads(path.read_bytes())
            is_same = saved["request"] == self._request()
            for entry in saved["scores"].values() if is_same else ():
                _TrialResult({}, Score(**entry["score"]), float(entry["seconds"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            is_same = False
        if not is_same:
            raise InputError(
                f"{path} is damaged, or holds trials for other data or other settings; choose "
                "another output_dir, or start again with overwrite=true"
            )
        return saved

    def _save(self) -> None:
        write_text(self.folder / CHOICE_FILE, json.dumps(self._state))


def _device_overrides(device: str) -> list[str]:
    """Return the overrides of `stn train` that select a device such as "cpu" or "cuda:1"."""
    if not (match := re.fullmatch(r"(auto|cpu|mps|cuda)|cuda:(\d+)", device)):
        raise InputError(f"device must be auto, cpu, mps, cuda or cuda:NUMBER, got {device!r}")
    devices = f"[{match[2]}]" if match[2] else 1
    return [f"trainer.accelerator={match[1] or 'cuda'}", f"trainer.devices={devices}"]


def _settings_and_data(config: Config) -> tuple[Train, TaskData]:
    suggested, data, has_image_classes = inspect_data(config, resolve(config))
    if data is None or not has_image_classes:
        raise InputError("stn choose is only for classifying image files; use stn train instead")
    return resolve(config, suggested), data
