"""Going on with a run after SLURM has requeued its job."""

import hashlib
import json
import logging
import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stn._base.errors import first_line
from stn._checkpoints.format import LAST
from stn.training._run.folder import REPLACEMENT, holds_run

log = logging.getLogger(__name__)


def _job() -> str | None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def warning_signals() -> list[int]:
    """What `sbatch --signal=USR1@90` sends before the time is up."""
    return [signal.SIGUSR1] if _job() else []


def with_job_folder(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a job whose command may run again: in the same folder, and going on there."""
    if not _job() or config.get("resume"):
        return dict(config)
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    folder = config.get("output_dir")
    if not folder:
        command = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:8]
        folder = f"outputs/slurm_{_job()}_{command}"
        if holds_run(Path(folder)) and not requeued:  # the same command twice in one allocation
            return dict(config)
    place = Path(folder).expanduser()
    if requeued and config.get("overwrite") and (place / REPLACEMENT).exists():
        if not (place / REPLACEMENT / LAST).exists():  # the run in `place` is the one to replace
            return dict(config)
        folder = str(place := place / REPLACEMENT)
    resumes = requeued and (place / LAST).exists()
    return {**config, "output_dir": folder, "resume": folder if resumes else None}


def requeue() -> None:
    try:
        subprocess.run(["scontrol", "requeue", str(_job())], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Job %s could not be requeued: %s", _job(), first_line(error))
    else:
        log.warning("Job %s is requeued, and will go on from there", _job())
