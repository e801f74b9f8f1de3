"""`stn choose`: the best of a few models for a user's pictures, as an ordinary run."""

import json
import logging
import math
import re
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from stn._base.errors import InputError, first_line
from stn._base.files import own_files, require_own
from stn._base.logs import logging_at
from stn._checkpoints.format import LAST, to_builtins
from stn.data.spec import AUTO
from stn.training._commands import trials
from stn.training._commands.train import train_with
from stn.training._commands.trials import OUT_OF_TIME, TIMED_SIDE, Trial
from stn.training._config.compose import compose
from stn.training._config.schema import Choose, Config, Train
from stn.training._loop.task_data import TaskData
from stn.training._loop.trainer import plain_lightning
from stn.training._run import folder as folders
from stn.training._run.summary import format_share, interval_of
from stn.training.prepare import choose_task

log = logging.getLogger(__name__)

CHOICE = "choice.json"
_SIDES = (224, 168, TIMED_SIDE)
_FIRST_SHARE, _LATER_SHARE = 0.3, 0.12  # of the time, for the first backbone and for each other
_SHARE_BEFORE_VIEWS = 0.18
_WITHOUT_TIMM = "resnet18"
_NEAR = 0.03  # a network that is further behind the best gets no more time
# The file of trials may be someone else's, so it must not be able to name code.
_OVERRIDE = re.compile(
    r"model=\w+|(model\.(backbone|views|localizer|pretrained|freeze)|data\.image_size)=[\w./-]+"
)


def choose(config: Mapping[str, Any]) -> dict[str, Any]:
    """Try several models, train the best into `output_dir`, and return that run's summary.

    `config` comes from `compose(overrides, command="choose")`. The trials use the training split
    alone, and each is kept as it ends, so the same call again goes on from there.
    """
    with plain_lightning(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        search = _Search(Choose.parse(to_builtins(config)))
        best = search.best or search.run()
    search.show()
    folder = search.folder
    if (folder / LAST).exists():
        summary = train_with(compose([f"resume={folder}"]))
    else:
        config = search.config_of(search.trials[best].overrides) | {"output_dir": str(folder)}
        summary = train_with(config, search.features.get(best))
    log.info("To repeat the run: stn train --config-dir %s --config-name config", folder)
    return summary


class _Search:
    def __init__(self, settings: Choose) -> None:
        self.settings, self._started = settings, time.monotonic()
        self.trials: dict[str, Trial] = {}
        self.features: dict[str, Tensor | None] = {}
        self.best: str | None = None
        given = Path(settings.output_dir).expanduser() if settings.output_dir else None
        if given is not None:
            require_own(given, [CHOICE])
            if not (given / CHOICE).exists():
                folders.check_free(given)
        survey = Train.parse(self.config_of(["model=cnn"]))
        data = TaskData.for_training(survey.data, choose_task(survey))
        if not data.are_photographs:
            raise InputError("stn choose is for classes of pictures in files; use stn train")
        self._count, self._any_way_round = len(data.splits["train"]), data.variation.turns
        self._wants_views = self._any_way_round and not data.variation.is_scene
        self.folder = given or folders.new_folder("choose")
        self._request = settings.model_dump(exclude={"output_dir", "minutes"})
        self._request["samples"] = data.collection.fingerprint(data.targets, data.task.class_names)
        if (self.folder / CHOICE).exists():
            self._restore(json.loads((self.folder / CHOICE).read_bytes()))

    def config_of(self, overrides: list[str]) -> Config:
        config = compose(["data=image_folder", f"seed={self.settings.seed}", *overrides])
        data = config["data"] | self.settings.data
        if data["image_size"] == AUTO:
            data["image_size"] = config["data"]["image_size"]
        return config | {"data": data, "task": config["task"] | self.settings.task}

    def run(self) -> str:
        """The likeliest candidates come first, and each result decides what else is tried."""
        seconds = 60 * self.settings.minutes
        log.info("Trying models on %s pictures, for up to %.0f s", f"{self._count:,}", seconds)
        # Where views are to follow, they gain more from the time than a larger size would.
        first_share = _SHARE_BEFORE_VIEWS if self._wants_views else _FIRST_SHARE
        for place, name in enumerate(self.settings.backbones):
            self._try_backbone(name, seconds * (_LATER_SHARE if place else first_share))
        if self.settings.backbones and not self._ranked():
            self._try_backbone(_WITHOUT_TIMM, seconds * first_share)
        backbone = next((name for name in self._ranked() if self._is_backbone(name)), None)
        if self._wants_views and backbone:
            self._try_backbone(backbone, 0.8 * self._seconds_left(), views=(8, 4, 3))
        self._try_network("cnn", ["model=cnn"])
        if self._is_near("cnn", _NEAR):
            self._try_network("st_cnn", ["model=st_cnn"])
            variant = "views=8" if self._any_way_round else "localizer=angle"
            self._try_network(f"cnn, {variant}", ["model=cnn", f"model.{variant}"])
        # Fewer folds give a wider interval, which may be all that holds a network back.
        for name in self._ranked() * 3:
            trial, leader = self.trials[name], self.trials[self._ranked()[0]]
            if trial.folds < leader.folds and self._is_near(name, 0):
                self._try_network(name, trial.overrides, again=True)
        if not self._ranked():
            problems = "; ".join(f"{name}: {trial.problem}" for name, trial in self.trials.items())
            raise InputError(f"no model could be tried ({problems})")
        self.best = self._ranked()[0]
        self._save()
        return self.best

    def _is_backbone(self, name: str) -> bool:
        return name in (*self.settings.backbones, _WITHOUT_TIMM)

    def _try_backbone(self, backbone: str, seconds: float, views: tuple[int, ...] = (1,)) -> None:
        """With as many views and pixels as fit into the time, or else on some of the samples."""
        name, given = backbone if views == (1,) else f"{backbone}, views", self.settings.data

        def attempt(trial: Trial) -> None:
            each = self._count * trials.seconds_for_a_picture(backbone) / TIMED_SIDE**2
            costs = {(count, side): each * count * side**2 for count in views for side in _SIDES}
            fitting = [pair for pair, cost in costs.items() if cost <= seconds]
            count, side = max(fitting, key=costs.__getitem__, default=(views[-1], TIMED_SIDE))
            if not fitting and count > 1:
                raise TimeoutError(OUT_OF_TIME)
            options = {"backbone": backbone, "views": count, "pretrained": True, "freeze": True}
            trial.overrides = ["model=st_backbone", *(f"model.{k}={v}" for k, v in options.items())]
            trial.overrides.append(f"data.image_size={side}")
            size = given.get("image_size", side)
            trial.label = f"{backbone} at {size} px" + f", views={count}" * (count > 1)
            if count == 1:
                hub = "huggingface.co" if backbone.startswith("timm/") else "download.pytorch.org"
                log.info("  Its weights are downloaded from %s, unless they are cached", hub)
            stride = math.ceil(costs[count, side] / seconds)
            config = self.config_of(trial.overrides)
            self.features[name] = trials.try_backbone(trial, config, stride)

        if name not in self.trials:
            self._attempt(name, Trial(name), attempt)

    def _try_network(self, name: str, overrides: list[str], *, again: bool = False) -> None:
        def attempt(trial: Trial) -> None:
            earlier = self.trials.get("cnn")
            if earlier and self._seconds_left() < 1.2 * earlier.seconds / max(earlier.folds, 1):
                raise TimeoutError(OUT_OF_TIME)
            trials.try_network(trial, self.config_of(overrides), self._seconds_left())

        if again or name not in self.trials:
            self._attempt(name, self.trials.get(name) or Trial(name, overrides), attempt)

    def _attempt(self, name: str, trial: Trial, attempt: Callable[[Trial], None]) -> None:
        start, what = time.monotonic(), f"another fold of {name}" if trial.folds else name
        try:
            if self._seconds_left() <= 0:
                raise TimeoutError(OUT_OF_TIME)
            log.info("Trying %s", what)
            with logging_at(logging.ERROR, "stn.data", "stn.tasks", "stn.training._start"):
                attempt(trial)
        except (OSError, ValueError) as error:  # no download, no extra, no time or no memory
            trial.problem = None if trial.folds else first_line(error)
            log.info("Going on without %s: %s", what, first_line(error))
        trial.seconds += time.monotonic() - start
        self.trials[name] = trial
        self._save()

    def _seconds_left(self) -> float:
        return 60 * self.settings.minutes - (time.monotonic() - self._started)

    def _score(self, name: str) -> tuple[float, int]:
        """The accuracy and its count. Near copies, and so the splits, can depend on the size."""
        tested, trial = {i for each in self.trials.values() for i in each.test}, self.trials[name]
        right, wrong = len(set(trial.right) - tested), len(set(trial.wrong) - tested)
        return right / max(right + wrong, 1), max(right + wrong, 1)

    def _ranked(self) -> list[str]:
        """By the accuracy that each can be trusted to have: the low end of its interval."""
        scored = [name for name, trial in self.trials.items() if trial.folds]
        return sorted(scored, key=lambda name: -interval_of(*self._score(name))[0])

    def _is_near(self, name: str, margin: float) -> bool:
        ranked = self._ranked()
        return name in ranked and self._score(name)[0] >= self._score(ranked[0])[0] - margin

    def show(self) -> None:
        rows = [("Model", "Accuracy on held-out folds", "Time")]
        for name in dict.fromkeys([*self._ranked(), *self.trials]):
            trial = self.trials[name]
            score = format_share(*self._score(name), with_interval=True)
            rows.append((trial.label, score if trial.folds else "-", f"{trial.seconds:.0f} s"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            log.info("%s", "  ".join(map(str.ljust, row, widths)).rstrip())
        log.info("The best is %s", rows[1][0])

    def _save(self) -> None:
        found = {name: asdict(trial) for name, trial in self.trials.items()}
        state = {"request": self._request, "best": self.best, "trials": found}
        with own_files(self.folder) as scratch:
            (scratch / CHOICE).write_text(json.dumps(state), encoding="utf-8")

    def _restore(self, state: dict[str, Any]) -> None:
        """Trials that failed are made again, as the time or the network may be there now."""
        found = {name: Trial(**trial) for name, trial in state["trials"].items()}
        are_plain = all(_OVERRIDE.fullmatch(o) for trial in found.values() for o in trial.overrides)
        if state["request"] != self._request or not are_plain:
            raise InputError(
                f"{self.folder} holds trials on other data or with other settings; "
                "choose another output_dir"
            )
        self.best = state["best"]
        self.trials = {name: trial for name, trial in found.items() if trial.folds or self.best}
        self._started -= sum(trial.seconds for trial in self.trials.values())
