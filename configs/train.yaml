# `stn train`. With no overrides: st_cnn on the MNIST sample, rotated, scaled and shifted.
defaults:
  - _self_
  - optimizer: adamw
  - data: mnist_sample
  - model: st_cnn
  - task: null  # by default the model's
  - trainer: default
  - callbacks: none
  - logger: none
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task:
  name: null

# A setting is what you set, or else what the data suggests, or else its default. `auto` means that
# a key is not set.
recipe: true  # false takes no suggestions for the model, the optimizer, the length or augmentation
seed: 0
output_dir: null  # the run folder; by default a new one under outputs/
overwrite: false  # replace a run in that folder, once the new one is done
resume: null  # a run folder to continue
allow: []  # with resume=, the code that a run of someone else may import
init: null  # a pretrained model or a checkpoint to fine-tune

loss:
  label_smoothing: 0.1
  penalty_weight: 1.0  # scales all of the model's penalties

save:
  keep: auto  # the weights that become best.ckpt: best on validation (the default), or last
  # When to write last.ckpt, besides at the start and after every epoch.
  every_seconds: 60
  every_steps: null

compile: false  # true, or the name of a torch.compile backend
cuda_graph: auto  # capture the whole step on a GPU where that is safe; or true, false
channels_last: true
tensorboard: false  # beside any logger
pictures: true  # warps.png, warps.gif, curves.png

hydra:
  output_subdir: null
  job:
    chdir: false
