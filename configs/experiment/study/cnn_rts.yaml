# @package _global_
# The baseline of st_cnn_rts.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: rts}
trainer:
  max_epochs: 28
