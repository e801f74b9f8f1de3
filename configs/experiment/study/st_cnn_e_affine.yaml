# @package _global_
# st_cnn_e with an affine transform.
defaults:
  - /experiment/study/st_cnn_e
  - _self_

model:
  transform: affine
