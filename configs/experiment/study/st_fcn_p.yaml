# @package _global_
# The model `st_fcn` on projectively distorted digits (the dataset "P").
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: p}
model:
  transform: projective
