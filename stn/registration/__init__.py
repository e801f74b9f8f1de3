"""Aligning one scan or picture to another, in world coordinates.

>>> alignment = register("fixed.nii.gz", "moving.nii.gz")  # doctest: +SKIP
>>> alignment.apply("moving_labels.nii.gz", labels=True).save("labels.nii.gz")  # doctest: +SKIP
"""

from stn.registration._alignment import Alignment, RegistrationWarning, Report
from stn.registration._loading import load_alignment
from stn.registration._register import register
from stn.registration._scan import Scan, read_scan

__all__ = [
    "Alignment",
    "RegistrationWarning",
    "Report",
    "Scan",
    "load_alignment",
    "read_scan",
    "register",
]
