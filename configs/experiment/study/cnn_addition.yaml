# @package _global_
# The baseline of multi_st_addition.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: addition}
trainer:
  max_epochs: 4
