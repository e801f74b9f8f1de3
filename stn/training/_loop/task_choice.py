"""Creates the task that a config describes."""

import inspect

from stn._base.errors import InputError, first_line
from stn._base.settings import check_arguments, check_keys
from stn.tasks import _TASKS, Task
from stn.training._config.schema import Loss, NamedSection


def make_task(section: NamedSection, loss: Loss, default: str) -> Task:
    name, options = section.name or default, section.others
    make = _TASKS.find("task", name)
    if not (isinstance(make, type) and issubclass(make, Task)):
        raise InputError(f"task={name} must name a subclass of stn.tasks.Task")
    parameters = dict(inspect.signature(make.__init__).parameters)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if make.__init__ is object.__init__ or not takes_any:
        check_keys(options, {"name", *parameters} - {"self", "args", "kwargs"}, "task.")
    check_arguments(make, options, "task.")
    if "label_smoothing" in parameters:
        options.setdefault("label_smoothing", loss.label_smoothing)
    try:
        return make(**options)
    except (TypeError, ValueError) as error:
        raise InputError(f"task {name}: {first_line(error)}") from error
