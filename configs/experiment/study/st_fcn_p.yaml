# @package _global_
# st_fcn on P, projectively distorted digits.
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: p}
model:
  transform: projective
