# @package _global_
# The `st_cnn` model on elastically distorted digits (the distortion `e`).
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: e}
model:
  transform: tps
trainer:
  max_epochs: 8
