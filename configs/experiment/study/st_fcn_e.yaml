# @package _global_
# st_fcn on elastically distorted digits (E).
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: e}
model:
  transform: tps
