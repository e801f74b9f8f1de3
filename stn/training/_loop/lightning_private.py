"""All that we use of Lightning's insides, for want of a public hook. Hence its pinned version."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy

Method = TypeVar("Method", bound=Callable[..., Any])


class LeanModule(LightningModule):
    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this twice per hook, and nn.Module's way of setting is slow.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


def with_signature(method: Method) -> Method:
    """Lightning works out the signature of `training_step` at every step, unless it is kept."""
    method.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return method


class Srun(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning would refuse --ntasks. `cluster.check_size` checks what matters."""


def reruns_the_command(strategy: Strategy) -> bool:
    """Whether it is plain DDP, and not one that spawns or forks."""
    return type(strategy) is DDPStrategy and strategy._start_method == "popen"


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's SIGTERM handler exits with 0, saves nothing, and can hang several processes."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def stop_now(trainer: Trainer) -> None:
    """Whatever `min_epochs` and `min_steps` say."""
    trainer.should_stop = True
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def set_root(trainer: Trainer, folder: Path) -> None:
    """Where callbacks put their files unless they are told otherwise."""
    trainer._default_root_dir = str(folder)  # type: ignore[attr-defined]


def place_loop(trainer: Trainer, epoch: int, batch: int, step: int) -> None:
    """Make `fit` continue after `batch` batches of `epoch`, and `step` optimizer steps in all.

    Lightning's own saved counters mean different things depending on the hook that saved them.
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
