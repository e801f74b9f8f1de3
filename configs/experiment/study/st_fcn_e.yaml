# @package _global_
# The `st_fcn` model on elastically distorted digits (the distortion `e`).
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: e}
model:
  transform: tps
