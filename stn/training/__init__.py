"""Training, evaluating and deploying models. Each function does what its command does.

>>> from stn.training import compose, train
>>> summary = train(compose(["model=cnn", "trainer.max_epochs=1"]))  # doctest: +SKIP
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stn.training._commands.choose import choose
    from stn.training._commands.evaluate import evaluate
    from stn.training._commands.export import export
    from stn.training._commands.predict import predict
    from stn.training._commands.train import train
    from stn.training._config.compose import compose
    from stn.training._loop.datamodule import DataModule
    from stn.training._loop.learner import Learner

__all__ = ["DataModule", "Learner", "choose", "compose", "evaluate", "export", "predict", "train"]

_PLACES = {"compose": "_config", "DataModule": "_loop", "Learner": "_loop"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `stn.load` and `stn predict` don't wait for Lightning.
    if name in __all__:
        module = f"{__name__}.{_PLACES.get(name, '_commands')}.{name.lower()}"
        return getattr(importlib.import_module(module), name)
    if name == "watch":
        return importlib.import_module(f"{__name__}.watch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "watch"]
