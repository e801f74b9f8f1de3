# @package _global_
# The baseline of st_fcn_e: a fully connected network without a transformer.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: e}
