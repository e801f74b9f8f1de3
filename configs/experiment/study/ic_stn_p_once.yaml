# @package _global_
# The baseline for the experiment ic_stn_p. It applies the transformer once instead of four times.
defaults:
  - /experiment/study/ic_stn_p
  - _self_

model:
  iterations: 1
