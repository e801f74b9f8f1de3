# @package _global_
# st_cnn_p, but a random distortion is sampled again if it would cut off half of the digit.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

data:
  distortion: {min_ink: 0.5}
