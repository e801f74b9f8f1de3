"""Training, evaluation and deployment of models.

The functions `train`, `evaluate`, `predict` and `export` do the same as the commands `stn train`,
`stn eval`, `stn predict` and `stn export`.

>>> from stn.training import compose, train
>>> summary = train(compose(["model=cnn", "trainer.max_epochs=1"]))  # doctest: +SKIP
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stn._automation.choose import choose
    from stn._automation.datamodule import DataModule
    from stn._automation.train import train
    from stn.training._commands.evaluate import evaluate
    from stn.training._commands.export import export
    from stn.training._commands.predict import predict
    from stn.training._config.compose import compose
    from stn.training._loop.learner import Learner

__all__ = ["DataModule", "Learner", "choose", "compose", "evaluate", "export", "predict", "train"]

# Maps each public name to the Python module that defines it. Three of these modules are in
# `stn._automation`, a higher-level package that itself imports `stn.training`.
_MODULES = {
    "DataModule": "stn._automation.datamodule",
    "Learner": "stn.training._loop.learner",
    "choose": "stn._automation.choose",
    "compose": "stn.training._config.compose",
    "evaluate": "stn.training._commands.evaluate",
    "export": "stn.training._commands.export",
    "predict": "stn.training._commands.predict",
    "train": "stn._automation.train",
}


def __getattr__(name: str) -> Any:
    # Import on first use, so that `stn.load` and `stn predict` don't have to import Lightning.
    if name in __all__:
        return getattr(importlib.import_module(_MODULES[name]), name)
    if name == "watch":
        return importlib.import_module(f"{__name__}.watch")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "watch"]
