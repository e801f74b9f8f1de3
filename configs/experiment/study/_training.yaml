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
  # This is more than the number of epochs, so only the final weights are validated and kept.
  check_val_every_n_epoch: 100
