# @package _global_
# The baseline of st_cnn_rts.
defaults:
  - /experiment/study/_cnn
  - _self_

data:
  distortion: {name: rts}
  augment: {name: e, scale: [1.0, 1.0], sigma: 0.8}
trainer:
  max_epochs: 32
