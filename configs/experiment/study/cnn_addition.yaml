# @package _global_
# The baseline for multi_st_addition: a plain CNN that predicts two digits' sum.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: addition}
trainer:
  max_epochs: 4
