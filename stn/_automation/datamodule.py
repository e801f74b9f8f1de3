"""The data of `stn train`, for a Trainer of the user's own."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from stn._automation.survey import survey
from stn._base.builtins import to_builtins
from stn._base.errors import InputError
from stn.data.augmentation import make_distortion
from stn.data.spec import DataSpec
from stn.tasks import Task, _declared_by, create
from stn.training._config.resolve import merge
from stn.training._loop.datamodule import Loaders
from stn.training._loop.task_data import TaskData


class DataModule(Loaders):
    """Loaders for the data that a config's `data` section describes.

    The image size, the groups and the test split are those that `stn train` would take. There are
    no trials, so `augment: auto` means no augmentation.

    Args:
        config: That section.
        seed: For the order and the distortions of training batches.
        task: What reads the targets; give the same object to the `Learner`. Without it, the data is
            read at its first use: for the `Learner`'s task, or else for the one that the
            distortion is made for.
    """

    def __init__(
        self, config: Mapping[str, Any], *, seed: int = 0, task: Task | None = None
    ) -> None:
        super().__init__(None, seed=seed)
        self._given = {"data": to_builtins(config)}
        self._draft, self._task = self._spec({}), task
        self._given_task = task
        if task is not None:
            _ = self.data  # so that a mistake in the data is reported here

    def _spec(self, suggested: Mapping[str, Any]) -> DataSpec:
        return DataSpec.parse(merge(self._given, {"data": suggested})["data"], "data.")

    @cached_property
    def data(self) -> TaskData:  # type: ignore[override]
        """The samples, their targets and their splits."""
        distortion = make_distortion("data.distortion", self._draft.distortion)
        task = self._task or create(_declared_by(distortion))
        if self._draft.name != "files":
            return TaskData.for_training(self._draft, task)
        found = survey(self._given, self._draft, task)
        return TaskData.for_training(self._spec(found.suggested), task, listing=found.listing)

    def setup(self, stage: str) -> None:
        task = getattr(self.trainer and self.trainer.lightning_module, "task", None)
        if isinstance(task, Task) and task is not self._task:
            if self._given_task is not None:
                raise InputError(
                    "the DataModule and the Learner have different tasks; give the task to the "
                    "Learner, as in Learner(model, task=task)"
                )
            self._task = task
            vars(self).pop("data", None)  # if it has been read, that was for another task
            self.teardown()
        super().setup(stage)
