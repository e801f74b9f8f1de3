"""The keys, defaults and help of `stn register`, `stn apply` and `stn compare`."""

from typing import Literal

from pydantic import Field

from stn._base.keys import Files, Keys, Names, Place, Text

Form = Literal["sform", "qform"] | None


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
      fixed_mask=, moving_mask=  only voxels where these are not zero count
      start=              an earlier output_dir, or ITK's files, to begin from
      checkpoint=         a run of task=registration, whose network gives the answer
      refine=true         with a checkpoint: improve on that answer
      allow=              your own model's class, if the checkpoint names one
      form=               sform or qform, for headers in which the two differ
      device=             cpu (the default), cuda or mps
      progress=false      no progress bar
      overwrite=true      replace results that exist

    The exit code is 1 if the registration has probably failed.
    """

    command = "register"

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
    allow: Names = ()
    form: Form = None
    device: str = "cpu"
    progress: bool = True


class ApplyKeys(Keys):
    """example: stn apply alignment=out input=labels.nii.gz output=warped.nii.gz labels=true

    Carries a scan, a picture, a label map or points from the moving scan's world to the
    fixed one's. A scan keeps its type and scaling.

      alignment=          the output_dir of stn register, or ANTs' files in its order,
                          as in 1Warp.nii.gz,0GenericAffine.mat
      input=              a NIfTI file, a picture, a .npy array, or a CSV file of points
                          with columns x, y[, z], in RAS millimeters or in pixels
      output=             the file to write
      labels=true         the input is a label map, so its values are not blended
      inverse=true        go from the fixed scan's world to the moving one's
      fixed=, moving=     scans whose grids to use, which ANTs' files may lack
      fill=               the value beyond the input's edge; 0 by default
      lps=true            the points are in LPS millimeters, as ANTs' are
      form=               sform or qform, for headers in which the two differ
      encoding=           of a CSV file that is not in UTF-8
      overwrite=true      replace an output that exists
    """

    command = "apply"

    alignment: Files
    input: Place
    output: Place
    labels: bool = False
    inverse: bool = False
    fixed: Place | None = None
    moving: Place | None = None
    fill: float = 0.0
    lps: bool = False
    form: Form = None
    encoding: str = "utf-8"


class CompareKeys(Keys):
    """example: stn compare sweep other_run output_dir=report

    Takes run folders and sweeps, groups the runs that differ only in their seed,
    and prints the mean and deviation of their headline.

      output_dir=  for compare.csv and compare.png; by default a new folder
      overwrite=   true replaces those files if they exist
    """

    command = "compare"

    output_dir: Text | None = None
