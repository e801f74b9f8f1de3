# @package _global_
# st_cnn on rotated digits (R).
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: r}
trainer:
  max_epochs: 14
