"""Lightning's Trainer, set up from a config's `trainer` section."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from stn.data._errors import InputError, first_line
from stn.training._logging import logging_at
from stn.training._schema import COUNT, FLAG, LIMIT, Config, check_section

# The run folder, the checkpoints and the sharding are ours.
_FIXED = {
    "logger": False,
    "callbacks": None,
    "plugins": None,
    "enable_checkpointing": False,
    "default_root_dir": None,
    "use_distributed_sampler": False,
    "overfit_batches": 0.0,
    "barebones": False,
}
_RULES = {
    "max_epochs": LIMIT,
    "max_steps": LIMIT,
    "log_every_n_steps": COUNT,
    "accumulate_grad_batches": COUNT,
    "num_nodes": COUNT,
    "enable_progress_bar": FLAG,
}


class _NoProfiler(PassThroughProfiler):
    """Lightning enters this some fifty times a step, and its own makes a generator each time."""

    _nothing = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


def make_trainer(section: Config) -> Trainer:
    """A trainer without callbacks and loggers. `max_steps` is left to the Learner."""
    check_section(section, {}, "trainer.", inspect.signature(Trainer.__init__).parameters, _RULES)
    for key in section.keys() & _FIXED.keys():
        raise InputError(f"trainer.{key} is managed by stn-toolkit and cannot be set")
    options = {"enable_model_summary": False, "num_sanity_val_steps": 0, **section, **_FIXED}
    # Given max_steps, Lightning counts the epoch that it resumes from twice.
    options |= {"max_steps": -1, "max_epochs": section.get("max_epochs") or -1}
    options |= {"enable_progress_bar": False, "profiler": section.get("profiler") or _NoProfiler()}
    if batches := int(options.pop("fast_dev_run", 0)):
        options |= {f"limit_{split}_batches": batches for split in ("train", "val", "test")}
        options["max_epochs"] = 1
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"trainer: {first_line(error)}") from error
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise InputError(
            f"trainer.precision must be 32-true, bf16-mixed or 16-mixed, got {trainer.precision}"
        )
    strategy = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy) and (
        type(strategy) is not DDPStrategy or strategy._start_method != "popen"
    ):
        raise InputError(
            "trainer.strategy must be auto, ddp or ddp_find_unused_parameters_true, "
            f"got {section.get('strategy')}"
        )
    # Lightning's SIGTERM handler exits with 0, saves nothing, and can hang several processes.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    return trainer


def place_loop(trainer: Trainer, epoch: int, batch: int, step: int) -> None:
    """Make `fit` continue after `batch` batches of `epoch`, and `step` optimiser steps in all.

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


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips, and its warnings about things that are handled here."""
    with (
        warnings.catch_warnings(),
        logging_at(logging.WARNING, "lightning.pytorch", "lightning.fabric"),
    ):
        for message in (
            "You're resuming from a checkpoint that ended before the epoch ended",
            "The number of training batches",
            r".*isinstance\(treespec, LeafSpec\)",
        ):
            warnings.filterwarnings("ignore", message)
        yield
