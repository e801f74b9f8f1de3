# @package _global_
# The training settings shared by all experiments in this folder. docs/results.md explains them.
defaults:
  - _self_
  - override /data: mnist
  - override /optimizer: muon

data:
  batch_size: 128
optimizer:
  lr: 1.5e-2
  localizer_lr_scale: 0.3
trainer:
  precision: auto
  # Validate only once, at the end of training, so that the final weights are the ones kept. To get
  # this behavior, the interval is set higher than the number of epochs.
  check_val_every_n_epoch: 100
