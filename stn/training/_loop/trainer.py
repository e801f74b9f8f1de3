"""Creates Lightning's Trainer from the `trainer` section of a config."""

import inspect
import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy

from stn._base import torch_private
from stn._base.devices import is_out_of_memory
from stn._base.errors import InputError, first_line
from stn._base.logs import logging_at
from stn._base.settings import check_arguments, check_keys
from stn.training._config import schema
from stn.training._loop import cluster, lightning_private
from stn.training._loop.datamodule import Loaders

# Trainer arguments that users can't set, because this package manages the run folder, the
# checkpoints and the division of batches among processes.
_MANAGED_OPTIONS = {
    "logger": False,
    "callbacks": None,
    "plugins": None,
    "enable_checkpointing": False,
    # Under SLURM, Lightning resumes from any hpc_ckpt file in this folder, so don't give it a real
    # folder.
    "default_root_dir": os.devnull,
    "use_distributed_sampler": False,
    "overfit_batches": 0.0,
    "barebones": False,
}


class _NoProfiler(PassThroughProfiler):
    """A profiler that does nothing, at less cost than Lightning's default.

    Lightning calls `profile` about 50 times per step, and the default profiler creates a generator
    in each call.
    """

    _null_context = nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._null_context


def is_pretrained(model_options: Mapping[str, Any]) -> bool:
    """Return whether the `model` section of a config asks for a pretrained backbone."""
    return bool(model_options.get("pretrained"))


def make_trainer(settings: schema.Trainer, pretrained: bool = False) -> Trainer:
    """Return a Trainer without callbacks or loggers.

    The Trainer ignores `settings.max_steps`. Add a `StopAt` callback to apply that limit.
    `pretrained` says whether the model has a pretrained backbone, which decides the default device
    on a Mac.
    """
    others = settings.others
    check_keys(others, inspect.signature(Trainer.__init__).parameters, "trainer.")
    for key in others.keys() & _MANAGED_OPTIONS.keys():
        advice = f"; use {key}=" if key in ("logger", "callbacks") else ""
        raise InputError(f"trainer.{key} is managed by stn-toolkit and cannot be set{advice}")
    check_arguments(Trainer, others, "trainer.")
    options = {
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **dict(settings),
        **_MANAGED_OPTIONS,
    }
    # Don't pass max_steps. If it is set, Lightning counts one epoch twice when a run is resumed.
    options |= {
        "max_steps": -1,
        "max_epochs": -1 if settings.max_epochs is None else settings.max_epochs,
    }
    options |= {"enable_progress_bar": False, "profiler": others.get("profiler") or _NoProfiler()}
    if batches := int(options.pop("fast_dev_run")):
        options |= {f"limit_{split}_batches": batches for split in ("train", "val", "test")}
        options["max_epochs"] = 1
    # Our kernels don't run on Apple's GPU, and without them a step has four times as many launches.
    # So use that GPU by default only for a backbone, whose convolutions take most of the time.
    is_automatic = options.get("accelerator", "auto") == "auto"
    if is_automatic and not pretrained and MPSAccelerator.is_available():
        options["accelerator"] = "cpu"
    if options.get("precision") == "auto":
        options["precision"] = "bf16-mixed" if _has_bfloat16(options) else "32-true"
    options["plugins"] = cluster.environment(others.get("devices", 1) == 1 == settings.num_nodes)
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise InputError(f"trainer: {first_line(error)}") from error
    if trainer.precision not in ("32-true", "bf16-mixed", "16-mixed"):
        raise InputError(
            f"trainer.precision must be 32-true, bf16-mixed, 16-mixed or auto, "
            f"got {trainer.precision}"
        )
    strategy = trainer.strategy
    if not (
        isinstance(strategy, SingleDeviceStrategy) or lightning_private.reruns_the_command(strategy)
    ):
        raise InputError(
            "trainer.strategy must be auto, ddp or ddp_find_unused_parameters_true, "
            f"got {others.get('strategy')}"
        )
    cluster.check_size(trainer)
    lightning_private.disable_signal_handlers(trainer)
    return trainer


def _has_bfloat16(options: dict[str, Any]) -> bool:
    """Return whether the training device supports bfloat16 in hardware.

    Training in emulated bfloat16 takes several times as long as training in float32.
    """
    if options.get("accelerator") != "cpu" and torch.accelerator.is_available():
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch_private.cpu_has_bfloat16()


def epoch_length(trainer: Trainer, loaders: Loaders) -> int:
    return loaders.epoch_length(trainer.world_size, trainer.limit_train_batches)


def total_steps(trainer: Trainer, loaders: Loaders, max_steps: int | None) -> int:
    """Return the number of optimizer steps in the whole training run.

    This function also checks the trainer's `limit_*_batches` and `val_check_interval` settings.
    Lightning would report an invalid value only later, during `fit`.
    """
    if trainer.max_epochs == 0:
        return 0
    if len(loaders.data.splits["train"]) < 2 * trainer.world_size:
        raise InputError(
            f"training needs at least two samples per process, but there are "
            f"{len(loaders.data.splits['train'])} samples for {trainer.world_size} processes; "
            "add data or use fewer processes"
        )
    if not (batches := epoch_length(trainer, loaders)):
        raise InputError(
            "trainer.limit_train_batches leaves no batch to train on; raise that limit"
        )
    for split in ("val", "test"):
        count = len(loaders.data.fixed_plans(split, world_size=trainer.world_size))
        if 0 < (limit := getattr(trainer, f"limit_{split}_batches")) * count < 1:
            raise InputError(
                f"trainer.limit_{split}_batches={limit} leaves none of the {count} batches; raise "
                "that limit"
            )
    interval = trainer.val_check_interval
    by_epoch = trainer.check_val_every_n_epoch and trainer.limit_val_batches
    if isinstance(interval, int) and interval > batches and by_epoch:
        raise InputError(
            f"trainer.val_check_interval={interval} is more than the {batches} batches of an "
            "epoch; to let the interval span several epochs, add "
            "trainer.check_val_every_n_epoch=null"
        )
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    limits = [(trainer.max_epochs or -1) * per_epoch, max_steps or -1]
    if max(limits) < 0:
        raise InputError(
            "the learning rate schedule needs a length; set trainer.max_epochs or trainer.max_steps"
        )
    return min(limit for limit in limits if limit > 0)


class StopAt(Callback):
    """A callback that stops training at `step`, even before `min_epochs` is reached.

    It also makes sure that the final weights are validated.
    """

    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self.step:
            lightning_private.stop_now(trainer)
        if trainer.should_stop:
            trainer.check_val_every_n_epoch = 1


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and irrelevant warnings, and raise common failures as `InputError`."""
    with (
        warnings.catch_warnings(),
        logging_at(logging.WARNING, "lightning.pytorch", "lightning.fabric"),
    ):
        for message in (
            "You're resuming from a checkpoint that ended before the epoch ended",
            "The number of training batches",
            "GPU available but not used",
            r"Found \d+ module\(s\) in eval mode",
            r".*isinstance\(treespec, LeafSpec\)",
        ):
            warnings.filterwarnings("ignore", message)
        try:
            yield
        except MisconfigurationException as error:
            raise InputError(first_line(error)) from error
        except RuntimeError as error:
            cause = first_line(error)
            if cause.startswith("DataLoader worker"):
                raise InputError(
                    f"a process that reads the data has died ({cause.strip()}); if memory ran out, "
                    "lower data.num_workers. You can continue the run with resume=RUN_FOLDER"
                ) from error
            if is_out_of_memory(error):
                raise InputError(
                    f"memory ran out; lower data.batch_size or data.image_size ({cause[:200]})"
                ) from error
            raise
