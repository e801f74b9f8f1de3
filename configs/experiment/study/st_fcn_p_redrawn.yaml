# @package _global_
# Like `st_fcn_p`, but draws a new random warp if a warp cuts off over half of the digit.
defaults:
  - /experiment/study/st_fcn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
