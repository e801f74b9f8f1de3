"""The settings of `stn predict` and `stn export`. Each class's docstring is the command's help."""

from typing import Literal

from pydantic import Field, PositiveInt

from stn._base.keys import Counts, Keys, Names, Numbers, Text


class Predict(Keys):
    """example: stn predict checkpoint=run input=new_photos output=labels.csv

    Runs a trained model on images, and writes one CSV row per image.

      checkpoint=         a run folder, a .ckpt file or a pretrained model's name
      input=              an image, a folder of images, or a .npy or .npz array
      output=             the CSV file to write; by default the rows are printed
      top_k=              how many labels a classifier gives, the most likely first
      min_confidence=     images below this confidence get an empty label
      straightened=       a folder for the output images of each transformer
      straightened_size=  N or [H,W]; resamples those images from the original files
      transforms=         a JSON Lines file for the predicted matrices or grids
      output_dir=         a folder for the files that a task writes, such as masks
      skip_unreadable=    if true, files that can't be read are skipped
      value_range=        [black,white] pixel values, if different from training
      layout=             an array's axis order, such as NHWC, if it is ambiguous
      form=               sform or qform: the NIfTI matrix to use if they differ
      allow=              your own classes that the checkpoint may import
      batch_size=         images per batch; 64 by default
      device=             the torch device to run on; cpu by default
      overwrite=          if true, existing output files are replaced
    """  # noqa: D415

    command = "predict"

    checkpoint: Text
    input: Text
    output: Text | None = None
    top_k: PositiveInt = 1
    min_confidence: float = Field(0.0, ge=0, lt=1)
    straightened: Text | None = None
    straightened_size: PositiveInt | Counts | None = None
    transforms: Text | None = None
    output_dir: Text = "predictions"
    skip_unreadable: bool = False
    value_range: Numbers | None = None
    layout: Text | None = None
    form: Literal["sform", "qform"] | None = None
    allow: Names = ()
    batch_size: PositiveInt = 64
    device: Text = "cpu"


class Export(Keys):
    """example: stn export checkpoint=run output=model.onnx

    Writes the model to a file that runs without this package. The file is kept
    only if its outputs match those of the original model.

      checkpoint=  a run folder, a .ckpt file or a pretrained model's name
      output=      a .onnx file, which needs the onnx extra, or a .pt2 file
      opset=       the ONNX opset. The default is 18 for images (as TensorRT
                   requires) and 20 for volumes
      any_size=    if true, the spatial axes are dynamic (if the model allows it)
      tolerance=   the allowed relative difference in the outputs; 0.001 by default
      allow=       your own classes that the checkpoint may import
      overwrite=   if true, an existing output file is replaced
    """  # noqa: D415

    command = "export"

    checkpoint: Text
    output: Text
    opset: PositiveInt | None = None
    any_size: bool = False
    tolerance: float = Field(1e-3, gt=0, allow_inf_nan=False)
    allow: Names = ()


COMMAND_KEYS: dict[str, type[Keys]] = {"predict": Predict, "export": Export}
