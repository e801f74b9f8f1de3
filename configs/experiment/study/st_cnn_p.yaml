# @package _global_
# st_cnn on P, projectively distorted digits.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: p}
model:
  transform: projective
trainer:
  max_epochs: 10
