"""Image registration: aligning one scan or image to another, in world coordinates.

`register` aligns a moving scan to a fixed scan and returns an `Alignment`, which resamples scans
and transforms points. `align` does so for every image of a set. A `Scan` is a 2D or 3D image
together with its position in the world.
"""

from stn.registration._alignment import Alignment, RegistrationWarning, Report
from stn.registration._loading import load_alignment
from stn.registration._register import register
from stn.registration._scan import Scan, read_scan
from stn.registration._sets.align import AlignedSet, align
from stn.registration._sets.store import load_alignments
from stn.registration._solve import Schedule

__all__ = [
    "AlignedSet",
    "Alignment",
    "RegistrationWarning",
    "Report",
    "Scan",
    "Schedule",
    "align",
    "load_alignment",
    "load_alignments",
    "read_scan",
    "register",
]
