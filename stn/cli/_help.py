"""What `--help` prints. Each text starts with an example and fits a screen of 24 lines."""

OVERVIEW = """\
example: stn train data=image_folder data.root=photos output_dir=run

usage: stn COMMAND [key=value ...]

  train     train a model, test it, and leave a run folder
  choose    try several models on your pictures, and leave the best as a run
  eval      report a checkpoint's results, with its worst mistakes
  predict   answer for an image, a folder of images or an array
  export    write a checkpoint as ONNX or as a torch.export program
  register  align one scan or picture to another
  apply     carry a scan, a label map or points across an alignment
  compare   table and plot runs, with mean and spread over seeds
  list      show the experiments, models, data sets and more that there are
  doctor    show what is in use, and check it against torch

`stn COMMAND --help` shows a command's keys, and `stn --version` the version."""

# The help of the other commands is the docstring of the class that holds their keys.
COMMANDS = {
    "train": """\
example: stn train data=image_folder data.root=photos output_dir=run

Trains a model, tests its best checkpoint once, and leaves a run folder. With no
keys it trains st_cnn on the bundled digits. These are the commonest keys:

  data=, data.root=    the kind of data, and where it is
  model=, task=        see `stn list`; their options are model.* and task.*
  experiment=          a whole recipe, such as mnist
  output_dir=          the run folder; by default a new one under outputs/
  overwrite=true       replace a run in that folder, once the new one is done
  resume=              a run folder to continue
  init=                a pretrained model or a checkpoint to fine-tune
  data.image_size=     N or [H,W]
  data.batch_size=     samples in a step
  trainer.max_epochs=  the length; trainer.* are Lightning's arguments
  optimizer.lr=        the highest learning rate
  seed=                0 by default

  --cfg                print every key with its value, and stop
  --multirun           sweep over values, as in seed=0,1,2
  --config-dir DIR     a folder of your own configs
  --config-name NAME   your own top-level config in that folder""",
    "choose": """\
example: stn choose data.root=photos output_dir=run

Tries several models on a folder of classes, without the test set, and trains
the best into an ordinary run. The same command again goes on where it stopped.

  data.root=   the pictures; data.* takes any key of data=image_folder
  task.*=      options of the classification, such as class_weights
  output_dir=  the run folder; by default a new one under outputs/
  overwrite=   true replaces a run in that folder, once the new one is done
  minutes=     start no further trial after this time; by default no limit
  backbones=   pretrained networks to download and try; [] downloads nothing
  seed=        0 by default""",
    "eval": """\
example: stn eval checkpoint=run output_dir=report

Scores a model, and writes a report with its worst mistakes.

  checkpoint=  a run folder, a .ckpt file or a pretrained model's name
  data.root=   other data, in place of the run's own; data= picks its kind
  split=       train, val, test or all; by default test, or all of new data
  output_dir=  for the report; by default a new folder under outputs/
  overwrite=   true replaces a report in that folder
  mistakes=    how many to draw, 32 by default
  allow=       your own classes that the checkpoint may import
  trainer.*=   the device and the number of processes
  seed=        matters only if a model or data set of your own is random""",
    "list": """\
example: stn list model

Shows the experiments, models, tasks, data sets and more, or one kind of them.

  --config-dir DIR  also those in a folder of your own configs""",
    "doctor": """\
example: stn doctor

Builds the native call path, shows the versions and the kernels that are in use,
and checks those against torch. The exit code is 1 if a check fails.""",
}
