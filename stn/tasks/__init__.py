"""Tasks, which define the targets, loss, metrics and predictions of each kind of problem.

See `Task` for the methods that a task can override.
"""

from __future__ import annotations

from typing import Any

from stn._base.registry import Registry, dotted_name
from stn.data.samples import Sample, Samples
from stn.tasks.base import Example, Results, Task
from stn.tasks.classification import Classification
from stn.tasks.clustering import Clustering
from stn.tasks.keypoints import Keypoints
from stn.tasks.registration import Registration
from stn.tasks.regression import Regression
from stn.tasks.sequence import Sequence
from stn.tasks.text import Text

__all__ = [
    "Classification",
    "Clustering",
    "Example",
    "Keypoints",
    "Registration",
    "Regression",
    "Results",
    "Sample",
    "Samples",
    "Sequence",
    "Task",
    "Text",
    "create",
    "names",
]

_TASKS = Registry[Task](
    "task",
    {
        "classification": Classification,
        "sequence": Sequence,
        "registration": Registration,
        "regression": Regression,
        "keypoints": Keypoints,
        "text": Text,
        "clustering": Clustering,
    },
)


def names() -> list[str]:
    """Return the names of the built-in tasks, which `create` and the `task=` setting accept."""
    return _TASKS.names()


def create(name: str, **options: Any) -> Task:
    """Build a built-in task from its name.

    Args:
        name: One of the names that `names` returns, such as "regression".
        **options: Keyword arguments for the task's class.

    Returns:
        The new task.

    Raises:
        ValueError: If the name is unknown, or an option has an invalid value.

    Examples:
        >>> import stn
        >>> stn.tasks.create("regression", headline="mae").headline
        'mae'
    """
    return _TASKS.create(name, **options)


def _registered_name(task: Task) -> str:
    """Return the task's registered name, or the import path of its class if it has none."""
    registered = (name for name, kind in _TASKS.members.items() if kind is type(task))
    return next(registered, dotted_name(type(task)))


def _task_name_of(component: object) -> str:
    """Return the `task` attribute of a model, model class or distortion.

    An object that names no task is assumed to be for classification.
    """
    return name if isinstance(name := getattr(component, "task", None), str) else "classification"


def __dir__() -> list[str]:
    return __all__
