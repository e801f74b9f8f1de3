# @package _global_
# The baseline for st_cnn_cluttered: a plain CNN on the same digits.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: cluttered}
model:
  hidden: 112
trainer:
  max_epochs: 12
