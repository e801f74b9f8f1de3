# @package _global_
# The baseline of ic_stn_p: a single pass.
defaults:
  - /experiment/study/ic_stn_p
  - _self_

model:
  iterations: 1
