"""The `key=value` options, defaults and help text of `stn register` and `stn apply`."""

from typing import Literal

from pydantic import Field

from stn._base.keys import Files, Keys, Names, UserPath

Form = Literal["sform", "qform"] | None


class RegisterKeys(Keys):
    """example: stn register fixed=a.nii.gz moving=b.nii.gz output_dir=out

    Aligns the moving scan to the fixed one. Writes the result, an ITK transform,
    summary.json and before_after.png. Exits with 1 if the result looks wrong.

      fixed=          the reference: a scan, a DICOM folder, an image or an array
      moving=         the scan or image to align to the reference
      output_dir=     the folder for the results
      transform=      translation, rigid, similarity, affine, projective, deformable
      metric=         the similarity metric: auto, lncc, mi or mse (default: auto)
      smoothness=     larger values give a smoother deformation (default: adaptive)
      moving_labels=  a label map of the moving scan, which is warped too
      fixed_labels=   a label map of the fixed scan; with both, Dice is reported
      fixed_mask=     (also moving_mask=) ignore voxels where this mask is 0
      fixed_points=   (with moving_points=) CSV files of matching landmarks
      fill=           the value outside the moving scan (default: its background)
      start=          an initial alignment: an earlier output_dir, or ITK files
      checkpoint=     predict the deformation with a task=registration model
      refine=true     optimize the checkpoint's prediction further
      allow=          your own model classes that may be imported for checkpoint=
      form=           sform or qform: the NIfTI matrix to use if the two disagree
      device=         cpu, cuda or mps (default: cpu)
      progress=false  hide the progress bar
      overwrite=true  replace existing results
    """  # noqa: D415

    command = "register"

    fixed: UserPath
    moving: UserPath
    output_dir: UserPath
    transform: Literal[
        "translation", "rigid", "similarity", "affine", "projective", "deformable"
    ] = "deformable"
    metric: Literal["auto", "lncc", "mi", "mse"] = "auto"
    smoothness: float | None = Field(None, gt=0, allow_inf_nan=False)
    fixed_labels: UserPath | None = None
    moving_labels: UserPath | None = None
    fixed_mask: UserPath | None = None
    moving_mask: UserPath | None = None
    fixed_points: UserPath | None = None
    moving_points: UserPath | None = None
    fill: float | None = None
    start: Files | None = None
    checkpoint: str | None = None
    refine: bool = False
    allow: Names = ()
    form: Form = None
    device: str = "cpu"
    progress: bool = True


class ApplyKeys(Keys):
    """example: stn apply alignment=out input=scan.nii.gz output=warped.nii.gz

    Applies a saved alignment to a scan, an image, a label map or points. The input
    is transformed from the moving scan's coordinates to the fixed scan's. A scan
    keeps its data type and intensity scaling. Exits with 1 if `stn register`
    reported that the alignment looks wrong.

      alignment=      the output_dir of `stn register`, or ANTs transform files in
                      the order that ANTs uses: 1Warp.nii.gz,0GenericAffine.mat
      input=          a scan, an image, an array, or a CSV or .fcsv file of points
                      with columns x, y[, z] in RAS millimeters or in pixels
      output=         the file to write
      labels=true     the input is a label map: use nearest-neighbor interpolation;
                      required (true or false) if the input looks like labels
      inverse=true    transform from the fixed scan to the moving scan instead
      fixed=          the scan that defines the output grid; ANTs files may need it
      moving=         the scan that defines the output grid when inverse=true
      fill=           the value outside the input (default: its background)
      lps=true        the points are in LPS millimeters, as in ANTs, instead of RAS
      form=           sform or qform: the NIfTI matrix to use if the two disagree
      encoding=       the text encoding of the CSV file (default: utf-8)
      overwrite=true  replace an existing output file
    """  # noqa: D415

    command = "apply"

    alignment: Files
    input: UserPath
    output: UserPath
    labels: bool | None = None
    inverse: bool = False
    fixed: UserPath | None = None
    moving: UserPath | None = None
    fill: float | None = None
    lps: bool = False
    form: Form = None
    encoding: str = "utf-8"
