"""Tasks: all that differs between one kind of problem and another. See `Task`."""

from __future__ import annotations

from typing import Any

from stn._base.registry import Registry, dotted_name
from stn.data.samples import Sample, Samples
from stn.tasks.base import Example, Results, Task
from stn.tasks.classification import Classification
from stn.tasks.keypoints import Keypoints
from stn.tasks.registration import Registration
from stn.tasks.regression import Regression
from stn.tasks.sequence import Sequence
from stn.tasks.text import Text

__all__ = [
    "Classification",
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
    },
)


def names() -> list[str]:
    """The names that `create` and `task=` take."""
    return _TASKS.names()


def create(name: str, **options: Any) -> Task:
    """Build a task from its name and the keyword arguments of its class."""
    return _TASKS.create(name, **options)


def _name_of(task: Task) -> str:
    own = (name for name, kind in _TASKS.members.items() if kind is type(task))
    return next(own, dotted_name(type(task)))


def _declared_by(maker: object) -> str:
    """The task that a model, a model's class or a distortion names."""
    return name if isinstance(name := getattr(maker, "task", None), str) else "classification"


def __dir__() -> list[str]:
    return __all__
