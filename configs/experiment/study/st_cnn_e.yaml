# @package _global_
# st_cnn on elastically distorted digits (E).
defaults:
  - /experiment/study/_st_cnn
  - _self_

data:
  distortion: {name: e}
model:
  transform: tps
trainer:
  max_epochs: 8
