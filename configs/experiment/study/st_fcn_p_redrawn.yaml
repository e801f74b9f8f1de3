# @package _global_
# Like `st_fcn_p`, but a distortion that would cut off over half of the digit is drawn again.
defaults:
  - /experiment/study/st_fcn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
