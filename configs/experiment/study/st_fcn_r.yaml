# @package _global_
# st_fcn on rotated digits (R).
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: r}
