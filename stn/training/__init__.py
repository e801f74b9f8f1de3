"""Training, evaluating and deploying models. Each function does what its command does.

>>> from stn.training import compose, train
>>> summary = train(compose(["model=cnn", "trainer.max_epochs=1"]))  # doctest: +SKIP
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stn.training._compose import compose
    from stn.training._datamodule import DataModule
    from stn.training._evaluate import evaluate
    from stn.training._export import export
    from stn.training._learner import Learner
    from stn.training._predict import predict
    from stn.training._train import train

__all__ = ["DataModule", "Learner", "compose", "evaluate", "export", "predict", "train"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `stn.load` and `stn predict` don't wait for Lightning.
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}._{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
