# @package _global_
# st_fcn on E, elastically distorted digits.
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: e}
model:
  transform: tps
