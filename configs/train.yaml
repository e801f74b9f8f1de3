# Settings of `stn train`. By default, it trains st_cnn on the bundled MNIST digits, which are
# randomly rotated, scaled and shifted.
defaults:
  - _self_
  - optimizer: adamw
  - data: mnist_sample
  - model: st_cnn
  - task: null  # By default, the chosen model determines the task.
  - trainer: default
  - callbacks: none
  - logger: none
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task:
  name: null

# `stn train` inspects your data and suggests values for some keys. A value that you set always has
# priority. A key that you have not set gets the suggested value if there is one, and otherwise its
# default. The value `auto` counts as not set. `recipe: false` turns off the suggestions for the
# model, the optimizer, the training length and the augmentation.
recipe: true
seed: 0
output_dir: null  # The folder for the results. By default, a new one is created under outputs/.
overwrite: false  # If true, an existing run in output_dir is replaced once the new run ends.
resume: null  # The folder of a run to continue.
# The custom classes that may be imported when a checkpoint asks for them. List only trusted code.
# This applies to the `init` checkpoint, and to someone else's run that you continue with `resume`.
allow: []
init: null  # A pretrained model or a checkpoint to fine-tune.

loss:
  label_smoothing: 0.1
  penalty_weight: 1.0  # The weight in the loss of all the model's regularization penalties.

save:
  # Which weights to save as best.ckpt. `best` saves those with the best validation score. `last`
  # saves the latest ones. `auto` means `best`, unless `stn train` suggests `last` for your data.
  keep: auto
  # last.ckpt is written at the start, after every epoch, and at these intervals.
  every_seconds: 60
  every_steps: null

compile: false  # To use torch.compile, set this to `true` or to the name of a compiler backend.
# With `auto`, the training step is captured as a CUDA graph when that is safe. The other choices
# are `true` and `false`.
cuda_graph: auto
channels_last: true
tensorboard: false  # If true, TensorBoard logs are written in addition to any other logger.
pictures: true  # If true, the run draws warps.png, warps.gif and curves.png.

hydra:
  output_subdir: null
  job:
    chdir: false
