# @package _global_
# Like `st_cnn_p`, but a random distortion is drawn again if it cuts off over half of the digit.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
