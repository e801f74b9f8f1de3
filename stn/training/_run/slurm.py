"""Continues a run after SLURM has requeued its job."""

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


def _job_id() -> str | None:
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def warning_signals() -> list[int]:
    """Return the signals that warn of a SLURM job's time limit, or [] when not run by SLURM.

    For example, `sbatch --signal=USR1@90` sends SIGUSR1 90 seconds before the limit.
    """
    return [signal.SIGUSR1] if _job_id() else []


def with_job_folder(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with `output_dir` and `resume` set for the current SLURM job.

    If `output_dir` is not set, the folder is named after the job ID and a hash of the config. A
    requeued job therefore gets the same folder, and resumes from the checkpoint there. Outside
    SLURM, or if `resume` is already set, the config is returned unchanged.
    """
    if not _job_id() or config.get("resume"):
        return dict(config)
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    folder = config.get("output_dir")
    if not folder:
        command = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:8]
        folder = f"outputs/slurm_{_job_id()}_{command}"
        # If the job runs the same command a second time, don't reuse the first run's folder.
        if holds_run(Path(folder)) and not requeued:
            return dict(config)
    place = Path(folder).expanduser()
    if requeued and config.get("overwrite") and (place / REPLACEMENT).exists():
        # With `overwrite=true`, a run writes to a temporary subfolder until it finishes. If the
        # interrupted run saved no checkpoint there, start training from the beginning.
        if not (place / REPLACEMENT / LAST).exists():
            return dict(config)
        folder = str(place := place / REPLACEMENT)
    resumes = requeued and (place / LAST).exists()
    return {**config, "output_dir": folder, "resume": folder if resumes else None}


def requeue() -> None:
    try:
        subprocess.run(["scontrol", "requeue", str(_job_id())], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Job %s could not be requeued: %s", _job_id(), first_line(error))
    else:
        log.warning("Job %s is requeued, and will resume from its last checkpoint", _job_id())
