"""The keys of `stn predict` and `stn export`, which have no config groups."""

from typing import Literal

from pydantic import Field, PositiveInt

from stn._base.keys import Counts, Keys, Names, Numbers, Text


class Predict(Keys):
    """example: stn predict checkpoint=run input=new_photos output=labels.csv

    Answers for each image, with a row of the task's columns.

      checkpoint=         a run folder, a .ckpt file or a pretrained model's name
      input=              an image, a folder of images, or a .npy or .npz array
      output=             a CSV file; by default the rows are printed
      top_k=              of a classifier: this many labels, the likeliest first
      min_confidence=     an image with less gets an empty label
      straightened=       a folder for what each transformer made of its input
      straightened_size=  N or [H,W]: sample those from the files' full resolution
      transforms=         a JSON Lines file for what each transformer predicted
      output_dir=         for a task that writes files, such as masks
      skip_unreadable=    true goes on past files that can't be read
      value_range=        [black,white], if not stored like the training data
      layout=             of an array, such as NHWC, where its shape doesn't tell
      form=               sform or qform, for scans in which the two differ
      allow=              your own classes that the checkpoint may import
      batch_size=         64 by default
      device=             cpu by default
      overwrite=true      replace outputs that exist
    """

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

    Writes a file that runs without this package, if it agrees with the model.

      checkpoint=  a run folder, a .ckpt file or a pretrained model's name
      output=      ends in .onnx, which needs the onnx extra, or in .pt2
      opset=       18 for images, which TensorRT needs, and 20 for volumes
      any_size=    true makes the spatial axes dynamic, if the model takes any size
      tolerance=   the largest difference, as a share of the outputs: 0.001
      allow=       your own classes that the checkpoint may import
      overwrite=   true replaces an output that exists
    """

    command = "export"

    checkpoint: Text
    output: Text
    opset: PositiveInt | None = None
    any_size: bool = False
    tolerance: float = Field(1e-3, gt=0, allow_inf_nan=False)
    allow: Names = ()


COMMAND_KEYS: dict[str, type[Keys]] = {"predict": Predict, "export": Export}
