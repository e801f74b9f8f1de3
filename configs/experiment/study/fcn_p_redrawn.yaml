# @package _global_
# Like `fcn_p`, but a random distortion that cuts off over half the digit is replaced by a new one.
defaults:
  - /experiment/study/fcn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
