"""The units and coordinate frame of the keypoints in a label file.

If the points refer to the pixels as the image file stores them, the frame is "stored". If they
refer to the image after its EXIF rotation, the frame is "upright".
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stn._base.errors import InputError
from stn.data.points import check_points
from stn.data.samples import Sample, Samples

# For each EXIF orientation, how to convert normalized coordinates (x, y) from the upright image to
# the stored image. Each tuple is (swap, sign of x, sign of y). First x and y are multiplied by
# their signs, and then they are exchanged if `swap` is true.
_EXIF_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, -1, 1),
    3: (False, -1, -1),
    4: (False, 1, -1),
    5: (True, 1, 1),
    6: (True, -1, 1),
    7: (True, -1, -1),
    8: (True, 1, -1),
}


def image_sizes(samples: Iterable[Sample], frame: str | None) -> Tensor:
    """Return each image's width and height in pixels, as (N, 1, 2).

    If `frame` is "upright", this is the size after the EXIF rotation. Otherwise, it is the size
    before that rotation.
    """
    sides = [s.size if frame != "upright" and s.orientation >= 5 else s.size[::-1] for s in samples]
    return torch.tensor(sides, dtype=torch.float64)[:, None]


def infer_units(points: Tensor, samples: Samples) -> str:
    """Guess the units of the points, and return "pixels" or "shares" (fractions of the image).

    Values slightly below 0 or above 1 still count as fractions, because keypoint detectors also
    report points outside the image.
    """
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
            "neither pixels nor fractions of the image size; convert the points to one of these "
            "units, or set task.units=pixels (for pixels) or task.units=shares (for fractions)"
        )
    return "shares"


def infer_frame(points: Tensor, samples: Samples, units: str) -> str | None:
    """Guess whether the points were marked before ("stored") or after ("upright") EXIF rotation.

    Count the points that would fall outside their image under each choice, and return the choice
    whose count is far lower. If neither choice is clearly better, raise an `InputError`. Return
    None if no image has an EXIF rotation, because the choice then makes no difference.
    """
    rotated = torch.tensor(samples.orientations) != 1
    if not rotated.any():
        return None
    stored, upright = (
        int((points > image_sizes(samples, frame))[rotated].sum())
        for frame in ("stored", "upright")
    )
    if units == "pixels" and max(stored, upright) > 4 * min(stored, upright) + 1:
        return "stored" if stored < upright else "upright"
    raise InputError(
        f"{int(rotated.sum()):,} images of {samples.source} have an EXIF rotation, and it is "
        "unclear whether their points were marked before or after that rotation; set "
        "task.frame=upright if the labeling tool showed the images upright, as an image viewer "
        "does, and otherwise set task.frame=stored"
    )


def check_points_near_image(pixels: Tensor, headings: Sequence[str], samples: Samples) -> None:
    """Raise `InputError` if a point lies far outside its image."""
    longest = torch.tensor([max(size) for size in samples.sizes]).view(-1, 1, 1)
    far = ((pixels - longest / 2).abs() > 1.5 * longest).any(2)
    problem = "lies far outside the image; give points in pixels, and leave missing points empty"
    check_points(far, headings, samples, problem)


def input_to_file_matrix(sample: Sample, frame: str | None) -> Tensor:
    """Return the matrix that maps normalized points in the model's input to pixels in the file.

    The matrix is float64 with shape (2, 3). If `frame` is "upright", the pixels are those of the
    image after its EXIF rotation. Otherwise they are the pixels as the file stores them.
    """
    swaps, *signs = _EXIF_ORIENTATIONS[1 if frame == "upright" else sample.orientation]
    rows = sample.view.theta[0].double() * torch.tensor(signs)[:, None]  # type: ignore[attr-defined]
    sides = torch.tensor(sample.size[::-1], dtype=torch.float64)
    rows = rows * sides[:, None] / 2
    rows[:, 2] += (sides - 1) / 2
    return rows.flip(0) if swaps else rows
