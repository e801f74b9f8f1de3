# @package _global_
# Reading three digits among clutter, a glimpse at a time.
defaults:
  - /experiment/study/_recipe
  - _self_
  - override /model: recurrent_st

data:
  distortion: {name: sequence}
  batch_size: 64
model:
  transform: attention
  start: 0.4
  localizer_widths: [16, 32, 64]
  localizer_size: 34
  localizer_features: 96
  glimpse_size: 16
  widths: [16, 32]
  depth: 2
  penalties: {scale: 0.05}
trainer:
  max_epochs: 4
