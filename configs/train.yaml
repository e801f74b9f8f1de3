# Settings of `stn train`. By default, it trains st_cnn on the bundled MNIST digits, which are
# randomly rotated, scaled and shifted.
defaults:
  - _self_
  - optimizer: adamw
  - data: mnist_sample
  - model: st_cnn
  - task: null  # By default, the task is the one that the model is made for.
  - trainer: default
  - callbacks: none
  - logger: none
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task:
  name: null

# A value that you set has priority. Otherwise, a key gets the value suggested for the data, or else
# its default. The value `auto` means that you have not set the key.
# Set false to turn off the suggestions for the model, the optimizer, the training length and the
# augmentation.
recipe: true
seed: 0
output_dir: null  # The run folder. By default, a new folder is created under outputs/.
overwrite: false  # If true, an existing run in output_dir is replaced once the new run ends.
resume: null  # The folder of a run to continue.
allow: []  # The classes that init=, or someone else's run in resume=, is allowed to import.
init: null  # A pretrained model or a checkpoint to fine-tune.

loss:
  label_smoothing: 0.1
  penalty_weight: 1.0  # All of the model's penalties are multiplied by this weight.

save:
  # The weights to save as best.ckpt: best (the best validation score, the default) or last.
  keep: auto
  # last.ckpt is written at the start, after every epoch, and at these intervals.
  every_seconds: 60
  every_steps: null

compile: false  # Set true, or the name of a backend, to use torch.compile.
# With auto, the training step is captured as a CUDA graph when that is safe. The other choices are
# true and false.
cuda_graph: auto
channels_last: true
tensorboard: false  # If true, TensorBoard logs are written in addition to any other logger.
pictures: true  # If true, the run draws warps.png, warps.gif and curves.png.

hydra:
  output_subdir: null
  job:
    chdir: false
