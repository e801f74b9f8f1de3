"""A Lightning data module that provides the data of `stn train` to the user's own Trainer."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from stn._automation.survey import survey
from stn._base.builtins import to_builtins
from stn._base.errors import InputError
from stn.data.augmentation import make_distortion
from stn.data.spec import DataSpec
from stn.tasks import Task, _task_name_of, create
from stn.training._config.resolve import merge
from stn.training._loop.datamodule import Loaders
from stn.training._loop.task_data import TaskData


class DataModule(Loaders):
    """A Lightning data module for the data that a config's `data` section describes.

    It chooses the image size, the test split and the groups (samples that must stay in one split)
    as `stn train` does. Unlike `stn train`, it does not train trial models to choose an
    augmentation, so `augment: auto` means no augmentation.

    Args:
        config: The `data` section of a config, such as `compose(overrides)["data"]`.
        seed: The seed for the order and the distortions of the training batches.
        task: The task that reads the targets. Pass the same object to the `Learner`. If `task` is
            None, the data is not read until it is first used, and the `Learner`'s task reads the
            targets. If there is no `Learner` either, the task is chosen to suit `data.distortion`.

    Raises:
        InputError: If the config is invalid, or the data can't be read.

    Examples:
        >>> from stn.training import DataModule, compose
        >>> module = DataModule(compose(["data=mnist_sample", "data.limit=64"])["data"])
        >>> len(module.data.splits["train"])
        64
    """

    def __init__(
        self, config: Mapping[str, Any], *, seed: int = 0, task: Task | None = None
    ) -> None:
        super().__init__(None, seed=seed)
        self._given = {"data": to_builtins(config)}
        self._draft, self._task = self._spec({}), task
        self._given_task = task
        if task is not None:
            _ = self.data  # Read the data now, so that the constructor reports any error in it.

    def _spec(self, suggested: Mapping[str, Any]) -> DataSpec:
        return DataSpec.parse(merge(self._given, {"data": suggested})["data"], "data.")

    @cached_property
    def data(self) -> TaskData:  # type: ignore[override]
        """The samples, their targets and their splits."""
        distortion = make_distortion("data.distortion", self._draft.distortion)
        task = self._task or create(_task_name_of(distortion))
        if self._draft.name != "files":
            return TaskData.for_training(self._draft, task)
        found = survey(self._given, self._draft, task)
        return TaskData.for_training(self._spec(found.suggested), task, listing=found.listing)

    def setup(self, stage: str) -> None:
        """Take the task from the Trainer's `Learner`, and prepare the data loaders.

        Lightning calls this method.

        Args:
            stage: Lightning's stage, such as "fit" or "test".

        Raises:
            InputError: If this `DataModule` and the `Learner` were given different task objects.
        """
        task = getattr(self.trainer and self.trainer.lightning_module, "task", None)
        if isinstance(task, Task) and task is not self._task:
            if self._given_task is not None:
                raise InputError(
                    "the DataModule and the Learner have different tasks; pass the DataModule's "
                    "task to the Learner too, as in Learner(model, task=task)"
                )
            self._task = task
            vars(self).pop("data", None)  # Discard any data that was read for another task.
            self.teardown()
        super().setup(stage)
