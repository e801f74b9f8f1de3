# @package _global_
# Reading three digits among clutter, a glimpse at a time.
defaults:
  - /experiment/study/_recipe
  - _self_
  - override /model: recurrent_st

data:
  distortion: {name: sequence}
  batch_size: 64
optimizer:
  localizer_lr_scale: 1.0
model:
  transform: attention
  localizer: heatmap
  localizer_widths: [32]
  start: 0.26
  bounds: [0.1, 0.1, 0.2]
  glimpse_size: 24
  widths: [24, 48, 96]
trainer:
  max_epochs: 8
