# @package _global_
# recurrent_st_sequence with a convolutional localiser and a GRU in place of the heat map.
defaults:
  - /experiment/study/_recipe
  - _self_
  - override /model: recurrent_st

data:
  distortion: {name: sequence}
  batch_size: 64
optimizer:
  localizer_lr_scale: 0.5
model:
  transform: attention
  start: 0.45
  localizer_widths: [16, 32, 32]
  localizer_size: 40
  localizer_features: 96
  glimpse_size: 28
  widths: [24, 48, 64]
  depth: 2
trainer:
  max_epochs: 16
