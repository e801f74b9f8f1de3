# @package _global_
# st_cnn on R, rotated digits.
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: r}
trainer:
  max_epochs: 14
