# @package _global_
# Shared settings for `st_fcn`, a model whose localizer and classifier are fully connected.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: st_fcn

model:
  localizer_widths: [192, 128, 64]
  localizer_size: 21
  start: 0.75
  glimpse_size: 20
  widths: [384, 256]
data:
  # A step of the Muon optimizer is slow compared with the forward and backward pass of this small
  # network. Large batches reduce the number of steps.
  batch_size: 1024
optimizer:
  lr: 2.5e-2
trainer:
  max_epochs: 40
