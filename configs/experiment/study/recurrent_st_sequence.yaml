# @package _global_
# Reading three digits among clutter, with one predicted crop for each digit.
defaults:
  - /experiment/study/_training
  - _self_
  - override /model: recurrent_st

data:
  distortion: {name: sequence}
  batch_size: 64
model:
  transform: attention
  localizer: heatmap
  localizer_widths: [32]
  localizer_size: 64
  start: 0.28
  bounds: [0.05, 0.05, 0.01]
  glimpse_size: 28
  widths: [16, 32, 64]
  depth: 2
trainer:
  max_epochs: 30
