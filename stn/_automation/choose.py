"""`stn choose`: the best of a fixed list of models for a user's images, as an ordinary run."""

import json
import logging
import math
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stn._automation import backbones, trials
from stn._automation.augmentation import CANDIDATES, ROTATION, choose_augmentation
from stn._automation.findings import look_at_data
from stn._automation.train import train
from stn._automation.trials import Score
from stn._base.builtins import to_builtins
from stn._base.errors import InputError, first_line
from stn._base.files import write_text
from stn._base.logs import logging_at
from stn._checkpoints.format import LAST
from stn.training._config.compose import compose
from stn.training._config.resolve import AUTO, resolve
from stn.training._config.schema import PATH_KEYS, Choose, Config, Train
from stn.training._config.stored import inputs_of
from stn.training._loop.task_data import TaskData
from stn.training._loop.trainer import plain_lightning
from stn.training._run import folder as folders
from stn.training._run.summary import format_percentage

log = logging.getLogger(__name__)

CHOICE = "choice.json"
_SMALL_SIDE = 112
_VIEWS = 8
_WITHOUT_TIMM = "resnet18"
_NEAR = 0.03  # if `cnn` is further behind the best in accuracy, its variants are not tried


def choose(config: Mapping[str, Any]) -> dict[str, Any]:
    """Try several models, train the best into `output_dir`, and return that run's summary.

    `config` comes from `compose(overrides, command="choose")`. The trials use the training split
    alone, and each is kept as it ends, so the same call again goes on from there.
    """
    with plain_lightning(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        search = _Search(Choose.parse(to_builtins(config)))
        if (search.folder / LAST).exists():
            winner = compose([f"resume={search.folder}"])
        else:
            winner = search.run() | {"output_dir": str(search.folder)}
    with search.downloads.for_model(winner["model"]):
        summary = train(winner)
    place = folders.final_place(search.folder)
    log.info("To repeat the run: stn train --config-dir %s --config-name config", place)
    return summary


@dataclass
class _Trial:
    config: Config
    score: Score
    seconds: float


class _Search:
    def __init__(self, settings: Choose) -> None:
        self._settings, self._started = settings, time.monotonic()
        self._trials: dict[str, _Trial] = {}
        self._problems: dict[str, str] = {}
        self.downloads = backbones.Downloads()
        given = Path(settings.output_dir).expanduser() if settings.output_dir else None
        goes_on = given is not None and (given / CHOICE).exists() and not settings.overwrite
        network = self._config({"name": "cnn"})
        if given is not None and not goes_on:
            folders.place_for_run(given, settings.overwrite, inputs_of(resolve(network)))
        self._cnn, self._data = _settings_and_data(network)
        # The file's content: the request, and the results so far. It names no code and no config.
        self._kept: dict[str, Any] = {"request": self._request(), "scores": {}}
        if given is not None and goes_on:
            self.folder, self._kept = given, self._read(given / CHOICE)
        else:
            self.folder = folders.make_folder(settings.output_dir, settings.overwrite, "choose")

    def run(self) -> Config:
        """Make the trials, and return the config of the winner."""
        log.info("Trying models on %s images", f"{len(self._data.splits['train']):,}")
        best_backbone = self._try_backbones()
        augment = self._augmentation()
        has_no_upright = augment == CANDIDATES[ROTATION]
        if best_backbone and has_no_upright:
            self._try_backbone(best_backbone, _SMALL_SIDE, _VIEWS)
        self._try_network("cnn", {"name": "cnn"}, augment)
        if "cnn" in self._trials and self._deficit("cnn") <= _NEAR:
            self._try_network("st_cnn", {"name": "st_cnn"}, augment)
            key, value = ("views", _VIEWS) if has_no_upright else ("localizer", "angle")
            self._try_network(f"cnn, {key}={value}", {"name": "cnn", key: value}, augment)
        if not self._trials:
            problems = "; ".join(f"{name}: {problem}" for name, problem in self._problems.items())
            raise InputError(f"no model could be tried ({problems})")
        self._kept["best"] = self._best()
        self._save()
        self._show()
        return self._trials[self._best()].config

    def _try_backbones(self) -> str | None:
        """Try each at a small size, and the best at its usual size too. Returns that one."""
        tried = {self._try_backbone(name, _SMALL_SIDE): name for name in self._settings.backbones}
        if self._settings.backbones and not backbones.has_timm() and not self._trials:
            tried[self._try_backbone(_WITHOUT_TIMM, _SMALL_SIDE)] = _WITHOUT_TIMM
        if not self._trials:
            return None
        best = tried[self._best()]
        self._try_backbone(best, backbones.usual_side(best))
        return best

    def _try_backbone(self, backbone: str, side: int, views: int = 1) -> str:
        """Returns the trial's name."""
        size = self._settings.data.get("image_size", AUTO)
        if size == AUTO:
            size = side if backbones.runs_at(backbone, side) else backbones.own_side(backbone)
        model = {"name": "st_backbone", "backbone": backbone, "pretrained": True, "freeze": True}
        config = self._config(model | {"views": views}, image_size=size)

        def score() -> Score:
            with self.downloads.for_model(model):
                return trials.score_frozen_backbone(*_settings_and_data(config))

        name = f"{backbone} at {size} px" + (f", views={views}" if views > 1 else "")
        self._attempt(name, config, score)
        return name

    def _augmentation(self) -> Any:
        """The user's, or else the one that suits `cnn`. All small networks are trained with it."""
        if (given := self._settings.data.get("augment", AUTO)) != AUTO:
            return given
        if self._kept.get("augmentation") not in CANDIDATES:
            self._kept["augmentation"] = choose_augmentation(self._cnn, self._data)
            self._save()
        return CANDIDATES[self._kept["augmentation"]]

    def _try_network(self, name: str, model: Config, augment: Any) -> None:
        config = self._config(model, augment=augment)

        def score() -> Score:
            settings, data = _settings_and_data(config)
            # As many epochs as the real run will have, on three quarters of its samples.
            steps = math.ceil(0.75 * trials.steps_of_run(settings, data))
            return trials.Trials(settings, data).start(augment).train(steps).score

        self._attempt(name, config, score)

    def _attempt(self, name: str, config: Config, score: Callable[[], Score]) -> None:
        if name in self._trials:
            return
        if kept := self._kept["scores"].get(name):
            self._trials[name] = _Trial(config, Score(**kept["score"]), kept["seconds"])
            return
        start, minutes = time.monotonic(), self._settings.minutes
        try:
            if minutes and self._trials and start - self._started > 60 * minutes:
                raise TimeoutError("the time ran out")
            log.info("Trying %s", name)
            with logging_at(logging.ERROR, "stn.data", "stn.tasks"):
                self._trials[name] = trial = _Trial(config, score(), time.monotonic() - start)
        except (OSError, ValueError) as error:  # no download, no extra, no time or no memory
            self._problems[name] = first_line(error)
            log.info("Going on without %s: %s", name, first_line(error))
            return
        self._kept["scores"][name] = {"score": asdict(trial.score), "seconds": trial.seconds}
        self._save()

    def _config(self, model: Config, **data: Any) -> Config:
        """An ordinary config of `stn train`, with the user's keys."""
        config = compose(["data=image_folder", f"seed={self._settings.seed}"])
        config["data"] |= self._settings.data | data
        return config | {"model": model, "task": config["task"] | self._settings.task}

    def _best(self) -> str:
        """Each candidate in turn meets the best so far, on the samples that both were scored on."""
        best, *others = self._trials
        for name in others:
            own, theirs = self._paired(name, best)
            if own.samples and (own.accuracy, -own.loss) > (theirs.accuracy, -theirs.loss):
                best = name
        return best

    def _deficit(self, name: str) -> float:
        own, best = self._paired(name, self._best())
        return best.accuracy - own.accuracy if own.samples else 0.0

    def _paired(self, first: str, second: str) -> tuple[Score, Score]:
        scores = self._trials[first].score, self._trials[second].score
        return scores[0].shared_with(scores[1]), scores[1].shared_with(scores[0])

    def _show(self) -> None:
        rows = [("Model", "Accuracy on held-out training images", "Time")]
        for name, trial in self._trials.items():
            score = format_percentage(
                trial.score.accuracy, len(trial.score.samples), with_interval=True
            )
            rows.append((name, score, f"{trial.seconds:.0f} s"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            log.info("%s", "  ".join(map(str.ljust, row, widths)).rstrip())
        log.info("Compared on the images that they share, the best is %s", self._best())

    def _request(self) -> Config:
        """All that the results depend on. The data counts by its content, and not by its path."""
        places = {key.removeprefix("data.") for key in PATH_KEYS}
        collection = self._data.collection
        return {
            "data": {key: v for key, v in self._settings.data.items() if key not in places},
            "task": self._settings.task,
            "seed": self._settings.seed,
            "samples": collection.fingerprint(self._data.targets, self._data.task.class_names),
        }

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            kept = json.loads(path.read_bytes())
            is_same = kept["request"] == self._request()
            for entry in kept["scores"].values() if is_same else ():
                _Trial({}, Score(**entry["score"]), float(entry["seconds"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            is_same = False
        if not is_same:
            raise InputError(
                f"{path} holds no trials on this data with these settings; choose another "
                "output_dir, or start again with overwrite=true"
            )
        return kept

    def _save(self) -> None:
        write_text(self.folder / CHOICE, json.dumps(self._kept))


def _settings_and_data(config: Config) -> tuple[Train, TaskData]:
    suggested, data, has_image_classes = look_at_data(config, resolve(config))
    if data is None or not has_image_classes:
        raise InputError("stn choose is for classes of images in files; use stn train")
    return resolve(config, suggested), data
