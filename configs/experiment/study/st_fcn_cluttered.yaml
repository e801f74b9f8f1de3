# @package _global_
# The `st_fcn` model on images of a digit among clutter.
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: cluttered}
model:
  transform: attention
  start: 0.5
  localizer_size: 30
  widths: [256, 256]
trainer:
  max_epochs: 70
