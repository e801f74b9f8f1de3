# @package _global_
# st_cnn_p, with a distortion drawn again if it would lose half of the digit.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
