# @package _global_
# The baseline of st_fcn_rts.
defaults:
  - /experiment/study/_fcn
  - _self_

data:
  distortion: {name: rts}
model:
  widths: [192, 192]
