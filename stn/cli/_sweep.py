"""`stn train --multirun`, through Hydra's sweepers and launchers."""

import logging
import os
from collections.abc import Sequence

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from stn.cli._console import console
from stn.data._errors import InputError
from stn.training._compose import (
    expand_own_classes,
    hydra_for,
    normalise,
    to_plain,
    with_model_of_init,
)
from stn.training._run_folder import SWEEP, claim
from stn.training._schema import checked

log = logging.getLogger(__name__)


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
        [normalise(o, sweep=True) for o in expand_own_classes(overrides)],
    )
    with hydra_for(config_dir) as hydra:
        base = hydra.compose_config(name, ready, RunMode.MULTIRUN, with_log_configuration=False)
        checked(to_plain(base), "train")
        own_dir = any(override.startswith("hydra.sweep.dir=") for override in ready)
        folder = claim(base.hydra.sweep.dir if own_dir else base.output_dir, "sweep", SWEEP)
        ready = [override for override in ready if not override.startswith("hydra.sweep.dir=")]
        try:
            hydra.multirun(
                name,
                _job,
                [*ready, normalise(f"hydra.sweep.dir={folder.resolve()}"), "hydra.mode=MULTIRUN"],
            )
        finally:
            # A sweep that never began must not block the corrected command.
            if not any(folder.glob("*/checkpoints")):
                (folder / SWEEP).unlink(missing_ok=True)
    log.info("The sweep is done. See its results with: stn compare %s", folder)


def _one_process_only() -> InputError:
    return InputError(
        "--multirun takes one process per job, since every process would run the whole sweep; "
        "set trainer.devices=1, or start each run of several processes by itself"
    )


def _job(config: DictConfig) -> float | None:
    """Run one job, perhaps in another process. Sweepers that optimise get its validation result."""
    from stn.training import train
    from stn.training._trainer import make_trainer, quiet_lightning

    hydra = HydraConfig.get()
    plain = with_model_of_init(to_plain(config), hydra.overrides.task)
    plain = checked(plain | {"output_dir": hydra.runtime.output_dir}, "train")
    with console():
        log.info("Job %s: %s", hydra.job.num, " ".join(o.lstrip("+") for o in hydra.overrides.task))
        with quiet_lightning():
            if make_trainer(plain["trainer"]).world_size > 1:
                raise _one_process_only()
        summary = train(plain)
    return summary.get("val_accuracy", summary.get("val_error"))
