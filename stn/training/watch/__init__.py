"""Lightning callbacks that show what a run and its transformers are doing.

They act on rank 0 only, and leave weights, batch statistics and random streams as they were.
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
