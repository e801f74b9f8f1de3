# @package _global_
# The baseline for st_fcn_p: a plain fully connected network on the same digits.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: p}
