# @package _global_
# Like `cnn_p`, but a distortion that cuts off over half of the digit is replaced by a new one.
defaults:
  - /experiment/study/cnn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
