"""The amount of work that registration does at each resolution."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, fields

from stn._base.errors import InputError

_COARSE_VOXELS, _LARGE_VOXELS = 2**17, 2**21


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How long `register` optimizes on each level of the image pyramid.

    Each level has twice the voxel spacing of the next finer one. The cost of a level depends on its
    number of voxels, so the levels fall into three classes, each with its own step count. A coarse
    level has fewer than 2^17 voxels. A large level has 2^21 or more. A medium level lies between
    them.

    Attributes:
        linear_steps: The maximum number of matrix updates on a coarse, medium and large level.
        deformable_steps: The number of displacement field updates, for the same three classes.
        finest_level: The level at which to stop. 0 is full resolution, and 1 is half of it.

    Raises:
        stn.InputError: If a value is not a whole number of at least 0.

    Examples:
        >>> from stn.registration import Schedule
        >>> Schedule(finest_level=1).finest_level  # This is several times as fast on large scans.
        1
    """

    linear_steps: tuple[int, int, int] = (20, 20, 4)
    deformable_steps: tuple[int, int, int] = (18, 14, 4)
    finest_level: int = 0

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, count = getattr(self, name), 3 if name.endswith("steps") else 1
            values = value if count == 3 and isinstance(value, (tuple, list)) else [value]
            is_valid = all(isinstance(x, numbers.Integral) and int(x) >= 0 for x in values)
            if len(values) != count or not is_valid:
                expected = "three whole numbers" if count == 3 else "a whole number"
                raise InputError(f"{name} must be {expected} of at least 0, got {value!r}")


def steps_for(steps: tuple[int, int, int], voxels: int) -> int:
    return steps[(voxels >= _COARSE_VOXELS) + (voxels >= _LARGE_VOXELS)]
