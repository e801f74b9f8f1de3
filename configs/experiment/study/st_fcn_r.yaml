# @package _global_
# The `st_fcn` model on rotated digits (the distortion `r`).
defaults:
  - /experiment/study/_st_fcn
  - _self_

data:
  distortion: {name: r}
