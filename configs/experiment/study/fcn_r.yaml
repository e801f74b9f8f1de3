# @package _global_
# The baseline for the experiment `st_fcn_r`: a dense network without a spatial transformer.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: r}
