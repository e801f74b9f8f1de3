# @package _global_
# st_cnn on cluttered digits.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: cluttered}
model:
  transform: attention
  start: 0.5
  localizer_size: 30
trainer:
  max_epochs: 8
