"""All uses of Lightning's private API, for things that have no public hook.

These uses are the reason why Lightning's version is pinned.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch.optim.swa_utils import AveragedModel

Method = TypeVar("Method", bound=Callable[..., Any])


class LeanModule(LightningModule):
    def __setattr__(self, name: str, value: Any) -> None:
        # Bypass the slow `nn.Module.__setattr__` for `_current_fx_name`, because Lightning sets
        # that attribute twice for every hook that it calls.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


def with_signature(method: Method) -> Method:
    """Cache the signature of `method`.

    Without the cache, Lightning computes the signature of `training_step` again at every step.
    """
    method.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return method


class Srun(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Skip Lightning's check, which rejects `srun --ntasks`.

        stn checks the number of SLURM tasks itself, in `cluster.check_size`.
        """


def reruns_the_command(strategy: Strategy) -> bool:
    """Return whether `strategy` is DDP and starts each process by running the command line again.

    The other DDP strategies start their processes with multiprocessing's spawn or fork method.
    """
    return type(strategy) is DDPStrategy and strategy._start_method == "popen"


def disable_signal_handlers(trainer: Trainer) -> None:
    """Prevent Lightning from installing its signal handlers.

    Its SIGTERM handler exits with code 0, saves no checkpoint, and can hang a distributed run.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def stop_now(trainer: Trainer) -> None:
    """Stop training, even if `min_epochs` or `min_steps` has not been reached."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def set_root(trainer: Trainer, folder: Path) -> None:
    """Set the folder in which callbacks write their files by default."""
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def set_loop_position(trainer: Trainer, epoch: int, batch: int, step: int) -> None:
    """Set the trainer's counters, so that `fit` continues from a given position.

    The position is after `batch` batches of epoch `epoch`, and after `step` optimizer steps in
    total. Lightning's own saved counters are not used, because their meaning depends on which hook
    saved them.
    """
    state = trainer.fit_loop.state_dict()
    begun = epoch + (batch > 0)
    for scope in ("total", "current"):
        state["epoch_progress"][scope].update(
            ready=begun, started=begun, processed=epoch, completed=epoch
        )
        counters = state["epoch_loop.batch_progress"][scope]
        counters.update(dict.fromkeys(counters, batch))
    steps = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    steps["total"].update(ready=step, completed=step)
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    trainer.fit_loop.load_state_dict(state)


def averaged_model(callback: WeightAveraging) -> AveragedModel:
    """Return the callback's averaged copy of the model, which exists once training is set up."""
    assert callback._average_model is not None
    return callback._average_model
