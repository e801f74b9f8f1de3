# @package _global_
# st_cnn_p with an affine transform.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

model:
  transform: affine
