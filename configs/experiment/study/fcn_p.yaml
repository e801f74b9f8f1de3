# @package _global_
# The baseline of st_fcn_p.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: p}
