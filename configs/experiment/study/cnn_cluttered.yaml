# @package _global_
# The baseline of st_cnn_cluttered.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: cluttered}
model:
  hidden: 112
trainer:
  max_epochs: 12
