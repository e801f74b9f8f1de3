"""Decides whether `srun` or Lightning starts a run's processes under SLURM."""

import logging
import os

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)

from stn._base.errors import InputError
from stn.training._loop.lightning_private import Srun

log = logging.getLogger(__name__)


def started_by_srun() -> bool:
    """Return whether `srun` started this process as one of several SLURM tasks.

    A process that an `sbatch` script starts without `srun` also has SLURM environment variables.
    Such a process is recognized by the absence of `SLURM_STEP_ID`, and gives False.
    """
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    several = os.environ.get("SLURM_NTASKS", "1") != "1"
    return several and "SLURM_PROCID" in os.environ and not in_script


def environment(one_process: bool) -> ClusterEnvironment | None:
    """Return the cluster environment for the Trainer, or None to let Lightning choose one."""
    if "SLURM_NTASKS" not in os.environ or TorchElasticEnvironment.detect():
        return None
    if started_by_srun() and one_process:
        log.warning(
            "srun has started several tasks, and each will train separately; to train one model "
            "together, set trainer.devices to the number of tasks per node, and "
            "trainer.num_nodes to the number of nodes"
        )
    is_one_run = started_by_srun() and not one_process
    return Srun(auto_requeue=False) if is_one_run else LightningEnvironment()


def check_size(trainer: Trainer) -> None:
    wanted = trainer.num_devices * trainer.num_nodes
    is_one_run = isinstance(getattr(trainer.strategy, "cluster_environment", None), Srun)
    if is_one_run and trainer.world_size != wanted:
        raise InputError(
            f"srun has started {trainer.world_size} tasks, but trainer.devices times "
            f"trainer.num_nodes is {wanted}; make the two numbers equal"
        )
