# @package _global_
# st_cnn on projectively distorted digits (P).
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: p}
model:
  transform: projective
trainer:
  max_epochs: 10
