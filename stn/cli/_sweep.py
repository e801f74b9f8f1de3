"""The `stn train --multirun` command, which uses Hydra's sweepers and launchers."""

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
from stn._base.registry import import_callable, is_dotted_name
from stn.cli._console import console
from stn.models._own_parts import PART_KEYS
from stn.training._config.compose import to_plain, with_model_of_init
from stn.training._config.hydra_setup import hydra_for
from stn.training._config.overrides import escaped, expand_own_classes, key_of, normalize
from stn.training._config.resolve import resolve
from stn.training._config.schema import Train
from stn.training._config.stored import inputs_of
from stn.training._run.folder import (
    SWEEP,
    check_run_folder,
    claim_for_sweep,
    final_path,
    finish,
    release_if_empty,
)

log = logging.getLogger(__name__)
_ALL_FAILED = "every trial of the sweep has failed"


def sweep(overrides: Sequence[str], config_dir: str | None, config_name: str | None) -> None:
    """Run a sweep, in which each job gets a numbered run folder inside `output_dir`."""
    if any(override.lstrip("+").startswith("resume=") for override in overrides):
        raise InputError(
            "resume= continues one run; use it without --multirun on each job's folder"
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise _multiple_processes_error()
    name, arguments = (
        config_name or "train",
        [normalize(o, sweep=True) for o in expand_own_classes(overrides)],
    )
    _check_own_parts(overrides)
    with hydra_for(config_dir) as hydra:
        base = hydra.compose_config(name, arguments, RunMode.MULTIRUN, with_log_configuration=False)
        settings = resolve(to_plain(base))
        has_sweep_dir = "hydra.sweep.dir" in map(key_of, arguments)
        arguments = [override for override in arguments if key_of(override) != "hydra.sweep.dir"]
        is_tuning = _uses_optuna(base.hydra.sweeper)
        arguments += _optuna_overrides(settings, base.hydra.sweeper, arguments) if is_tuning else []
        output_dir = base.hydra.sweep.dir if has_sweep_dir else base.output_dir
        if output_dir:
            check_run_folder(output_dir, settings.overwrite, inputs_of(settings))
        folder = claim_for_sweep(output_dir, settings.overwrite)
        quoted_folder = QuotedString(escaped(str(folder.resolve())), Quote.single).with_quotes()
        try:
            hydra.multirun(
                name,
                _run_job,
                [*arguments, f"hydra.sweep.dir={quoted_folder}", "hydra.mode=MULTIRUN"],
            )
        except ValueError as error:
            if is_tuning and "No trials are completed" in str(error):
                raise InputError(_ALL_FAILED) from error
            raise
        finally:
            _redact(folder)
            release_if_empty(folder)
    if is_tuning:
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
    log.info("The sweep is done. See its results with: stn compare %s", final_path(folder))


def _check_own_parts(overrides: Sequence[str]) -> None:
    """Import the user's transforms and localizers, so that a wrong name fails before any job."""
    for override in overrides:
        if (key := key_of(override)) in (f"model.{part}" for part in PART_KEYS):
            for name in filter(is_dotted_name, override.partition("=")[2].split(",")):
                import_callable(key, name)


def _redact(folder: Path) -> None:
    """Remove secrets from the sweep's config file, which Hydra writes without redacting it."""
    if (path := folder / SWEEP).is_file():
        written = yaml.safe_load(path.read_bytes())
        if (public := without_secrets(written)) != written:
            write_text(path, yaml.safe_dump(public, sort_keys=False))


def _multiple_processes_error() -> InputError:
    return InputError(
        "--multirun supports only one process per job, because each process would run the whole "
        "sweep; set trainer.devices=1, or start each multi-process run separately"
    )


def _uses_optuna(sweeper: DictConfig) -> bool:
    return "optuna" in sweeper._target_


def _optuna_overrides(settings: Train, sweeper: DictConfig, overrides: Sequence[str]) -> list[str]:
    """Return the overrides that make Optuna follow the task's metric and survive failed trials.

    By default, its sweeper minimizes every metric and stops at the first trial that fails.
    """
    from stn.training.prepare import choose_task

    task, given = choose_task(settings), set(map(key_of, overrides))
    direction = "maximize" if task.maximize else "minimize"
    if "hydra.sweeper.direction" in given and direction not in str(sweeper.direction):
        raise InputError(
            f"hydra.sweeper.direction must be {direction} for the metric val_{task.headline}, "
            f"got {sweeper.direction}"
        )
    if settings.trainer.limit_val_batches == 0:
        raise InputError(
            "tuning needs validation results, but trainer.limit_val_batches=0 turns validation "
            "off; remove that setting"
        )
    wanted = {"direction": direction, "max_failure_rate": sweeper.max_failure_rate or 1.0}
    keys = {f"hydra.sweeper.{key}": value for key, value in wanted.items()}
    return [f"{key}={value}" for key, value in keys.items() if key not in given]


def _run_job(config: DictConfig) -> float | None:
    """Train one job, and return its primary validation metric for sweepers that optimize it.

    The launcher may call this function in another process.
    """
    from stn.training import train
    from stn.training._loop.trainer import make_trainer, quiet_lightning

    hydra = HydraConfig.get()
    with console():
        _redact(Path(hydra.sweep.dir))
        shown = " ".join(without_secrets(o.lstrip("+")) for o in hydra.overrides.task)
        log.info("Job %s: %s", hydra.job.num, shown)
        try:
            plain = with_model_of_init(to_plain(config), hydra.overrides.task)
            plain["output_dir"] = os.path.join(hydra.sweep.dir, str(hydra.sweep.subdir))
            with quiet_lightning():
                if make_trainer(resolve(plain).trainer).world_size > 1:
                    raise _multiple_processes_error()
            summary = train(plain)
        except Exception as error:
            if _uses_optuna(hydra.sweeper):
                log.warning("Job %s has failed: %s", hydra.job.num, first_line(error))
                sweeper = hydra.sweeper
                if "Grid" in sweeper.sampler._target_ and sweeper.max_failure_rate == 1:
                    # The sweeper crashes if the last trial of a grid raises an exception, so return
                    # the worst possible score instead.
                    return -math.inf if "maximize" in str(sweeper.direction) else math.inf
            raise
    return summary.get(f"val_{summary['headline']}")
