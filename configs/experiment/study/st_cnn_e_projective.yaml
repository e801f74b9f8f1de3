# @package _global_
# Like `st_cnn_e` (elastically distorted digits), but the model predicts a projective transform.
defaults:
  - /experiment/study/st_cnn_e
  - _self_

model:
  transform: projective
