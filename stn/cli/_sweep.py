"""`stn train --multirun`, through Hydra's sweepers and launchers."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from stn._base.errors import InputError, first_line
from stn._base.files import write_text
from stn._base.redaction import without_secrets
from stn.cli._console import console
from stn.training._config.compose import to_plain, with_model_of_init
from stn.training._config.hydra_setup import hydra_for
from stn.training._config.overrides import escaped, expand_own_classes, key_of, normalize
from stn.training._config.resolve import resolve
from stn.training._config.schema import Train
from stn.training._config.stored import inputs_of
from stn.training._run.folder import (
    SWEEP,
    claim_for_sweep,
    final_place,
    finish,
    place_for_run,
    release_if_empty,
)

log = logging.getLogger(__name__)
_ALL_FAILED = "every trial of the sweep has failed"


def sweep(overrides: Sequence[str], config_dir: str | None, config_name: str | None) -> None:
    """Each job gets a numbered run folder inside `output_dir`."""
    if any(override.lstrip("+").startswith("resume=") for override in overrides):
        raise InputError(
            "resume= continues one run; use it without --multirun on each job's folder"
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise _one_process_only()
    name, ready = (
        config_name or "train",
        [normalize(o, sweep=True) for o in expand_own_classes(overrides)],
    )
    with hydra_for(config_dir) as hydra:
        base = hydra.compose_config(name, ready, RunMode.MULTIRUN, with_log_configuration=False)
        settings = resolve(to_plain(base))
        own_dir = "hydra.sweep.dir" in map(key_of, ready)
        ready = [override for override in ready if key_of(override) != "hydra.sweep.dir"]
        tunes = _tunes(base.hydra.sweeper)
        ready += _for_tuning(settings, base.hydra.sweeper, ready) if tunes else []
        output_dir = base.hydra.sweep.dir if own_dir else base.output_dir
        if output_dir:
            place_for_run(output_dir, settings.overwrite, inputs_of(settings))
        folder = claim_for_sweep(output_dir, settings.overwrite)
        place = QuotedString(escaped(str(folder.resolve())), Quote.single).with_quotes()
        try:
            hydra.multirun(name, _job, [*ready, f"hydra.sweep.dir={place}", "hydra.mode=MULTIRUN"])
        except ValueError as error:
            if tunes and "No trials are completed" in str(error):
                raise InputError(_ALL_FAILED) from error
            raise
        finally:
            _redact(folder)
            release_if_empty(folder)
    if tunes:
        found: Any = OmegaConf.load(folder / "optimization_results.yaml")
        if math.isinf(found["best_value"]):
            raise InputError(_ALL_FAILED)
        chosen = " ".join(
            f"{key.lstrip('+')}={value}" for key, value in found["best_params"].items()
        )
        log.info(
            "The best trial had %s, and reached %.4g on validation", chosen, found["best_value"]
        )
    finish(folder)
    log.info("The sweep is done. See its results with: stn compare %s", final_place(folder))


def _redact(folder: Path) -> None:
    """Hydra writes the sweep's config and overrides as they came."""
    if (path := folder / SWEEP).is_file():
        written = yaml.safe_load(path.read_bytes())
        if (public := without_secrets(written)) != written:
            write_text(path, yaml.safe_dump(public, sort_keys=False))


def _one_process_only() -> InputError:
    return InputError(
        "--multirun takes one process per job, since every process would run the whole sweep; "
        "set trainer.devices=1, or start each run of several processes by itself"
    )


def _tunes(sweeper: DictConfig) -> bool:
    return "optuna" in sweeper._target_


def _for_tuning(settings: Train, sweeper: DictConfig, overrides: Sequence[str]) -> list[str]:
    """Optuna's sweeper would minimize anything, and give up at the first trial that fails."""
    from stn.training.prepare import choose_task

    task, given = choose_task(settings), set(map(key_of, overrides))
    direction = "maximize" if task.maximize else "minimize"
    if "hydra.sweeper.direction" in given and direction not in str(sweeper.direction):
        raise InputError(f"hydra.sweeper.direction must be {direction}, for val_{task.headline}")
    if settings.trainer.limit_val_batches == 0:
        raise InputError("tuning goes by validation, which trainer.limit_val_batches=0 turns off")
    wanted = {"direction": direction, "max_failure_rate": sweeper.max_failure_rate or 1.0}
    keys = {f"hydra.sweeper.{key}": value for key, value in wanted.items()}
    return [f"{key}={value}" for key, value in keys.items() if key not in given]


def _job(config: DictConfig) -> float | None:
    """Run one job, perhaps in another process. Sweepers that optimize get its validation result."""
    from stn.training import train
    from stn.training._loop.trainer import make_trainer, plain_lightning

    hydra = HydraConfig.get()
    with console():
        _redact(Path(hydra.sweep.dir))
        shown = " ".join(without_secrets(o.lstrip("+")) for o in hydra.overrides.task)
        log.info("Job %s: %s", hydra.job.num, shown)
        try:
            plain = with_model_of_init(to_plain(config), hydra.overrides.task)
            plain["output_dir"] = os.path.join(hydra.sweep.dir, str(hydra.sweep.subdir))
            with plain_lightning():
                if make_trainer(resolve(plain).trainer).world_size > 1:
                    raise _one_process_only()
            summary = train(plain)
        except Exception as error:
            if _tunes(hydra.sweeper):
                log.warning("Job %s has failed: %s", hydra.job.num, first_line(error))
                sweeper = hydra.sweeper
                if "Grid" in sweeper.sampler._target_ and sweeper.max_failure_rate == 1:
                    # The sweeper crashes if a grid's last trial fails. Give that the worst score.
                    return -math.inf if "maximize" in str(sweeper.direction) else math.inf
            raise
    return summary.get(f"val_{summary['headline']}")
