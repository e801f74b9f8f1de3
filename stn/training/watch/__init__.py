"""Lightning callbacks that visualize a run and monitor its spatial transformers.

The callbacks act on rank 0 only. They don't change the weights, the batch norm statistics or the
state of the random number generators.
"""

from stn.training.watch._curves import LearningCurves
from stn.training.watch._statistics import CollapseWarning, IdleWarning, TransformerStatistics
from stn.training.watch._warps import WarpPictures, save_warps

__all__ = [
    "CollapseWarning",
    "IdleWarning",
    "LearningCurves",
    "TransformerStatistics",
    "WarpPictures",
    "save_warps",
]
