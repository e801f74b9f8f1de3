# `stn train`. With no overrides: st_cnn on the MNIST sample, rotated, scaled and shifted.
defaults:
  - _self_
  - data: mnist_sample
  - model: st_cnn
  - optimizer: adamw
  - trainer: default
  - optional recipe: ${data}_${model}  # settings tuned for one pair, if there are any
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
output_dir: null  # the run folder; by default a new one under outputs/
resume: null  # a run folder to continue
init: null  # a pretrained model or a checkpoint to fine-tune

loss:
  label_smoothing: 0.1
  penalty_weight: 1.0  # scales all of the model's penalties

# When to write last.ckpt, besides at the start and after every epoch.
save:
  every_seconds: 60
  every_steps: null

compile: false  # true, or the name of a torch.compile backend
channels_last: true
tensorboard: false
pictures: true  # warps.png, warps.gif, curves.png

hydra:
  output_subdir: null
  job:
    chdir: false
