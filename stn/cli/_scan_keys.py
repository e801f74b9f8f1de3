"""The keys of `stn register` and `stn apply`. They need no configs, so Hydra stays out."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _listed(text: str) -> list[str]:
    """`a,b`, `[a,b]` or `[a,1],b`, where `[a,1]` is how ANTs asks for an inverse."""
    if Path(text).expanduser().exists():
        return [text]
    inverted = r"\[[^\[\]]*,\s*[01]\s*\]"
    return [part.strip(" '\"") for part in re.findall(rf"{inverted}|[^,\[\] ][^,\[\]]*", text)]


Place = Annotated[Path, AfterValidator(Path.expanduser)]
Files = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]


class Keys(BaseModel):
    model_config = ConfigDict(frozen=True)

    form: Literal["sform", "qform"] | None = None


class RegisterKeys(Keys):
    """example: stn register fixed=a.nii.gz moving=b.nii.gz output_dir=out

    Aligns the moving scan or picture to the fixed one. Writes the warped scan, the
    mapping as ITK and ANTs read it, summary.json and before_after.png.

      fixed=, moving=     NIfTI files, pictures or .npy arrays
      output_dir=         the folder for the results
      transform=          rigid, similarity, affine or deformable (the default)
      metric=             auto (the default), lncc, mi or mse
      smoothness=         1 by default; more gives a stiffer field
      fixed_labels=       a label map of the fixed scan; with the next, Dice is reported
      moving_labels=      one of the moving scan, which is warped too
      fixed_mask=         only where it is not zero does the fixed scan count
      moving_mask=        the same for the moving scan
      start=              an earlier output_dir, or ITK's files, to begin from
      checkpoint=         a run of task=registration, whose network gives the answer
      refine=true         with a checkpoint: improve on that answer
      allow=              your own model's class, if the checkpoint names one
      form=               sform or qform, for headers in which the two differ
      device=             cpu (the default), cuda or mps
      progress=false      no progress bar

    The exit code is 1 if the registration has probably failed.
    """

    fixed: Place
    moving: Place
    output_dir: Place
    transform: Literal["rigid", "similarity", "affine", "deformable"] = "deformable"
    metric: Literal["auto", "lncc", "mi", "mse"] = "auto"
    smoothness: float = Field(1.0, gt=0, allow_inf_nan=False)
    fixed_labels: Place | None = None
    moving_labels: Place | None = None
    fixed_mask: Place | None = None
    moving_mask: Place | None = None
    start: Files | None = None
    checkpoint: str | None = None
    refine: bool = False
    allow: Files = []
    device: str = "cpu"
    progress: bool = True


class ApplyKeys(Keys):
    """example: stn apply alignment=out input=labels.nii.gz output=warped.nii.gz labels=true

    Carries a scan, a picture, a label map or points from the moving scan's world to the
    fixed one's. A scan keeps its type and scaling.

      alignment=          the output_dir of stn register, or ANTs' files in its order,
                          as in 1Warp.nii.gz,0GenericAffine.mat
      input=              a NIfTI file, a picture, a .npy array, or a CSV file of points
                          with columns x, y[, z], in RAS millimetres or in pixels
      output=             the file to write
      labels=true         the input is a label map, so its values are not blended
      inverse=true        go from the fixed scan's world to the moving one's
      fixed=, moving=     scans whose grids to use, which ANTs' files may lack
      fill=               the value beyond the input's edge; 0 by default
      lps=true            the points are in LPS millimetres, as ANTs' are
      form=               sform or qform, for headers in which the two differ
      encoding=           of a CSV file that is not in UTF-8
    """

    alignment: Files
    input: Place
    output: Place
    labels: bool = False
    inverse: bool = False
    fixed: Place | None = None
    moving: Place | None = None
    fill: float = 0.0
    lps: bool = False
    encoding: str = "utf-8"
