"""The `key=value` options, defaults and help text of `stn register`, `align` and `apply`."""

from typing import Literal

from pydantic import Field

from stn._base.keys import Files, Keys, Names, Text, UserPath

Form = Literal["sform", "qform"] | None
Transform = Literal["translation", "rigid", "similarity", "affine", "projective", "deformable"]
Metric = Literal["auto", "lncc", "mi", "mse"]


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
    transform: Transform = "deformable"
    metric: Metric = "auto"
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


class AlignKeys(Keys):
    """example: stn align input=stack.tif output_dir=out

    Aligns all frames of a series, or all images of a set, to one template. Writes
    the aligned images, the template, motion.csv and motion.png. If the command is
    interrupted, run it again to continue.

      input=          a 4D NIfTI file, a TIFF stack, a folder, a pattern such as
                      '*/t1.nii.gz', paths as a,b,c, or a .txt or .csv file of paths
      output_dir=     the folder for the results
      transform=      translation, rigid (default), similarity, affine, projective,
                      or deformable, which builds a population template
      reference=      mean (default), first, previous, or an image file
      channel=        the channel that leads the others, counted from 0
      axes=           the axes of a file that doesn't name them: TZYX, TCYX, XYT
      series=true     separate files are consecutive frames of one recording
      metric=         the similarity metric: auto, lncc, mi or mse (default: auto)
      mask=           ignore the template's voxels where this mask is 0
      fill=           the value outside a frame (default: its background)
      form=           sform or qform: the NIfTI matrix to use if the two disagree
      device=         cpu, cuda or mps (default: cpu)
      progress=false  hide the progress bar
      overwrite=true  replace existing results
    """  # noqa: D415

    command = "align"

    input: Files
    output_dir: UserPath
    transform: Transform = "rigid"
    reference: Text = "mean"
    channel: int | None = None
    axes: Text | None = None
    series: bool | None = None
    metric: Metric = "auto"
    mask: UserPath | None = None
    fill: float | None = None
    form: Form = None
    device: str = "cpu"
    progress: bool = True


class ApplyKeys(Keys):
    """example: stn apply alignment=out input=scan.nii.gz output=warped.nii.gz

    Applies a saved alignment to a scan, an image, a label map or points. The input
    is transformed from the moving scan's coordinates to the fixed scan's. A scan
    keeps its data type and scaling. Exits with 1 if the alignment looks wrong.

      alignment=      the output_dir of `stn register` or `stn align`, or ANTs files
                      in the order that ANTs uses: 1Warp.nii.gz,0GenericAffine.mat
      frame=          for `stn align`: the number (from 0) or file name of a frame.
                      Without it, input is a series (with axes=), aligned as a whole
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
    frame: Text | None = None
    axes: Text | None = None
    labels: bool | None = None
    inverse: bool = False
    fixed: UserPath | None = None
    moving: UserPath | None = None
    fill: float | None = None
    lps: bool = False
    form: Form = None
    encoding: str = "utf-8"
