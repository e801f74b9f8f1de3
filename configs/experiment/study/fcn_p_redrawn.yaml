# @package _global_
# Like `fcn_p`, but a random distortion is drawn again if it would cut off half of the digit.
defaults:
  - /experiment/study/fcn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
