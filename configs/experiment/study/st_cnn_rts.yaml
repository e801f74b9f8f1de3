# @package _global_
# The `st_cnn` model on rotated, translated and scaled digits.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: rts}
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
model:
  start: 0.7
trainer:
  max_epochs: 32
