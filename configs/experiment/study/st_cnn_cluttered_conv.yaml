# @package _global_
# st_cnn_cluttered with a convolutional localiser in place of the heat map.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: cluttered}
model:
  transform: attention
  start: 0.5
  localizer_size: 30
  glimpse_size: 20
  hidden: 128
trainer:
  max_epochs: 12
