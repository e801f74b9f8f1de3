"""What a file's points are measured in, and converting between that and a model's input."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.points import refuse_points
from stn.data.samples import Sample, Samples

# What each EXIF orientation does to normalized (x, y): whether it swaps them, then their signs.
_TURNS = {
    1: (False, 1, 1),
    2: (False, -1, 1),
    3: (False, -1, -1),
    4: (False, 1, -1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}


def sides_of(samples: Iterable[Sample], frame: str | None) -> Tensor:
    """(N, 1, 2): each picture's width and height in that frame."""
    sides = [s.size if frame != "upright" and s.orientation >= 5 else s.size[::-1] for s in samples]
    return torch.tensor(sides, dtype=torch.float64)[:, None]


def units_of(points: Tensor, samples: Samples) -> str:
    """Detectors give shares a little beyond 0 and 1 for points outside the picture."""
    known = points[~points.isnan()]
    if (
        len(known) <= 8
        or (known.abs() <= 1.5).double().mean() < 0.9
        or min(map(max, samples.sizes)) <= 4
    ):
        return "pixels"
    if ((known < 0) | (known > 1)).double().mean() > 0.2:
        raise InputError(
            f"the points of {samples.source} span {known.min():g} to {known.max():g}, which fits "
            "neither pixels nor shares of the sides; convert them, or set task.units"
        )
    return "shares"


def frame_of(points: Tensor, samples: Samples, units: str) -> str | None:
    """The frame that the points fit, or None if no picture is turned, so that it can't matter."""
    turned = torch.tensor(samples.orientations) != 1
    if not turned.any():
        return None
    stored, upright = (
        int((points > sides_of(samples, frame))[turned].sum()) for frame in ("stored", "upright")
    )
    if units == "pixels" and max(stored, upright) > 4 * min(stored, upright) + 1:
        return "stored" if stored < upright else "upright"
    raise InputError(
        f"{int(turned.sum()):,} pictures of {samples.source} have an EXIF rotation, and their "
        "points don't tell whether they were marked before it or after; set task.frame=upright if "
        "the labelling tool showed them as a viewer does, and otherwise task.frame=stored"
    )


def check_near(pixels: Tensor, headings: Sequence[str], samples: Samples) -> None:
    longest = torch.tensor([max(size) for size in samples.sizes]).view(-1, 1, 1)
    far = ((pixels - longest / 2).abs() > 1.5 * longest).any(2)
    fault = "lies far outside the picture; points are in its pixels, and empty where missing"
    refuse_points(far, headings, samples, fault)


def file_frame(sample: Sample, frame: str | None) -> Tensor:
    """The matrix (2, 3), in float64, from the model's normalized input to the file's pixels."""
    swaps, *signs = _TURNS[1 if frame == "upright" else sample.orientation]
    rows = sample.view.theta[0].double() * torch.tensor(signs)[:, None]  # type: ignore[attr-defined]
    sides = torch.tensor(sample.size[::-1], dtype=torch.float64)
    rows = rows * sides[:, None] / 2
    rows[:, 2] += (sides - 1) / 2
    return rows.flip(0) if swaps else rows
