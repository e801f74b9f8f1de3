# @package _global_
# st_fcn on R, rotated digits.
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: r}
