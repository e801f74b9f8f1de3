# @package _global_
# The `st_cnn` model on projectively distorted digits, but with an affine spatial transformer.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

model:
  transform: affine
