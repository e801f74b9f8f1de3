# @package _global_
# st_cnn with only an affine transform, on projectively distorted digits.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

model:
  transform: affine
