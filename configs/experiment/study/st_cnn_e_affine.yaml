# @package _global_
# st_cnn_e with another transform.
defaults:
  - /experiment/study/st_cnn_e
  - _self_

model:
  transform: affine
