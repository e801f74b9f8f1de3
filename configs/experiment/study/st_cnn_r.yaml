# @package _global_
# The `st_cnn` model on rotated digits (the distortion `r`).
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: r}
trainer:
  max_epochs: 14
