# @package _global_
# The baseline of st_fcn_r.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: r}
