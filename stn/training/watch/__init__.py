"""Figures of spatial transformers, and Lightning callbacks that visualize and monitor a run.

The callbacks act on rank 0 only. They don't change the weights, the batch norm statistics or the
state of the random number generators.
"""

from stn.training.watch._curves import LearningCurves
from stn.training.watch._figures import save_class_means, save_warps
from stn.training.watch._statistics import CollapseWarning, IdleWarning, TransformerStatistics
from stn.training.watch._warps import WarpPictures

__all__ = [
    "CollapseWarning",
    "IdleWarning",
    "LearningCurves",
    "TransformerStatistics",
    "WarpPictures",
    "save_class_means",
    "save_warps",
]
