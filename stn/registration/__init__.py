"""Image registration: aligning one scan or image to another, in world coordinates.

`register` aligns a moving scan to a fixed scan and returns an `Alignment`, which resamples scans
and transforms points. A `Scan` is a 2D or 3D image together with its position in the world.
"""

from stn.registration._alignment import Alignment, RegistrationWarning, Report
from stn.registration._loading import load_alignment
from stn.registration._register import register
from stn.registration._scan import Scan, read_scan
from stn.registration._solve import Schedule

__all__ = [
    "Alignment",
    "RegistrationWarning",
    "Report",
    "Scan",
    "Schedule",
    "load_alignment",
    "read_scan",
    "register",
]
