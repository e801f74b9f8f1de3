# @package _global_
# st_cnn_p with a thin-plate spline transform.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

model:
  transform: tps
