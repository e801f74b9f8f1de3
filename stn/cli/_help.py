"""The `--help` texts. Each starts with an example and fits a terminal of 80 by 24 characters."""

OVERVIEW = """\
example: stn train data=image_folder data.root=photos output_dir=run

usage: stn COMMAND [key=value ...]

  train     train and test a model, and save it in a run folder
  choose    try several models on your images, and train the best one
  eval      evaluate a checkpoint, and show its worst mistakes
  predict   run a model on an image, a folder of images or an array
  export    export a checkpoint to ONNX or as a torch.export program
  register  align one scan or image to another
  align     align the frames of a series, or a set of images, to one template
  apply     apply a saved alignment to a scan, a label map or points
  compare   compare the results of several runs in a table and a plot
  list      list the available experiments, models, data sets and more
  doctor    show the installed versions, and check the kernels against torch

`stn COMMAND --help` lists a command's keys. `stn --version` prints the version."""

# A command that is not listed here takes its help from the docstring of its settings class (a
# subclass of `Keys`).
COMMANDS = {
    "train": """\
example: stn train data=image_folder data.root=photos output_dir=run

Trains a model, tests its best checkpoint once, and saves a run folder. Without
keys, it trains st_cnn on the bundled MNIST sample. The most common keys are:

  data=                the kind of data set; `stn list data` shows the choices
  data.root=           the folder or file that holds the data
  model=, task=        see `stn list`; set their options with model.* and task.*
  experiment=          a ready-made set of settings, such as mnist
  output_dir=          the run folder (default: a new folder under outputs/)
  overwrite=true       replace a run in that folder when the new one finishes
  resume=              the folder of a run to continue
  init=                a pretrained model or a checkpoint to fine-tune
  data.image_size=     the input size in pixels, as N or [H,W]
  data.batch_size=     the number of samples in a batch
  trainer.max_epochs=  the number of epochs; trainer.* go to Lightning's Trainer
  optimizer.lr=        the peak learning rate
  seed=                the random seed (default: 0)

  --cfg                print every key with its value, without training
  --multirun           train once for each listed value, as in seed=0,1,2
  --config-dir DIR     also look for config files in this folder
  --config-name NAME   use this top-level config file from that folder""",
    "choose": """\
example: stn choose data.root=photos output_dir=run

Compares several classifiers on your images, without using the test set. It then
trains the best one and saves a run folder, as `stn train` does. If the command
is interrupted, run it again to continue.

  data.root=      a folder with one subfolder of images for each class
  data.*=         any other key of data=image_folder
  task.*=         options of the classification task, such as task.class_weights
  output_dir=     the run folder (default: a new folder under outputs/)
  overwrite=true  replace a run in that folder when the new one finishes
  minutes=        start no new trial after this many minutes (default: no limit)
  backbones=      the pretrained networks to download and try; [] downloads none
  device=         auto, cpu, mps, cuda or cuda:NUMBER (default: auto)
  seed=           the random seed (default: 0)""",
    "eval": """\
example: stn eval checkpoint=run output_dir=report

Evaluates a model, and writes a report with its metrics and its worst mistakes.

  checkpoint=     a run folder, a .ckpt file or the name of a pretrained model
  data.root=      other data to evaluate on (default: the data of the run)
  data=           the kind of that data set; `stn list data` shows the choices
  split=          train, val, test or all (default: test, or all for other data
                  that has no test split)
  output_dir=     the report folder (default: a new folder under outputs/)
  overwrite=true  replace an existing report in that folder
  mistakes=       the number of mistakes to show as images (default: 32)
  allow=          your own classes that the checkpoint may import
  trainer.*=      Lightning's settings for the device and number of processes
  seed=           the random seed; it affects only your own models and data sets""",
    "list": """\
example: stn list model

Lists the available experiments, models, tasks, data sets and other choices.
Name one kind, as in the example, to list only that kind.

  --config-dir DIR  also list your own config files in this folder""",
    "doctor": """\
example: stn doctor

Builds the C++ extension that reduces the overhead of operator calls, shows the
library versions and kernels in use, and checks the kernels against torch.
The exit code is 1 if a check fails.""",
}
