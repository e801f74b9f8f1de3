# @package _global_
# The baseline of st_fcn_cluttered.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: cluttered}
model:
  widths: [96, 256]
trainer:
  max_epochs: 70
