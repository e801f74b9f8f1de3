# @package _global_
# What all of the study's runs share. docs/results.md gives the reasons.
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
  check_val_every_n_epoch: 100  # only the last weights are validated, and kept
