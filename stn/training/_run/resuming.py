"""Restores a run from its last checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from stn._base.errors import InputError, list_briefly
from stn._checkpoints.format import BEST, LAST, Checkpoint, read_checkpoint
from stn._checkpoints.opening import load_weights
from stn.training._config.changes import check_resumable
from stn.training._config.schema import Train
from stn.training._loop.datamodule import Loaders
from stn.training._loop.learner import Learner
from stn.training._loop.lightning_private import set_loop_position
from stn.training._loop.optimizers import renumber_moments
from stn.training._loop.state import RunState
from stn.training._loop.trainer import epoch_length
from stn.training._run.callback_states import load_states

log = logging.getLogger(__name__)


def read_last(folder: Path, settings: Train) -> Checkpoint:
    checkpoint = read_checkpoint(folder / LAST)
    if "training" not in checkpoint:
        raise InputError(
            f"{folder / LAST} holds weights only, and no training state; to start a new run from "
            "these weights, replace resume= with init="
        )
    check_resumable(Train.parse(checkpoint["config"]), settings)
    chosen = settings.output_dir
    if chosen and Path(chosen).expanduser().resolve() != folder.resolve():
        raise InputError("resume= continues in the run's own folder; leave out output_dir=")
    training = checkpoint["training"]
    if training["best"] is not None:
        try:
            read_checkpoint(folder / BEST)
        except (InputError, FileNotFoundError) as error:
            cause = error if isinstance(error, InputError) else f"{folder / BEST} is missing"
            log.warning("%s, so the best weights are chosen only among the remaining steps", cause)
            if (folder / BEST).exists():
                (folder / BEST).replace(folder / f"{BEST}.damaged")
            training["best"] = None
    return checkpoint


def resume(
    checkpoint: Checkpoint,
    trainer: Trainer,
    learner: Learner,
    loaders: Loaders,
    callbacks: Mapping[str, Callback],
) -> None:
    training, header = checkpoint["training"], learner.header or {}
    if training["world_size"] != trainer.world_size:
        raise InputError(
            f"the run had {training['world_size']} processes and cannot continue with "
            f"{trainer.world_size}, because its batches would change; use the same number of "
            "processes"
        )
    load_weights(learner.model, {"state_dict": training.get("weights", checkpoint["state_dict"])})
    learner.progress = state = RunState(**training["progress"], best=training["best"])
    saved = Train.parse(checkpoint["config"]).optimizer
    learner.optimizer_state = renumber_moments(
        learner.model, training["optimizer"], saved, learner.settings.optimizer
    )
    trainer.precision_plugin.load_state_dict(training["precision"])
    loaders.batches_done = state.batches
    epoch, batch = divmod(state.batches, epoch_length(trainer, loaders))
    set_loop_position(trainer, epoch, batch, checkpoint["global_step"])
    if trainer.global_step > (learner.total_steps or 0):
        raise InputError(
            f"the run has already taken {trainer.global_step} steps and cannot be shortened to "
            f"{learner.total_steps}; raise trainer.max_epochs or trainer.max_steps"
        )

    before, now = (each["config"].get("callbacks", {}) for each in (checkpoint, header))
    kept = {name: callbacks[name] for name in callbacks if before.get(name) == now[name]}
    if fresh := [name for name in callbacks if name not in kept]:
        log.warning(
            "New or changed callbacks start without their saved state: %s", list_briefly(fresh)
        )
    state.stopped &= before == now
    trainer.callbacks.append(_Restorer(kept, training.get("callbacks", {}), state.stopped))  # type: ignore[attr-defined]


class _Restorer(Callback):
    """A callback that restores the saved states of the other callbacks.

    A callback can load a state only after its `setup` hook has run. `_Restorer` is therefore added
    as the last callback, and restores the states in its own `setup` hook.
    """

    def __init__(self, callbacks: Mapping[str, Callback], states: Checkpoint, stop: bool) -> None:
        self.callbacks, self.states, self.stop = callbacks, states, stop

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        load_states(trainer, self.callbacks if stage == "fit" and self.states else {}, self.states)
        trainer.should_stop = self.stop and stage == "fit"
