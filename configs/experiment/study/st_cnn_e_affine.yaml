# @package _global_
# Like the experiment `st_cnn_e`, but with an affine transform.
defaults:
  - /experiment/study/st_cnn_e
  - _self_

model:
  transform: affine
