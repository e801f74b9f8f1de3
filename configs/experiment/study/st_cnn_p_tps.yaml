# @package _global_
# Like the experiment `st_cnn_p`, but with a thin-plate spline transform.
defaults:
  - /experiment/study/st_cnn_p
  - _self_

model:
  transform: tps
