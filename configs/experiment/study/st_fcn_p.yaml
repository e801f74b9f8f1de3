# @package _global_
# st_fcn on projectively distorted digits (P).
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: p}
model:
  transform: projective
