# @package _global_
# Like the experiment st_cnn_e (elastically distorted digits), but with a projective transform.
defaults:
  - /experiment/study/st_cnn_e
  - _self_

model:
  transform: projective
