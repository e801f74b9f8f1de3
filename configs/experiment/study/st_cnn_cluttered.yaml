# @package _global_
# The model `st_cnn` with a heatmap localizer, on cluttered digits.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: cluttered}
model:
  transform: attention
  localizer: heatmap
  localizer_widths: [16]
  localizer_size: null
  start: 0.42
  glimpse_size: 20
  hidden: 128
trainer:
  max_epochs: 12
