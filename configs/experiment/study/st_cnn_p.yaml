# @package _global_
# The `st_cnn` model on projectively distorted digits (the distortion `p`).
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: p}
model:
  transform: projective
trainer:
  max_epochs: 10
